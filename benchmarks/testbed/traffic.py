"""Count the bytes that one block's operators read and write. `benchmarks/traffic.py` has the method."""

import contextlib
import functools
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import wan_sp
from support import models
from testbed import files
from wan_sp.models.source import Source
from wan_sp.models.transformer.lora import adapters_of
from wan_sp.models.transformer.weights import WeightOptions, set_up_weights
from wan_sp.ops import kitchen
from wan_sp.sp_backend.memory import DeviceMemory

WIDTH, GRID, TEXT_TOKENS, LORA_RANK = 512, (13, 14, 18), 48, 8
CONFIG = {"num_attention_heads": 4, "attention_head_dim": 128, "ffn_dim": 1392, "num_layers": 1}
UNIT = 2 * WIDTH * GRID[0] * GRID[1] * GRID[2]


class Case(NamedTuple):
    form: str = "bf16"
    loras: int = 0
    fp8_matmul: bool = False
    fp8_exchange: bool = False
    has_kitchen: bool = True


CASES = {
    "bf16": Case(),
    "bf16, two LoRAs": Case(loras=2),
    "scaled fp8, two LoRAs": Case("scaled fp8", 2),
    "the same with fp8_matmul": Case("scaled fp8", 2, fp8_matmul=True),
    "bf16, fp8_exchange": Case(fp8_exchange=True),
    "bf16, without comfy-kitchen's kernels": Case(has_kitchen=False),
    "scaled fp8, two LoRAs, without them": Case("scaled fp8", 2, has_kitchen=False),
}


def size(*values):
    return sum(x.numel() * x.itemsize for x in tree_leaves(values) if isinstance(x, torch.Tensor))


class Traffic(TorchDispatchMode):
    """Counts only while `is_on`. Collectives are left out: the link is measured elsewhere."""

    def __init__(self):
        super().__init__()
        self.units, self.is_on = Counter(), False

    def add(self, name, *values):
        self.units[name] += size(values) / UNIT

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        is_free = func.is_view or func.namespace == "c10d" or "empty" in name or name == "_unsafe_view"
        if self.is_on and not is_free:
            is_unread = name == "copy_" or name.startswith("new_") or name.endswith("_like")
            self.add(name, args[is_unread:], {k: x for k, x in kwargs.items() if k != "out"}, result)
        return result


class WholeKernels(TorchFunctionMode):
    def __init__(self, traffic):
        super().__init__()
        self.traffic = traffic

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if not (self.traffic.is_on and func in (F.rms_norm, torch.rms_norm, F.scaled_dot_product_attention)):
            return func(*args, **(kwargs or {}))
        self.traffic.is_on = False
        result = func(*args, **(kwargs or {}))
        self.traffic.is_on = True
        self.traffic.add(func.__name__, args, kwargs, result)
        return result


class WholeNorm(torch.autograd.Function):
    """RMSNorm's backward as the one kernel of a GPU. A CPU's dozen would hide what splitting adds."""

    @staticmethod
    def forward(ctx, traffic, x, shape, weight, eps):
        ctx.traffic, ctx.weight = traffic, weight
        return torch.rms_norm(x, shape, weight, eps)

    @staticmethod
    def backward(ctx, grad):
        ctx.traffic.add("rms_norm_backward", grad, grad, grad)  # It reads the input too.
        return None, torch.empty(grad.shape, dtype=grad.dtype), None, torch.empty_like(ctx.weight), None


def inputs():
    video = models.randn(1, 16, GRID[0], 2 * GRID[1], 2 * GRID[2])
    return video.bfloat16(), torch.tensor([500.0]), models.randn(1, TEXT_TOKENS, 32).bfloat16()


@torch.no_grad()
def count_forward(model):
    """Of the second forward, when all that is made once has been made."""
    model(*inputs())
    traffic, (block,) = Traffic(), model.blocks
    block.register_forward_pre_hook(lambda *_: setattr(traffic, "is_on", True))
    block.register_forward_hook(lambda *_: setattr(traffic, "is_on", False))
    with WholeKernels(traffic), traffic:
        model(*inputs())
    return traffic.units


def low_rank(model, seed):
    tensors = {}
    for name, layer in model.blocks.named_modules(prefix="blocks"):
        if hasattr(layer, "in_features"):
            tensors[f"{name}.lora_A.weight"] = models.randn(LORA_RANK, layer.in_features, seed=seed) / 64
            tensors[f"{name}.lora_B.weight"] = models.randn(layer.out_features, LORA_RANK, seed=seed) / 64
    return tensors


def forward_on_rank(mesh, path, case):
    case = Case(*case)
    model = Source(type(models.transformer()), path, torch.bfloat16).load(mesh.device)
    set_up_weights(model, WeightOptions("replicate", case.fp8_matmul), mesh.sp, DeviceMemory(mesh.device))
    wan_sp.parallelize_transformer(model, mesh, fp8_exchange=case.fp8_exchange)
    for seed in range(case.loras):
        adapters_of(model).set_adapters([])
        adapters_of(model).load_lora_adapter(low_rank(model, seed))
    adapters_of(model).set_adapters(adapters_of(model).names)
    with (
        contextlib.nullcontext()
        if case.has_kitchen
        else mock.patch.object(kitchen, "kernel", return_value=None)
    ):
        return count_forward(model)


def backward_on_rank(mesh):
    model, traffic = models.transformer(**CONFIG).bfloat16(), Traffic()
    wan_sp.parallelize_transformer(model, mesh)

    def mark(block, args, output):
        output.register_hook(lambda _: setattr(traffic, "is_on", True))
        args[0].register_hook(lambda _: setattr(traffic, "is_on", False))

    model.blocks[0].register_forward_hook(mark)
    with mock.patch.object(F, "rms_norm", functools.partial(WholeNorm.apply, traffic)):
        loss = model(*inputs()).sample.sum()
    with traffic:
        loss.backward()
    return traffic.units


def summed(by_rank):
    return dict(sum(by_rank, Counter()).most_common())


def of_stock():
    return summed([count_forward(models.transformer(**CONFIG).bfloat16())])


def of_forward(ranks, folder, case):
    """U by operator, over all the ranks."""
    path = files.write_transformer(folder / case.form, models.transformer(**CONFIG), case.form)
    return summed(ranks.run(forward_on_rank, path, tuple(case)))


def of_backward(ranks):
    return summed(ranks.run(backward_on_rank))
