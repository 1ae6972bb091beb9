"""Every private name of torch that wan-sp uses, so that a torch upgrade has one file to check.

Those of diffusers and accelerate are in `models/patching.py`, since this layer imports only torch.
"""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._python_dispatch import is_in_torch_dispatch_mode as is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.hooks import RemovableHandle

LIBRARY_FILE = torch._C.__file__
"""torch's extension module, which links its other libraries."""
CALL_SLOT = "_compiled_call_impl"
"""The attribute that a module calls in place of its hooks and forward, if set. `Module.compile` sets it."""
CONVOLUTION_METHOD = "_conv_forward"
"""The method of a convolution layer that takes the input, the weight and the bias."""
CPU_FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
TO_COPY = torch.ops.aten._to_copy.default
"""The operator behind `Tensor.to`."""
HAS_COMPATIBLE_TYPE = torch.ops.aten._has_compatible_shallow_copy_type.default
"""The operator by which `Module.to` asks whether one tensor can become another's `data`."""
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""The `__torch_function__` of a tensor subclass that intercepts only operators."""
MEMBER_DICTS = ("_modules", "_buffers")
"""The attributes of a module that hold its children and its buffers."""
HOOK_DICTS = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
)
"""The attributes of a module that hold its forward hooks and their options, by the ids of their handles."""

# Modules.


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """The module's forward hooks and pre-hooks, by the ids of their handles."""
    return {**module._forward_pre_hooks, **module._forward_hooks}


def count_hooks(module: nn.Module) -> int:
    """The number of the module's own forward and backward hooks."""
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks)
    return forward + len(module._backward_pre_hooks) + len(module._backward_hooks)


def has_global_hooks() -> bool:
    """Whether any hook is registered for all modules."""
    return bool(_has_any_global_hook())


def register_state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """Register a hook to run after `state_dict`. The public method cannot take a bound method."""
    return module._register_state_dict_hook(hook)


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    """The dict that holds the module's own parameters. Writing to it skips `setattr`'s checks."""
    return module._parameters


def buffer_dict(module: nn.Module) -> dict[str, Any]:
    """The dict that holds the module's own buffers."""
    return module._buffers


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
    """Convert the module's parameters and buffers as `to` does, ignoring `override_conversion`."""
    nn.Module._apply(module, convert, recurse)


def override_conversion(module: nn.Module, method: Callable[..., nn.Module]) -> None:
    """Have `to`, `cuda`, `half` and the like call `method(convert, recurse)` for this module."""
    vars(module)["_apply"] = method


def parse_to_arguments(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool, Any]:
    """The device, dtype, `non_blocking` and memory format that these arguments of `Module.to` name."""
    return torch._C._nn._parse_to(*args, **kwargs)


def call_of(module: nn.Module) -> Callable[..., Any]:
    """What calling the module runs: its hooks and forward, compiled if `Module.compile` was called."""
    return module._compiled_call_impl or module._call_impl


# torch.compile.


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `Module.compile` was called on the module."""
    return module._compiled_call_impl is not None


def unwrap_compiled(module: nn.Module) -> Any:
    """The module inside a `torch.compile` wrapper, or `module` itself if it is not one."""
    return getattr(module, "_orig_mod", module)


def compile_options_of(wrapper: Any) -> dict[str, Any]:
    """Return the arguments of the `torch.compile` that made `wrapper`, without CUDA graphs."""
    backend = wrapper.dynamo_ctx.callback  # The first of a chain, which ends in the backend.
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    options = {
        "backend": getattr(backend, "compiler_name", "inductor"),
        "dynamic": getattr(backend, "dynamic", None),
    }
    if options["backend"] == "inductor":
        options["options"] = {**getattr(backend, "config", {}), "triton.cudagraphs": False}
    return options


def dynamo_config(**settings: Any) -> AbstractContextManager[Any]:
    """Change Dynamo's settings for the length of a `with` block."""
    return torch._dynamo.config.patch(settings)


def dynamic_sources(pattern: str) -> AbstractContextManager[Any]:
    """Have Dynamo treat as symbolic the inputs whose names match, for the length of a `with` block."""
    return importlib.import_module("torch.compiler.config").patch(dynamic_sources=pattern)


# Tensors and operators.


def version_of(x: Tensor) -> int:
    """The counter that rises at each in-place write. Inference tensors have none."""
    return x._version


def storage_id(x: Tensor) -> int:
    """A number that identifies the tensor's storage, on the meta device too."""
    return x.untyped_storage()._cdata


def is_storage_shared(x: Tensor) -> bool:
    """Whether another tensor, such as a view, has the same storage."""
    return torch._C._storage_Use_Count(storage_id(x)) > 2  # One more is the Python object of the storage.


def lazy_clone(x: Tensor) -> Tensor:
    """A clone whose memory is copied only when it or `x` is written to, if torch has allocated that."""
    return x._lazy_clone() if x.untyped_storage().resizable() else x.clone()


def make_wrapper_tensor(cls: type, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that has this metadata and no storage."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def make_strided_wrapper_tensor(
    cls: type, size: Sequence[int], stride: Sequence[int], offset: int, like: Tensor
) -> Any:
    """The same with strides. A C++ extension that asks for its memory gets an error, not a null pointer."""
    x: Any = Tensor._make_wrapper_subclass(cls, size, stride, offset, dtype=like.dtype, device=like.device)
    torch._C._set_throw_on_mutable_data_ptr(x)
    return x


def is_missing_memory_error(error: RuntimeError) -> bool:
    """Whether C++ code asked for the memory of a tensor that has none."""
    return "Cannot access data pointer" in str(error)


def copy_metadata(wrapper: Tensor, source: Tensor) -> None:
    """Give a wrapper tensor the sizes, strides and dtype of another."""
    torch._C.TensorBase.data.__set__(wrapper, source)  # type: ignore[attr-defined]


def call_as_plain_tensors(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a torch function without the `__torch_function__` of its arguments' classes."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Suspend the active dispatch modes, so that new tensors are real even while fake ones are traced."""
    return _disable_current_modes()


def is_in_function_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_mutating(operator: Any) -> bool:
    """Whether an ATen operator writes to one of its arguments."""
    return operator._schema.is_mutable


def is_composite(operator: Any) -> bool:
    """Whether torch defines an operator only in terms of others."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def operator_name(operator: Any) -> str:
    """The name that an operator shares with its other overloads, such as "aten::add"."""
    return operator._schema.name


@functools.cache
def operator_arguments(operator: Any) -> Sequence[Any]:
    """The arguments in an operator's schema, each with a `name`, `alias_info` and `is_out`."""
    return operator._schema.arguments


def scaled_mm(*factors: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """An fp8 matmul. `factors` are the two matrices, then their two scales."""
    a, b, scale_a, scale_b = factors
    return torch._scaled_mm(a, b, scale_a, scale_b, bias=bias, out_dtype=out_dtype)


def native_attention_with_lse(device: torch.device) -> list[Callable[..., tuple[Tensor, Tensor]]]:
    """torch's kernels from (B, H, L, D) to the output and the log-sum-exp (B, H, L), the fastest first."""

    def efficient(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            query, key, value, None, True
        )
        return output, lse[..., : query.shape[2]]  # It is padded.

    if device.type == "cpu":
        return [CPU_FLASH_ATTENTION]
    return [lambda *inputs: torch.ops.aten._scaled_dot_product_flash_attention(*inputs)[:2], efficient]


def cuda_sleep(cycles: int) -> None:
    """Keep the current CUDA stream busy for this many clock cycles."""
    torch.cuda._sleep(cycles)


# torch.distributed.

CHECKPOINT_INDEX_NAMES = (
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
    ("torch.serialization", "_get_layout"),
)
"""The private names that the pickled index of a distributed checkpoint refers to, with their modules."""


def checkpoint_storage_info(fields: Mapping[str, Any]) -> Any:
    """Return the record of where a shard lies in a distributed checkpoint's files, from its `vars`."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo  # Slow to import.

    return _StorageInfo(**fields)


def open_elastic_stores_with(serve: Callable[[int], Any]) -> None:
    """Have torchrun's elastic rendezvous open the ranks' store by `serve(port)`, from now on."""
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler as Handler

    Handler._create_tcp_store_server = lambda self, address, port: serve(port)  # type: ignore[assignment, method-assign]


def set_backend_timeout(options: Any, timeout: timedelta) -> None:
    """Set the timeout in a process group's backend options."""
    options._timeout = timeout


def parse_rendezvous_config(text: str) -> Mapping[str, str]:
    """Parse the `key=value,...` of torchrun's `--rdzv-conf`."""
    from torch.distributed.elastic.rendezvous.utils import _parse_rendezvous_config  # Slow to import.

    return _parse_rendezvous_config(text)


def has_global_interceptors() -> bool:
    """Whether this thread has a function or dispatch mode, or torch a hook for all modules."""
    hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    return bool(torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack() or any(hooks))
