"""Count one rank's work in a split forward, on the meta device. Only workers may import this."""

from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from testbed.comfyui.split import Case
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.sharded.tensor import ShardedTensor
from wan_sp.sp_backend.torch_internals import is_composite
from wan_sp.tools.planner.simulator import Step

aten = torch.ops.aten
META = torch.device("meta")
FULL_SIZE = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40, "text_dim": 4096}
_ONE_KERNEL = {aten.linear, aten.layer_norm, aten.rms_norm, aten.scaled_dot_product_attention}
"""torch defines these by other operators, but a GPU runs each as one kernel."""


@dataclass(frozen=True, eq=False)
class Unconnected(Group):
    work: "Work | None" = None

    def start_all_to_all(self, send, send_sizes, receive, receive_sizes):
        number = len(self.work.steps)
        sent = send.nbytes - send_sizes[self.rank] * send.itemsize
        self.work.note("post", number, sent, receive.nbytes - receive_sizes[self.rank] * receive.itemsize)
        buffers = [send, receive]  # A transfer keeps them alive.
        return SimpleNamespace(wait=lambda: (buffers.clear(), self.work.note("wait", number)))


class Work(TorchDispatchMode):
    """Counts FLOPs, and the bytes that operators read and write. The link's traffic is left out."""

    def __init__(self):
        super().__init__()
        self.flops, self.bytes, self._results = 0, Counter(), {}
        self.steps, self._since_step = [], Counter()
        """For the planner's simulator, with 8-bit matmuls and SageAttention."""

    def note(self, event, *details):
        self.steps.append(Step(self._since_step, event, *details))
        self._since_step = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, op.overloadpacket
        if ShardedTensor in types:
            return NotImplemented
        if is_composite(op) and kind not in _ONE_KERNEL:
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view or "empty" in kind.__name__ or kind is aten._unsafe_view:
            return op(*args, **kwargs)
        result = args[0] if kind is aten.copy_ else self._run(op, args, kwargs)
        flops, kernel = 0, "fp8_matmul"
        if kind is aten.linear:
            flops = 2 * result.numel() * args[0].shape[-1]
        elif kind is aten.scaled_dot_product_attention:
            flops, kernel = 4 * result.numel() * args[1].shape[2], "sage"
        elif kind in flop_registry:
            flops = flop_registry[kind](*args, **kwargs, out_val=result)
        read = {aten.copy_: args[1:], aten.index_select: (result, args[-1])}.get(kind, (args, kwargs))
        size = sum(x.nbytes for x in tree_leaves((read, result)) if torch.is_tensor(x))
        self.flops += flops
        self.bytes[kind.__name__] += size
        self._since_step.update({kernel: flops} if flops else {"elementwise": size})
        return result

    def _run(self, op, args, kwargs):
        """Meta kernels are slow, and the blocks repeat each other, so a result's geometry is remembered."""
        leaves = tree_leaves((args, kwargs))
        key = op, *((x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in leaves)
        if (known := self._results.get(key)) is not None:
            return torch.empty_strided(*known[:2], dtype=known[2], device=META)
        if op.overloadpacket is aten.scaled_dot_product_attention:  # With the strides of a GPU's kernels.
            result = torch.empty_like(args[0].transpose(1, 2), memory_format=torch.contiguous_format)
            return result.transpose(1, 2)
        result = op(*args, **kwargs)
        if torch.is_tensor(result) and result.is_meta and not op._schema.is_mutable:
            self._results[key] = result.shape, result.stride(), result.dtype
        return result


def on_meta(kind, latents, **size):
    return Case(kind, {"device": META, "dtype": torch.bfloat16, **size}, latents=latents, text=512)


def work_of(case, rank=0, ranks=1):
    """Return the work of one rank, and its gathers. One rank alone is stock ComfyUI."""
    with Work() as work:
        if ranks == 1:
            case.stock()
        else:
            _, report = case.split(Unconnected(META, tuple(range(ranks)), rank, work=work))
    work.note("end")
    return work, {} if ranks == 1 else report.gathers
