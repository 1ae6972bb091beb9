"""Count what operators do, on real or fake tensors: their arithmetic, traffic and memory."""

import math
import weakref
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from wan_sp.ops import norm_silu
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.sharded.tensor import ShardedTensor
from wan_sp.sp_backend.torch_internals import (
    CPU_FLASH_ATTENTION,
    TorchDispatchMode,
    is_composite,
    is_mutating,
    tree_leaves,
)

aten = torch.ops.aten

Kind = Literal["matmul", "attention", "convolution", "elementwise", "fp8_matmul", "sage"]
Work = Counter[Kind]
"""FLOPs, except for element-wise work, which is the bytes read and written."""

CPU_FORMULAS = {CPU_FLASH_ATTENTION: lambda query, key, value, *_, **__: sdpa_flop_count(query, key, value)}
"""The kernels that torch's counter leaves out."""
_WHOLE_FORMULAS = {
    aten.linear: lambda x, *_, out_val: 2 * out_val.numel() * x.shape[-1],
    aten.scaled_dot_product_attention: lambda _, key, *__, out_val, **___: 4 * out_val.numel() * key.shape[2],
}
_ONE_KERNEL = {*_WHOLE_FORMULAS, aten.layer_norm, aten.rms_norm}
"""torch defines these by other operators, but a GPU runs each as one kernel."""
_SAGE_PASSES = (1.5, 2.5, 3.5)
"""The bytes that SageAttention moves to quantize the queries, keys and values, over the size of each."""
_NARROW = 8
"""A product this many times narrower than its input, as a LoRA's is, is bound by reading that input."""


class PeakMemory(TorchDispatchMode):
    """Follows each storage that an operator makes, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.alive = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._run(func, args, kwargs or {})
        if func.is_view or not (made := storages(result)):
            return result
        new = made - storages((args, kwargs))
        for storage in new:
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        if new or is_mutating(func):
            self._ran(func, args, kwargs or {}, result)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def _add(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)

    def _ran(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Called for each operator that is more than a view."""


class WorkCounter(PeakMemory):
    """Follows memory, and also adds up the work of each kind, as a GPU's kernels would do it."""

    def __init__(self, is_sage: bool = False) -> None:
        """With `is_sage`, attention counts as SageAttention would run it."""
        super().__init__()
        self.work = Work()
        self.moved = Counter[str]()
        """The bytes that each operator reads and writes, even one that is bound by its arithmetic."""
        self.is_on = True
        self._is_sage = is_sage
        self._formulas = FlopCounterMode(display=False, custom_mapping=CPU_FORMULAS).flop_registry
        self._formulas |= _WHOLE_FORMULAS
        self._norms: AbstractContextManager[object] = _WholeNorms(self)

    def __enter__(self) -> "WorkCounter":
        self._norms.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._norms.__exit__(*error)

    def add_kernel(self, name: str, *tensors: Any) -> None:
        """Count an element-wise kernel that reads or writes these tensors."""
        if self.is_on:
            self.moved[name] += (size := _bytes_in(tensors))
            self.work["elementwise"] += size

    def with_triton(self) -> AbstractContextManager[object]:
        """Count what lies between the VAE's convolutions as the one kernel that it is on a GPU."""

        def count(x: Tensor, bias: Any, residual: Any, gamma: Any, out: Tensor, keep_sum: bool) -> None:
            has_sum = bias is not None or residual is not None
            self.add_kernel("add_norm_silu", x, residual, out, x if keep_sum and has_sum else None)

        return patch_attr(norm_silu, "kernel_for", lambda _: count)

    def _ran(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = func.overloadpacket.__name__
        if not self.is_on or "empty" in name or func.namespace == "c10d":
            return
        if formula := self._formulas.get(func.overloadpacket):
            kind = self._kind_of(name)
            self.work[kind] += formula(*args, **kwargs, out_val=result)
            self.moved[name] += _bytes_in((args, result))
            if func is aten.convolution.default and args[2] is not None:  # cuDNN leaves the bias to torch.
                self.add_kernel("bias", result, result)
            elif kind == "sage":
                passes = zip(_SAGE_PASSES, args, strict=False)
                self.work["elementwise"] += int(sum(count * x.nbytes for count, x in passes))
            elif name in ("mm", "linear") and result.numel() * _NARROW <= args[0].numel():
                self.work["elementwise"] += args[0].nbytes
        elif name == "index_select":  # It reads only the rows that it takes.
            self.add_kernel(name, result, args[-1], result)
        elif name == "index_copy_":  # It writes only the rows that it is given.
            self.add_kernel(name, args[2:], args[-1])
        else:
            is_first_unread = name == "copy_" or name.startswith("new_") or name.endswith("_like")
            self.add_kernel(name, args[is_first_unread:], result)

    def _kind_of(self, name: str) -> Kind:
        if "attention" in name or "attn" in name:
            return "sage" if self._is_sage else "attention"
        return "convolution" if "conv" in name else "fp8_matmul" if "scaled_mm" in name else "matmul"


class InferenceWorkCounter(WorkCounter):
    """The counter for inference mode, as ComfyUI's models run, on fake or meta tensors.

    There an operator arrives whole even if torch defines it by others, and tokens may be a `ShardedTensor`.
    """

    def __init__(self, is_sage: bool = False) -> None:
        super().__init__(is_sage)
        self._norms = nullcontext()
        self._geometries: dict[object, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if ShardedTensor in types:
            return NotImplemented  # It calls again with this rank's share.
        if func.namespace == "aten" and is_composite(func) and func.overloadpacket not in _ONE_KERNEL:
            with self:
                return func.decompose(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Meta kernels are slow, and blocks repeat each other, so a result's geometry is remembered."""
        if func.overloadpacket is aten.scaled_dot_product_attention:  # With the strides of a GPU's kernels.
            by_token = torch.empty_like(args[0].transpose(1, 2), memory_format=torch.contiguous_format)
            return by_token.transpose(1, 2)
        if func is aten.copy_.default:
            return args[0]
        if func.is_view or is_mutating(func) or func.overloadpacket is aten._unsafe_view:
            return func(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        key = func, *((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        if known := self._geometries.get(key):
            return torch.empty_strided(known[0], known[1], dtype=known[2], device="meta")
        result = func(*args, **kwargs)
        if type(result) is Tensor and result.is_meta:
            self._geometries[key] = result.shape, result.stride(), result.dtype
        return result


class _WholeNorms(TorchFunctionMode):
    """Counts RMSNorm as the one kernel that it is on a GPU, where a CPU runs several in fp32."""

    def __init__(self, counter: WorkCounter) -> None:
        super().__init__()
        self._counter = counter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (F.rms_norm, torch.rms_norm):
            return func(*args, **(kwargs or {}))
        with patch_attr(self._counter, "is_on", False):
            result = func(*args, **(kwargs or {}))
        self._counter.add_kernel("rms_norm", args, kwargs, result)
        return result


def storages(values: Any) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in _tensors(values)}


def _tensors(values: Any) -> list[Tensor]:
    """Return the tensors among an operator's arguments or results, much faster than `tree_leaves` would."""
    if isinstance(values, list | tuple | dict):
        return [
            x for each in (values.values() if isinstance(values, dict) else values) for x in _tensors(each)
        ]
    return [values] if isinstance(values, Tensor) else []


def _bytes_in(values: Any) -> int:
    return sum(map(_distinct_bytes, _tensors(values)))


def _distinct_bytes(x: Tensor) -> int:
    """Return a tensor's bytes, counting a broadcast value once."""
    return x.itemsize * math.prod(size for size, step in zip(x.shape, x.stride(), strict=True) if step)
