"""One step of training on two ranks against stock diffusers on one, and the memory of its activations.

The model is that of `transformer.py`. All weights are trained, with gradient checkpointing.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from side_by_side import STOCK, is_rank, launch, on_first_rank, take_turns
from torch.distributed._tools.mem_tracker import MemTracker
from transformer import BOTH, FORWARD, build

import wan_sp
from wan_sp.models.loading.checkpoint import read_model
from wan_sp.training.config import TrainingConfig
from wan_sp.training.loss import Example, Objective
from wan_sp.training.trainer import Trainer

RATE = 1e-5


@torch.enable_grad()
def stock_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, x: Example) -> torch.Tensor:
    noisy, timestep = x.latents.lerp(x.noise, x.levels[0])[None], torch.tensor([1000 * x.levels[0]])
    loss = (model(noisy, timestep, x.texts[0][None]).sample - (x.noise - x.latents)).square().mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


@torch.enable_grad()
def our_step(trainer: Trainer, x: Example) -> torch.Tensor:
    loss = trainer.backward(Objective(), [[x]])
    trainer.update(RATE)
    return torch.tensor(loss)


def activations(step: partial[torch.Tensor], model: torch.nn.Module) -> int:
    """The peak of all that a step makes, but for the gradients of the weights."""
    tracker = MemTracker()
    tracker.track_external(model)
    with tracker:
        step()
    (peak,) = tracker.get_tracker_snapshot("peak").values()
    return sum(size for kind, size in peak.items() if kind in ("Activation", "Temp"))


def on_ranks(repeats: int) -> None:
    mesh, (stock, (latents, _, text)), (cfg_peer, _) = wan_sp.init_mesh(), build(), build()
    example, works = Example(latents[0], torch.randn(16, *FORWARD.latents), [0.5], {0: text[0]}), {}
    for name, model in ((STOCK, stock), (BOTH, cfg_peer)):
        model.train().enable_gradient_checkpointing()
        works[name] = partial(stock_step, model, torch.optim.AdamW(model.parameters(), RATE), example)
    with tempfile.TemporaryDirectory() as folder:
        stock.save_pretrained(folder)
        for sharding in ("none", "full"):
            config = TrainingConfig("", Path(), Path(), method="full", sharding=sharding)
            trainer = Trainer(read_model(type(stock), Path(folder)), config, mesh)
            works[f"wan-sp, sharding {sharding}"] = partial(our_step, trainer, example)
    times = take_turns(works | {STOCK: on_first_rank(works[STOCK])}, repeats)
    times.seconds[BOTH] = [seconds / 2 for seconds in times.seconds[BOTH]]  # What the two cores can give.

    ours = works["wan-sp, sharding none"]
    with wan_sp.profile(mesh) as profile:
        for _ in range(3):
            ours()
    sizes = mesh.sp.all_gather_object(activations(ours, ours.args[0].model))
    if mesh.is_leader:
        times.report("A step of training")
        alone = activations(works[STOCK], stock)
        print(
            f"\nActivations: {alone / 2**20:.0f} MiB for stock, and {max(sizes) / alone:.2f} of that a rank."
        )
        print(f"\nThree more of wan-sp's steps, without sharding:\n\n{profile}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    if is_rank():
        on_ranks(repeats)
    else:
        launch("--repeats", str(repeats))
