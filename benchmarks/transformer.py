"""The transformer on two one-thread CPU ranks, against stock diffusers on one thread."""

import contextlib
import copy
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import results
import torch
from diffusers import WanTransformer3DModel
from driver import BOTH_CORES, STOCK, halved, link_name, main, planned, relaunched, report
from small_model import CASE, FORWARD, held_link, median_rates, transformer
from torch.distributed._tools.mem_tracker import MemTracker
from training_steps import RATE, our_step, stock_step

import wan_sp
from wan_sp.models.loading.checkpoint import read_model
from wan_sp.models.patching import stays_in_fp32
from wan_sp.sp_backend.group import GroupState
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.transport import with_rings
from wan_sp.tools.measure import benchmark
from wan_sp.tools.measure.on_ranks import TimedFn
from wan_sp.tools.measure.runner import FP32_TOLERANCE, Outcome, Variant, relative_error, take_turns, timed
from wan_sp.tools.measure.table import markdown
from wan_sp.tools.planner.hardware import Rates
from wan_sp.tools.planner.measuring import measure_link, measure_rates
from wan_sp.tools.planner.predictor import Predictor
from wan_sp.tools.planner.tracing import TransformerTracer
from wan_sp.training.config import TrainingConfig
from wan_sp.training.loss import Example
from wan_sp.training.trainer import Trainer

OURS, ALONE, THEIRS = "wan-sp", "wan-sp, one rank", "diffusers"


def variant(mesh: Mesh, name: str, function: TimedFn, tolerance: float = FP32_TOLERANCE) -> Variant:
    """Return a variant that every rank times. Those for one rank run on the first, while the other waits."""
    is_idle = name in (STOCK, ALONE) and not mesh.is_leader
    work = timed((lambda: None) if is_idle else function, group=mesh.sp)
    return Variant.of(name, halved(work) if name == BOTH_CORES else work, tolerance)


def our_forward(mesh: Mesh, fp8_exchange: bool = False) -> TimedFn:
    return benchmark.our_forward(transformer(), CASE, mesh, fp8_exchange)


def changed(mesh: Mesh, has_rings: bool = False, exchange: str = "auto") -> Mesh:
    """Return the mesh as `WAN_SP_TRANSPORT=shm` or `WAN_SP_EXCHANGE` would make it."""
    group = replace(mesh.sp, state=GroupState(exchange=exchange))
    mesh = replace(mesh, sp=with_rings(group) if has_rings else group)
    mesh.calibrate()
    return mesh


def race(mesh: Mesh, variants: Sequence[Variant], repeats: int) -> tuple[list[Outcome], list[Rates]]:
    """Return the outcomes, and each rank's rates, which are measured between the turns."""
    samples: list[Rates] = []
    outcomes = take_turns(variants, repeats, lambda: samples.append(measure_rates(FORWARD, mesh.device)))
    return outcomes, mesh.sp.all_gather_object(median_rates(samples))


def profiled(mesh: Mesh, function: TimedFn, repeats: int) -> str:
    with wan_sp.profile(mesh) as profile:
        for _ in range(repeats):
            function()
    return str(profile)


@relaunched(on_two_ranks=True)
@torch.no_grad()
def forward(links: Sequence[int] = (0, 450, 225), repeats: int = 11, save: bool = False) -> None:
    """One forward, also against diffusers' context parallelism, on open and held links.

    Beside each time stands what `wan-sp plan` predicts. --save keeps the speed-ups for the plot.
    """
    (megabits,), mesh = links, wan_sp.init_mesh()
    stock, ours = benchmark.forward(transformer(), CASE, mesh), our_forward(mesh)
    variants = [
        variant(mesh, STOCK, stock),
        variant(mesh, OURS, ours),
        variant(mesh, THEIRS, benchmark.their_forward(transformer(), CASE, mesh)),
        variant(mesh, "wan-sp, shared memory", our_forward(changed(mesh, has_rings=True))),
    ]
    if megabits:
        variants.append(
            variant(mesh, "wan-sp, Ulysses alone", our_forward(changed(mesh, exchange="ulysses")))
        )
        variants.append(variant(mesh, "wan-sp, fp8 exchange", our_forward(mesh, fp8_exchange=True), 0.1))
    else:
        variants.append(variant(mesh, ALONE, our_forward(Mesh.solo(mesh.device))))
    outcomes, rates = race(mesh, [*variants, variant(mesh, BOTH_CORES, stock)], repeats)
    link, summary = held_link(megabits) if megabits else measure_link(mesh.sp), profiled(mesh, ours, 5)
    if mesh.is_leader:
        step = Predictor(TransformerTracer(FORWARD)).step
        alone, split = step(rates[:1], link).seconds, step(rates, link, speeds=(1, 1)).seconds
        report(
            f"Transformer, {link_name(megabits)}",
            outcomes,
            planned({STOCK: alone, ALONE: alone, OURS: split}),
        )
        print(f"\nFive more of wan-sp's forwards:\n\n{summary}", flush=True)
        if save:
            speed_ups = {x.variant.name: statistics.median(x.speed_ups) for x in outcomes[1:3]}
            results.save("transformer", f"{megabits} Mbit/s" if megabits else "open", speed_ups)


@contextlib.contextmanager
def pinned_and_second_slowed(rank: int) -> Iterator[None]:
    """The rival is a child, since the system shares a core among sessions before it does among processes."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    rival = subprocess.Popen([sys.executable, "-c", spin]) if rank else None
    try:
        yield
    finally:
        if rival:
            rival.kill()
            rival.wait()


@relaunched(on_two_ranks=True)
@torch.no_grad()
def unequal(repeats: int = 11) -> None:
    """One forward on a rank and another at half its speed, against stock on the fast one alone.

    Each rank is pinned to a core, and the second shares its core with a busy process. It needs Linux.
    """
    equal = wan_sp.init_mesh()
    with pinned_and_second_slowed(equal.sp.rank):
        measured = wan_sp.init_mesh(device_speeds="measure")
        meshes = {
            "equal shares": equal,
            "given as 1, 0.5": wan_sp.init_mesh(device_speeds=(1, 0.5)),
            f"measured as {', '.join(f'{x:g}' for x in measured.sp.speeds)}": measured,
        }
        variants = [variant(equal, STOCK, benchmark.forward(transformer(), CASE, equal))]
        variants += [variant(equal, name, our_forward(mesh)) for name, mesh in meshes.items()]
        (outcomes, rates), link = race(equal, variants, repeats), measure_link(equal.sp)
    if equal.is_leader:
        step = Predictor(TransformerTracer(FORWARD)).step
        seconds = {name: step(rates, link, speeds=mesh.sp.speeds).seconds for name, mesh in meshes.items()}
        report("One rank at half speed", outcomes, planned(seconds | {STOCK: step(rates[:1], link).seconds}))


def activations(step: TimedFn, model: torch.nn.Module) -> int:
    """Return the peak bytes of all that a step makes, but for the gradients of the weights."""
    tracker = MemTracker()
    tracker.track_external(model)
    with tracker:
        step()
    (peak,) = tracker.get_tracker_snapshot("peak").values()
    return sum(size for kind, size in peak.items() if kind in ("Activation", "Temp"))


@relaunched(on_two_ranks=True)
def training(repeats: int = 7) -> None:
    """One step of training on all weights, with gradient checkpointing, and the memory of its activations."""
    mesh, stock, steps = wan_sp.init_mesh(), transformer(), {}
    (latents, noise), text = (
        torch.randn(2, 16, *CASE.latents),
        torch.randn(CASE.text_tokens, stock.config.text_dim),
    )
    example = Example(latents, noise, [0.5], {0: text})
    for name, model in ((STOCK, stock), (BOTH_CORES, transformer())):
        model.train().enable_gradient_checkpointing()
        steps[name] = partial(stock_step, model, torch.optim.AdamW(model.parameters(), RATE), example)
    with tempfile.TemporaryDirectory() as folder:
        stock.save_pretrained(folder)
        for sharding in ("none", "full"):
            config = TrainingConfig("", Path(), Path(), method="full", sharding=sharding)
            trainer = Trainer(read_model(type(stock), Path(folder)), config, mesh)
            steps[f"wan-sp, sharding {sharding}"] = partial(our_step, trainer, example)
    outcomes = take_turns([variant(mesh, *each) for each in steps.items()], repeats)

    ours = steps["wan-sp, sharding none"]
    summary, sizes = profiled(mesh, ours, 3), mesh.sp.all_gather_object(activations(ours, ours.args[0].model))
    if mesh.is_leader:
        report("A step of training", outcomes)
        alone = activations(steps[STOCK], stock)
        print(
            f"\nActivations: {alone / 2**20:.0f} MiB for stock, and {max(sizes) / alone:.2f} of that a rank."
        )
        print(f"\nThree more of wan-sp's steps, without sharding:\n\n{summary}")


@relaunched(on_two_ranks=True)
@torch.no_grad()
def fp8_error() -> None:
    """How far fp8 on the wire moves a forward, beside what bf16 does already.

    The model is as deep as the 1.3B, with heads of its size and random weights. Those attend almost evenly,
    where trained ones do not, so the queries are also scaled up to sharpen attention.
    """
    mesh, rows = wan_sp.init_mesh(), []
    for sharpness in (1, 4, 8):
        torch.manual_seed(0)
        model = WanTransformer3DModel(num_attention_heads=2, ffn_dim=1024, num_layers=30, text_dim=64).eval()
        for block in model.blocks:
            block.attn1.norm_q.weight.mul_(sharpness)
        video, timestep, text = torch.randn(1, 16, 4, 24, 32), torch.tensor([500]), torch.randn(1, 64, 64)
        exact = model(video, timestep, text).sample
        for name, x in model.named_parameters():
            x.data = x.data if stays_in_fp32(model, name) else x.data.bfloat16()
        ours, in_fp8 = copy.deepcopy(model), copy.deepcopy(model)
        wan_sp.parallelize_transformer(ours, mesh)
        wan_sp.parallelize_transformer(in_fp8, mesh, fp8_exchange=True)
        outputs = (each(video.bfloat16(), timestep, text.bfloat16()).sample for each in (model, ours, in_fp8))
        rows.append([sharpness, *(f"{relative_error(x, exact):.1%}" for x in outputs)])
    if mesh.is_leader:
        print("Relative RMS error of the output, against stock in fp32\n")
        print(
            markdown(["Spread of the logits", "Stock in bf16", "wan-sp in bf16", "With fp8_exchange"], rows)
        )


if __name__ == "__main__":
    main(forward, unequal, training, fp8_error)
