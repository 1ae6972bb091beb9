"""Memory: measured on the host, counted as a block moves it, and predicted for GPUs."""

import itertools
import math
import os
import random
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jobs
import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from diffusers.utils.logging import disable_progress_bar
from driver import main
from pss import growth_of
from safetensors.torch import save_file
from small_model import pipeline
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore

import wan_sp
from testbed import traffic as counted
from wan_sp.models.catalog import SIZES
from wan_sp.models.layers.formats import Format, Scales
from wan_sp.models.loading.checkpoint import Checkpoint, skeleton
from wan_sp.models.patching import stays_in_fp32
from wan_sp.models.transformer.activations import activation_bytes
from wan_sp.models.video_size import latent_frames
from wan_sp.ops.fused import FP8
from wan_sp.pipelines.generate import quiet_loading
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.pool.pool import Pool
from wan_sp.sp_backend.units import GIB
from wan_sp.tools import tiny_models
from wan_sp.tools.measure.table import markdown
from wan_sp.tools.planner.counting import PeakMemory
from wan_sp.tools.planner.tracing import TransformerTracer
from wan_sp.tools.planner.workload import VideoWorkload
from wan_sp.training import trainer as trainers
from wan_sp.training.config import TrainingConfig
from wan_sp.training.loss import Example, Objective
from wan_sp.training.trainer import Trainer
from wan_sp.weights import PLACEMENTS

RANKS, LAYERS = 4, 40


def growth_and_kept(folder: Path, file: Path, placement: str) -> tuple[int, int]:
    options = {"sp_degree": RANKS, "devices": "cpu", "torch_dtype": torch.bfloat16}
    inputs = torch.randn(1, 16, 2, 8, 8), torch.tensor([500]), torch.randn(1, 8, tiny_models.TEXT_WIDTH)

    def forward(pipe: WanPipeline) -> None:
        assert pipe.transformer(*(x.bfloat16() for x in inputs)).sample.isfinite().all()

    with wan_sp.WanSPPipeline.from_pretrained(folder, **options) as tiny:
        forward(tiny)
        pool, large = tiny.transformer.handle.pool, {"transformer": file, "weight_placement": placement}
        before = pool.submit(jobs.tensor_bytes).result()
        with growth_of([os.getpid(), *pool.pids]) as growth:
            pipe = wan_sp.WanSPPipeline.from_pretrained(folder, **large, **options)
            forward(pipe)
            forward(pipe)
        with pipe:
            after = pool.submit(jobs.tensor_bytes).result()
    return max(growth), max(b - a for a, b in zip(before, after, strict=True))


def host() -> None:
    """Host memory under each placement: 1 GB transformers on four CPU ranks, in bf16.

    The figure is the peak growth of the summed PSS of the caller and its workers, through loading and two
    forwards, over workers that have already run a tiny model. A CPU rank's "GPU" is host memory too.
    What a rank keeps is the sum of its tensors afterwards. It needs Linux.
    """
    warnings.simplefilter("ignore", FutureWarning)
    rows, tiny = [], tiny_models.transformer()
    with tempfile.TemporaryDirectory() as scratch, quiet_loading():
        folder, file = Path(scratch, "tiny"), Path(scratch, "large.safetensors")
        pipeline(tiny).save_pretrained(folder)
        for dtype, heads, hidden in ((torch.bfloat16, 8, 2752), (FP8, 11, 3808)):  # The 14B's proportions.
            config = {"num_attention_heads": heads, "attention_head_dim": 128, "ffn_dim": hidden}
            like = skeleton(type(tiny), {**tiny.config, **config, "num_layers": LAYERS}).state_dict()
            dtypes = {name: dtype if x.ndim == 2 else torch.bfloat16 for name, x in like.items()}
            save_file({name: (torch.randn(x.shape) / 40).to(dtypes[name]) for name, x in like.items()}, file)
            size = file.stat().st_size
            for placement, share in (("replicate", size), ("shard", size / RANKS), ("offload", 0)):
                peak, kept = growth_and_kept(folder, file, placement)
                figures = f"{peak / size:.2f}", f"{(kept - share) / size * LAYERS:.1f}"
                rows.append([f"{dtype}, {size / 1e6:.0f} MB", placement, *figures])
    print(
        markdown(
            ["File", "Placement", "Peak growth, x the file", "A rank keeps, in blocks over its share"], rows
        )
    )


def worker(generations: int = 240, every: int = 40) -> None:
    """A CPU worker's memory over generations that each have a new size.

    Run it again with `LRU_CACHE_CAPACITY=1 ONEDNN_PRIMITIVE_CACHE_CAPACITY=0` to see the share of the kernels
    that torch and oneDNN keep for each shape.
    """
    sizes, rows = list(itertools.product(range(16, 129, 16), range(16, 129, 16), (1, 5, 9, 13))), []
    random.Random(0).shuffle(sizes)
    brief = {"num_inference_steps": 1, "guidance_scale": 1, "max_sequence_length": 8, "output_type": "pt"}
    with tempfile.TemporaryDirectory() as folder:
        pipeline(tiny_models.transformer()).save_pretrained(folder)
        with wan_sp.WanSPPipeline.from_pretrained(
            folder, sp_degree=2, devices="cpu", cfg_parallel=False
        ) as pipe:
            pipe.set_progress_bar_config(disable=True)
            for count, (height, width, frames) in enumerate(sizes[:generations], 1):
                pipe("a heron takes off", height=height, width=width, num_frames=frames, **brief)
                if count == 1 or count % every == 0:
                    resident, tensors, blocks = max(pipe.vae.handle.pool.submit(jobs.holdings).result())
                    rows.append([count, f"{resident:.0f}", f"{tensors:.1f}", f"{blocks:.0f}"])
    print(markdown(["Sizes", "Resident, MiB", "Live tensors, MiB", "Python's blocks, thousands"], rows))


def traffic(by_operator: bool = False) -> None:
    """The bytes that a transformer block reads and writes, summed over two ranks. A CPU's timing hides them.

    Each operator counts as its inputs plus its outputs. One that is a single kernel on a GPU and several on a
    CPU counts once: attention, RMSNorm, and comfy-kitchen's. The unit, U, is one whole 16-bit activation. The
    block has the 14B model's proportions at 832x480x81.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Pool([CPU])) as one,
        closing(Pool([CPU] * 2)) as two,
    ):
        counts = {"stock diffusers, bf16": [counted.of_stock()]}
        for name, case in counted.CASES.items():
            counts[name] = [counted.of_forward(pool, Path(folder), case) for pool in (one, two)]
        counts["the backward in bf16"] = [counted.of_backward(pool) for pool in (one, two)]
    rows = ([name, *(f"{sum(x.values()):.0f}" for x in by_ranks)] for name, by_ranks in counts.items())
    print(markdown(["Block", "One rank", "Two ranks"], rows))
    if by_operator:
        for name, (*_, last) in counts.items():
            print(
                f"\n{name}:",
                ", ".join(f"{operator} {size:.1f}" for operator, size in last.items() if size > 0.05),
            )


@torch.no_grad()
def five_b_alone() -> list[int]:
    """Return the peak of the 5B's activations at its own size: stock's, and ours on one rank."""
    peaks = []
    with FakeTensorMode():
        model = WanTransformer3DModel(**{**SIZES["5B"].config, "num_layers": 2})
        for name, x in model.named_parameters():
            if not stays_in_fp32(model, name):
                x.data = x.data.bfloat16()
        video, text = (torch.empty(x, dtype=torch.bfloat16) for x in ((1, 48, 31, 44, 80), (1, 512, 4096)))
        for _ in range(2):
            with PeakMemory() as memory:
                model(video, torch.empty(1, 31 * 22 * 40), text)
            peaks.append(memory.peak)
            wan_sp.parallelize_transformer(model, wan_sp.init_mesh(devices="cpu"))
    return peaks


def gpu() -> None:
    """Predicted memory for each GPU, from traces of the real transformers in bf16 on fake tensors.

    A figure is the weights on the GPU, plus the traced peak of one forward, which includes dequantizing a
    layer. It leaves out the CUDA context, the allocator's waste, the text encoder and the VAE. The last line
    checks the estimate from which weight_placement="auto" chooses.
    """
    stock, ours = five_b_alone()
    print(f"The 5B's activations on one GPU: {ours / GIB:.2f} GiB, against {stock / GIB:.2f} in stock.\n")
    degrees, rows, ratios = (1, 2, 4, 8), [], []
    for name, size in (("1.3B", {}), ("5B", {}), ("A14B", {"width": 832, "height": 480}), ("A14B", {})):
        forward = (video := VideoWorkload.of(name, **size)).forward
        config, tokens = skeleton(forward.model_cls, forward.config).config, math.prod(forward.latents) // 4
        for form, weights in {"bf16": None, "fp8, int8": "fp8", "GGUF Q4_K": "Q4_K"}.items():
            tracer, cells = TransformerTracer(replace(forward, weights=weights)), []
            for degree in degrees:
                peak = tracer.trace((1.0,) * degree).peak
                cells.append(
                    " / ".join(f"{(tracer.weights(x, degree) + peak) / GIB:.1f}" for x in PLACEMENTS)
                )
                estimate = activation_bytes(config, tokens // degree, forward.dtype, False)
                ratios.append((estimate - HEADROOM_BYTES) / peak)
            rows.append([f"{name}, {video.width}x{video.height}x{video.frames}", form, *cells])
    print("GiB on each GPU, by the number of ranks: replicate / shard / offload\n")
    print(markdown(["Model and video", "Format", *degrees], rows))
    print(f"\nThe estimate of the activations is {min(ratios):.2f} to {max(ratios):.2f} times their trace.")


@torch.no_grad()
def vae_peak(version: str, encodes: bool, frames: int, split: str | None, degree: int) -> float:
    """Return the peak in GiB, at 720p. With no split, it is that of the stock VAE."""
    dist.init_process_group("fake", rank=0, world_size=degree, store=FakeStore())
    with FakeTensorMode():
        vae = AutoencoderKLWan(**SIZES[{"2.1": "14B", "2.2": "5B"}[version]].vae)
        if split:
            wan_sp.parallelize_vae(vae, wan_sp.init_mesh(devices="cpu"), split)
        stride = vae.spatial_compression_ratio
        video = torch.empty(1, 3, frames, 720, 1280)
        latents = torch.empty(1, vae.config.z_dim, latent_frames(frames), 720 // stride, 1280 // stride)
        with PeakMemory() as memory:
            output = vae.encode(video).latent_dist.parameters if encodes else vae.decode(latents).sample
    dist.destroy_process_group()
    return (memory.peak - output.numel() * output.itemsize) / GIB


def vae(vaes: Sequence[str] = ("2.1", "2.2")) -> None:
    """Peak activation memory of one rank, for the real VAEs at 1280x720x81, traced on fake tensors.

    It counts the tensors that are alive, apart from the weights, the input and the output. It cannot
    see a GPU's allocator or cuDNN's workspace. The rank is the first, which has the largest share
    and keeps the caches between rounds.
    """
    disable_progress_bar()
    warnings.filterwarnings("ignore", "vae_split='halo' gains nothing")
    for version, encodes in itertools.product(vaes, (False, True)):
        stock, rows = vae_peak(version, encodes, 81, None, 1), []
        print(f"\nWan {version} {'encode' if encodes else 'decode'} in fp32: stock needs {stock:.2f} GiB\n")
        for split, degree in (("rows", 2), ("rows", 4), ("rows", 8), ("cache", 4), ("halo", 4)):
            short = vae_peak(version, encodes, 81, split, degree)
            long = f"{vae_peak(version, encodes, 809, split, degree):.2f}" if degree == 4 else ""
            rows.append([split, degree, f"{short:.2f}", f"{short * degree / stock:.2f}", long])
        print(markdown(["Split", "Ranks", "GiB", "x Ranks / stock", "GiB at ten times the length"], rows))


def fake_file(is_fp8: bool) -> Checkpoint:
    """Return the 14B as a file in bf16, or in scaled fp8."""
    model, tensors, formats = skeleton(WanTransformer3DModel, SIZES["14B"].config), {}, {}
    for name, x in model.named_parameters():
        if is_fp8 and x.ndim == 2:
            formats[name] = Format(FP8, Scales(torch.ones(1, 1)))
        tensors[name] = torch.empty(x.shape, dtype=torch.uint8 if name in formats else torch.bfloat16)
    stored = SimpleNamespace(drop_pages=lambda: None)
    return Checkpoint(stored, WanTransformer3DModel, dict(model.config), tensors, formats)


def peak_of_step(trainer: Trainer, width: int, height: int, frames: int) -> int:
    """Return the most bytes that a forward and its backward hold, beyond the weights and the optimizer."""
    shape = (16, latent_frames(frames), height // 8, width // 8)
    example = Example(torch.empty(shape), torch.empty(shape), [0.5], {0: torch.empty(512, 4096)})
    trainer.optimizer.zero_grad()
    with PeakMemory() as memory:
        with trainer.autocast():
            loss = Objective().error(trainer.model, [example], CPU)
        loss.backward()
    return memory.peak


def training() -> None:
    """Predicted GPU memory of training a LoRA on the 14B, from a trace of the real trainer on fake tensors.

    A figure is the peak of a step on one GPU, in bf16 with gradient checkpointing: the weights, the LoRA with
    its gradients and AdamW's moments, and the activations. It leaves out the CUDA context, the allocator's
    waste, sample clips, and the encoding before the first step.
    """
    config, lengths, rows = TrainingConfig("", Path(), Path(), precision="bf16"), (1, 17, 33, 81), []
    for name in ("skeleton", "inject_adapter_in_model"):  # They make meta tensors, and cannot move fake ones.
        setattr(trainers, name, unset_fake_temporarily()(getattr(trainers, name)))
    for form in ("fp8", "bf16"):
        with FakeTensorMode(allow_non_fake_inputs=True):
            trainer = Trainer(fake_file(form == "fp8"), config, Mesh.solo(CPU))
            held = sum(x.nbytes * (3 if x.requires_grad else 1) for x in trainer.model.parameters())
            sizes = [held, *(held + peak_of_step(trainer, 832, 480, frames) for frames in lengths)]
        rows.append([form, *(f"{size / GIB:.1f}" for size in sizes)])
    print(markdown(["Base", "Weights and optimiser", *(f"832x480x{frames}" for frames in lengths)], rows))


if __name__ == "__main__":
    main(host, worker, traffic, gpu, vae, training)
