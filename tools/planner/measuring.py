"""Measure this machine's rates, with kernels of a model's own shapes."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

from wan_sp.models.layers.formats import Format, Scales, matmul_obstacle
from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.ops.fused import FP8
from wan_sp.ops.kitchen import try_kernel
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.gpu_visibility import to_parents
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.link_check import check_links
from wan_sp.sp_backend.pool.pool import Pool, RemoteHandle
from wan_sp.sp_backend.pool.worker import Worker, nothing
from wan_sp.sp_backend.torch_internals import FakeTensorMode
from wan_sp.tools.planner.counting import Kind, WorkCounter
from wan_sp.tools.planner.hardware import Gpu, Link, Machine, Rates
from wan_sp.tools.planner.workload import ForwardWorkload

_LONG_ENOUGH = 0.05
"""A microbenchmark is enlarged until it takes this many seconds, or reaches the video's size."""
_REPEATS = 7
_FEWEST_ROWS = 64
_MAX_VALUES = 2**26  # In one tensor of a microbenchmark, so that it fits on any GPU.
_VAE_WIDTH = 192  # Its levels have 96 to 1,024 channels.
_CHECK_BYTES = 2**25

Run = Callable[[], object]


class _Microbenchmarks:
    """A method for each kind of work. It makes tensors of `rows` rows, and returns a function to time."""

    def __init__(self, forward: ForwardWorkload, config: Any, device: torch.device) -> None:
        self.device = device
        self._random = partial(
            torch.randn, device=device, dtype=forward.dtype, generator=torch.Generator(device).manual_seed(0)
        )
        self._tokens = max(1, math.prod(forward.latents) // math.prod(config.patch_size))
        self._head_size, self._ffn = config.attention_head_dim, config.ffn_dim
        self._width = config.num_attention_heads * self._head_size
        rows = min(self._tokens, _MAX_VALUES // max(self._ffn, self._width))
        self.most_rows: dict[Kind, int] = {
            "matmul": rows,
            "attention": min(config.num_attention_heads * self._tokens, _MAX_VALUES // self._head_size),
            "convolution": 1024,
            "elementwise": rows,
        }
        if forward.fp8_matmul:
            self.most_rows["fp8_matmul"] = rows

    @cached_property
    def _weights(self) -> list[Tensor]:
        return [self._random(rows, self._width) for rows in (self._width, self._ffn)]

    def matmul(self, rows: int) -> Run:
        x = self._random(rows, self._width)
        return lambda: [F.linear(x, weight) for weight in self._weights]

    def fp8_matmul(self, rows: int) -> Run:
        x, multiply = self._random(rows, self._width).to(FP8), Format(FP8).multiply
        layers = [(weight.to(FP8), self._random(len(weight))) for weight in self._weights]
        return lambda: [multiply(x, weight, Scales(), bias) for weight, bias in layers]

    def attention(self, rows: int, kernel: Callable[..., Tensor] = F.scaled_dot_product_attention) -> Run:
        """Attend from some of one head's queries to all its keys, or with more rows, on more heads."""
        heads = max(1, rows // self._tokens)
        query = self._random(1, min(rows, self._tokens), heads, self._head_size).transpose(1, 2)
        key, value = self._random(2, 1, self._tokens, heads, self._head_size).transpose(2, 3)
        return lambda: kernel(query, key, value)

    def convolution(self, rows: int) -> Run:
        x, kernel = (
            self._random(shape, dtype=torch.float32).contiguous(memory_format=torch.channels_last_3d)
            for shape in ((1, _VAE_WIDTH, 4, 2 + rows, 34), (_VAE_WIDTH, _VAE_WIDTH, 3, 3, 3))
        )
        return lambda: F.conv3d(x, kernel)

    def elementwise(self, rows: int) -> Run:
        """Run a block's element-wise work, in about its proportions."""
        x, hidden = self._random(rows, self._width), self._random(rows, self._ffn)
        gain, scale = self._random(self._width), self._random(self._width).float()

        def run() -> object:
            for _ in range(3):
                modulated = (F.layer_norm(x.float(), gain.shape) * scale + scale).type_as(x)
                (x.float() + F.rms_norm(modulated, gain.shape, gain) * scale).type_as(x)
            return F.gelu(hidden, approximate="tanh")

        return run


@torch.inference_mode(False)
@torch.no_grad()
def measure_rates(forward: ForwardWorkload, device: torch.device) -> Rates:
    """Measure the device's rates in this process, with its threads. It takes a few seconds.

    fp8 matmul and SageAttention are measured only if the forward asks for them, and they run here.
    """
    if forward.fp8_matmul and matmul_obstacle(Format, device, forward.dtype):
        forward = replace(forward, fp8_matmul=False)
    config = skeleton(forward.model_cls, forward.config).config
    real, traced = _Microbenchmarks(forward, config, device), _Microbenchmarks(forward, config, CPU)
    fake = FakeTensorMode()
    source = torch.ones(_CHECK_BYTES, dtype=torch.uint8, device=CPU, pin_memory=device.type == "cuda")
    copy = partial(torch.empty_like(source, device=device).copy_, source)
    benchmarks: dict[str, tuple[Run, int]] = {"from_host": (copy, _CHECK_BYTES)}
    for kind in real.most_rows:
        run, rows = _long_enough(real, kind)
        with fake:  # Counted as a trace counts it, whichever kernels this device has.
            counted = getattr(traced, kind)(rows)
            with WorkCounter() as counter:
                counted()
        benchmarks[kind] = run, counter.work[kind]
        if kind == "attention" and forward.is_sage and _runs_sage(real):
            benchmarks["sage"] = real.attention(rows, _sage), counter.work[kind]
    # In turns, so that a passing slowness falls on one sample of each, not on all the samples of one.
    samples = [
        {name: amount / _seconds(run, device, _LONG_ENOUGH) for name, (run, amount) in benchmarks.items()}
        for _ in range(_REPEATS)
    ]
    return Rates(**{name: statistics.median(sample[name] for sample in samples) for name in benchmarks})


def measure_link(group: Group) -> Link:
    """Measure the link with all ranks sending at once. Every rank must call this."""
    if group.size == 1:
        return Link(float("inf"), 0.0)
    peers = group.size - 1
    small, large = (check_links(group, size, repeats=3)["all to all"] for size in (4, _CHECK_BYTES // peers))
    return Link(min(group.all_gather_object(large)), max(group.all_gather_object(4 * peers / small)))


def measured_machine(forward: ForwardWorkload, devices: Sequence[torch.device]) -> Machine:
    """Measure these devices, all at once, as they would run."""
    with closing(RemoteHandle(Pool.shared(devices), nothing)) as handle:  # The workers end with the last one.
        gpus, links = zip(*handle.pool.submit(_measure, forward).result(), strict=True)
    return Machine(gpus, links[0], "measured on this machine", "measured on this machine")


def _measure(worker: Worker, forward: ForwardWorkload) -> tuple[Gpu, Link]:
    group, device = worker.mesh.sp, worker.mesh.device
    memory = worker.memory.free_bytes()
    if device.type == "cuda":  # Ranks that share a GPU divide it.
        memory //= group.all_gather_object(own := str(to_parents(device))).count(own)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU rank"
    gpu = Gpu(name, measure_rates(forward, device), memory, str(device))
    return gpu, measure_link(group)


def _sage(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    by_token = (x.transpose(1, 2) for x in (query, key, value))
    return dispatch_attention_fn(*by_token, backend="sage").transpose(1, 2)


def _runs_sage(benchmarks: _Microbenchmarks) -> bool:
    def run() -> Any:
        return (benchmarks.attention(_FEWEST_ROWS, _sage)(),) * 2

    return benchmarks.device.type == "cuda" and try_kernel(run, tolerance=0) is None


def _long_enough(benchmarks: _Microbenchmarks, kind: Kind) -> tuple[Run, int]:
    most = benchmarks.most_rows[kind]
    rows = min(_FEWEST_ROWS, most)
    while True:
        (run := getattr(benchmarks, kind)(rows))()  # The first call also loads the kernels.
        if rows == most or _seconds(run, benchmarks.device) >= _LONG_ENOUGH:
            return run, rows
        rows = min(2 * rows, most)


def _seconds(run: Run, device: torch.device, at_least: float = 0.0) -> float:
    """Return the mean time of a call, which is repeated for `at_least` seconds."""
    finish = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    finish()
    start, calls, seconds = time.perf_counter(), 0, 0.0
    while seconds <= at_least:
        run()
        finish()
        calls, seconds = calls + 1, time.perf_counter() - start
    return seconds / calls
