"""What is checked. Steps on all the ranks, and the VAE, go through the pipeline as a user's script does."""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from torch import Tensor

from wan_sp.models.source import Source
from wan_sp.models.transformer.parallelize import parallelize_transformer
from wan_sp.models.transformer.weights import WeightOptions, set_up_weights
from wan_sp.models.vae.parallelize import codec_of
from wan_sp.models.video_size import latent_frames
from wan_sp.pipelines.wan import WanSPPipeline
from wan_sp.sp_backend.gradients import reduce_gradients
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.pool.pool import Pool
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.tools.measure.case import random_model
from wan_sp.tools.measure.delays import Delays, delayed
from wan_sp.tools.measure.files import (
    ABSENT,
    Subject,
    SubjectSize,
    Timed,
    noise,
    step,
    stock_model,
    stock_pipeline,
    timed,
)

Loras = list[dict[str, Tensor]]

_APPROXIMATE = 0.15
"""The relative error allowed to approximate options. fp8 inputs cost about 0.06, half the keys lost 0.3."""
_VAE_TOLERANCES = {"cpu": 1e-4, "cuda": 0.01}
"""The relative error allowed to the VAE. A GPU convolves in TF32, as it does for users."""
_VAE_FRAMES = 9
_VAE_SIZE = 400
"""The most pixels on a side, so that stock's decode fits a small GPU beside the ranks."""


class Finding(NamedTuple):
    error: float
    """The norm of the difference from stock in fp32, over the norm of that."""
    allowed: float
    seconds: float
    stock_seconds: float


class Check(NamedTuple):
    name: str
    run: Callable[[Subject, Pool], Finding]
    obstacle: str | None = None
    """Why it does not apply to this machine."""


def checks(subject: Subject) -> Iterator[Check]:
    """Yield the checks, the slowest last, so that they take no other's time."""
    fp16, bf16 = torch.float16, torch.bfloat16
    usual, no_bf16 = (bf16, None) if subject.has_bf16 else (fp16, "a GPU has no bf16")

    def of_step(name: str, dtype: torch.dtype, obstacle: str | None = None, **settings: Any) -> Check:
        return Check(name, partial(_step, dtype=dtype, **settings), obstacle)

    yield of_step("fp16", fp16)
    yield of_step("bf16", bf16, no_bf16)
    yield of_step("CFG parallel", usual, subject.obstacle_to_cfg_parallel, cfg_parallel=True)
    yield of_step("scaled fp8, two LoRAs", fp16, is_fp8=True)
    yield of_step("shard, scaled fp8, two LoRAs", usual, is_fp8=True, weight_placement="shard")
    yield of_step("offload", usual, weight_placement="offload")
    yield of_step("fp8_matmul, two LoRAs", usual, is_fp8=True, fp8_matmul=True)
    yield of_step("fp8_exchange", usual, fp8_exchange=True)
    yield Check("input exchange", partial(_step_by_input_exchange, dtype=usual))
    yield Check("VAE decode", partial(_vae, encodes=False))
    yield Check("VAE encode", partial(_vae, encodes=True))
    yield Check("training step", _training, no_bf16)
    yield of_step("one rank, fp16", fp16, is_alone=True)
    yield of_step("one rank, scaled fp8, two LoRAs", fp16, is_fp8=True, is_alone=True)
    yield of_step("compiled, scaled fp8, two LoRAs", usual, is_fp8=True, is_compiled=True)


def relative_error(results: list[Tensor], exact: Tensor) -> float:
    """Return the largest relative error among the results, or NaN if any has one."""
    return float(torch.stack([(x.float() - exact).norm() / exact.norm() for x in results]).max())


def _step(subject: Subject, pool: Pool, dtype: torch.dtype, is_fp8: bool = False, **options: Any) -> Finding:
    """Check one denoising step. Exact options may be twice as far from fp32 as stock is in the same dtype."""
    exact, stock = subject.stock(is_fp8, torch.float32).result, subject.stock(is_fp8, dtype)
    torch.cuda.empty_cache()
    file, loras = (subject.fp8_file, subject.loras) if is_fp8 else (subject.bf16_file, [])
    if options.pop("is_alone", False):
        runs = pool.submit(_step_alone, subject.size, file, loras, dtype).result()[0]
    else:
        runs = _step_on_ranks(subject, pool, file, loras, dtype=dtype, **options)
    is_approximate = options.get("fp8_matmul") or options.get("fp8_exchange")
    allowed = _APPROXIMATE if is_approximate else 2 * relative_error([stock.result], exact)
    return Finding(relative_error([x.result for x in runs], exact), allowed, runs[-1].seconds, stock.seconds)


def _step_by_input_exchange(subject: Subject, pool: Pool, dtype: torch.dtype) -> Finding:
    """Check the exchange for slow links, whatever this link's speed. A failure replaces the workers."""
    before = pool.submit(_set_exchange, "input", local=True).result()[0]
    finding = _step(subject, pool, dtype)
    pool.submit(_set_exchange, before, local=True).result()
    return finding


def _set_exchange(worker: Worker, exchange: str) -> str:
    state = worker.mesh.sp.state
    before, state.exchange = state.exchange, exchange
    return before


def _step_on_ranks(
    subject: Subject, pool: Pool, file: Path, loras: Loras, is_compiled: bool = False, **options: Any
) -> list[Timed]:
    options = {"cfg_parallel": False, "weight_placement": "replicate", "devices": subject.devices, **options}
    with WanSPPipeline.from_pretrained(
        subject.pipeline_folder, transformer=file, **ABSENT, **options
    ) as pipe:
        _load_loras(pipe.transformer, loras)
        work = partial(step, pipe.to(subject.device), subject.size, subject.device)
        if is_compiled:
            backend = "inductor" if subject.device.type == "cuda" else "aot_eager"
            pipe.transformer.compile_repeated_blocks(backend=backend)
        with nullcontext() if is_compiled else delayed(pool):  # Delays would stop compilation.
            first = work()
        return [Timed(first, 0.0), timed(work, subject.device)]


def _step_alone(
    worker: Worker, size: SubjectSize, file: Path, loras: Loras, dtype: torch.dtype
) -> list[Timed]:
    """Run a step on the first worker alone. A CUDA fault in this process would fail every later check."""
    if not worker.mesh.sp.is_leader:
        return []
    mesh = Mesh.solo(worker.mesh.device)
    model = Source(WanTransformer3DModel, file, dtype).load(mesh.device)
    set_up_weights(model, WeightOptions("replicate"), mesh.sp, DeviceMemory(mesh.device))
    parallelize_transformer(model, mesh)
    _load_loras(model, loras)
    return [timed(partial(step, stock_pipeline(model), size, mesh.device), mesh.device)]


def _load_loras(transformer: Any, loras: Loras) -> None:
    names = [f"lora_{index}" for index in range(len(loras))]
    for name, lora in zip(names, loras, strict=True):
        transformer.set_adapters([])  # Or loading would warn that it turns the last one off.
        transformer.load_lora_adapter(lora, adapter_name=name)
    transformer.set_adapters(names)


@torch.no_grad()
def _vae(subject: Subject, pool: Pool, encodes: bool) -> Finding:
    size, device = subject.size, subject.device
    vae = random_model(AutoencoderKLWan, size.vae, torch.float32, Group(device))
    rows, columns = (min(side, _VAE_SIZE) // 8 | 1 for side in (size.height, size.width))
    shape = (
        (3, _VAE_FRAMES, 8 * rows, 8 * columns)
        if encodes
        else (16, latent_frames(_VAE_FRAMES), rows, columns)
    )
    x = noise(1, *shape).clamp(-1, 1).to(device)

    def run(model: AutoencoderKLWan) -> Tensor:
        return model.encode(x).latent_dist.mode() if encodes else model.decode(x).sample

    stock = timed(partial(run, vae), device)
    torch.cuda.empty_cache()
    parts = {**ABSENT, "vae": vae, "scheduler": None}
    with WanSPPipeline(**parts, devices=subject.devices) as pipe:
        codec_of(pipe.vae).progress["disable"] = True
        with delayed(pool):
            first = run(pipe.vae)
        ours = timed(partial(run, pipe.vae), device)
    error = relative_error([first, ours.result], stock.result)
    return Finding(error, _VAE_TOLERANCES[device.type], ours.seconds, stock.seconds)


def _training(subject: Subject, pool: Pool) -> Finding:
    return pool.submit(_train, subject.size).result()[0]


def _train(worker: Worker, size: SubjectSize) -> Finding | None:
    """Check the gradients of one block in bf16. Every worker runs this, and the first computes stock's."""
    mesh, device, config = worker.mesh, worker.mesh.device, {**size.transformer, "num_layers": 1}
    weights = random_model(WanTransformer3DModel, config, torch.bfloat16, mesh.sp).state_dict()

    def trainable(dtype: torch.dtype) -> Any:
        model = stock_model(config, copy.deepcopy(weights), dtype).to(device).requires_grad_(False)
        model.blocks.requires_grad_(True)
        model.enable_gradient_checkpointing()
        return model

    def gradients(model: Any, is_split: bool = False) -> Tensor:
        video, text = noise(1, 16, 3, *size.latents[1:]), noise(1, size.text_tokens, model.config.text_dim)
        video, text = (x.to(device, model.dtype) for x in (video, text))
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
            sample = model(video, torch.tensor([500.0], device=device), text).sample
        sample.float().square().mean().backward()
        if is_split:
            reduce_gradients(model, mesh)
        return torch.cat([x.grad.flatten() for x in model.blocks[0].attn1.parameters()])

    model = trainable(torch.bfloat16)
    parallelize_transformer(model, mesh)
    with Delays(device, mesh.sp.rank):
        first = gradients(model, is_split=True)
    ours = timed(partial(gradients, model, is_split=True), device)
    del model
    torch.cuda.empty_cache()
    if not mesh.sp.is_leader:
        return None
    stock = timed(partial(gradients, trainable(torch.bfloat16)), device)
    exact = gradients(trainable(torch.float32))
    allowed = 2 * relative_error([stock.result], exact)
    return Finding(relative_error([first, ours.result], exact), allowed, ours.seconds, stock.seconds)
