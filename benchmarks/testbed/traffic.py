"""Count the bytes that one block's operators read and write, as `benchmarks/memory.py traffic` describes."""

import contextlib
import functools
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel

import wan_sp
from testbed import files
from wan_sp.models.source import Source
from wan_sp.models.transformer.lora import adapters_of
from wan_sp.models.transformer.weights import WeightOptions, set_up_weights
from wan_sp.ops import kitchen
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.tools import tiny_models
from wan_sp.tools.planner.counting import WorkCounter
from wan_sp.tools.tiny_models import randn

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


class WholeNorm(torch.autograd.Function):
    """RMSNorm's backward as the one kernel of a GPU. A CPU's dozen would hide what splitting adds."""

    @staticmethod
    def forward(ctx, traffic, x, shape, weight, eps):
        ctx.traffic, ctx.weight = traffic, weight
        return torch.rms_norm(x, shape, weight, eps)

    @staticmethod
    def backward(ctx, grad):
        ctx.traffic.add_kernel("rms_norm_backward", grad, grad, grad)  # It reads the input too.
        return None, torch.empty(grad.shape, dtype=grad.dtype), None, torch.empty_like(ctx.weight), None


def one_block():
    torch.manual_seed(0)
    return tiny_models.transformer(**CONFIG)


def idle_counter():
    counter = WorkCounter()
    counter.is_on = False
    return counter


def inputs():
    video = randn(1, 16, GRID[0], 2 * GRID[1], 2 * GRID[2])
    return video.bfloat16(), torch.tensor([500.0]), randn(1, TEXT_TOKENS, 32).bfloat16()


@torch.no_grad()
def count_forward(model):
    """Of the second forward, when all that is made once has been made."""
    model(*inputs())
    traffic, (block,) = idle_counter(), model.blocks
    block.register_forward_pre_hook(lambda *_: setattr(traffic, "is_on", True))
    block.register_forward_hook(lambda *_: setattr(traffic, "is_on", False))
    with traffic:
        model(*inputs())
    return traffic.moved


def low_rank(model, seed):
    tensors = {}
    for name, layer in model.blocks.named_modules(prefix="blocks"):
        if hasattr(layer, "in_features"):
            tensors[f"{name}.lora_A.weight"] = randn(LORA_RANK, layer.in_features, seed=seed) / 64
            tensors[f"{name}.lora_B.weight"] = randn(layer.out_features, LORA_RANK, seed=seed) / 64
    return tensors


def forward_on_rank(worker, path, case):
    mesh = worker.mesh
    model = Source(WanTransformer3DModel, path, torch.bfloat16).load(mesh.device)
    set_up_weights(model, WeightOptions("replicate", case.fp8_matmul), mesh.sp, DeviceMemory(mesh.device))
    wan_sp.parallelize_transformer(model, mesh, fp8_exchange=case.fp8_exchange)
    for seed in range(case.loras):
        adapters_of(model).set_adapters([])
        adapters_of(model).load_lora_adapter(low_rank(model, seed))
    adapters_of(model).set_adapters(adapters_of(model).names)
    with (
        contextlib.nullcontext()
        if case.has_kitchen
        else mock.patch.object(kitchen, "kernel", return_value=None),
        mock.patch.object(mesh.sp.state, "exchange", "ulysses"),  # A busy machine's link measures as slow.
    ):
        return count_forward(model)


def backward_on_rank(worker):
    model, traffic = one_block().bfloat16(), idle_counter()
    wan_sp.parallelize_transformer(model, worker.mesh)

    def mark(block, args, output):
        output.register_hook(lambda _: setattr(traffic, "is_on", True))
        args[0].register_hook(lambda _: setattr(traffic, "is_on", False))

    model.blocks[0].register_forward_hook(mark)
    with mock.patch.object(F, "rms_norm", functools.partial(WholeNorm.apply, traffic)):
        loss = model(*inputs()).sample.sum()
    with traffic:
        loss.backward()
    return traffic.moved


def summed(by_rank):
    return {name: size / UNIT for name, size in sum(by_rank, Counter()).most_common()}


def of_stock():
    return summed([count_forward(one_block().bfloat16())])


def of_forward(pool, folder, case):
    """U by operator, over all the ranks."""
    path = files.write_transformer(folder / case.form, one_block(), case.form)
    return summed(pool.submit(forward_on_rank, path, case).result())


def of_backward(pool):
    return summed(pool.submit(backward_on_rank).result())
