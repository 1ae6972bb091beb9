"""Small data sets, and the plain one-process reference for training: stock diffusers with dense masks."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.films import write_film
from support.models import randn
from wan_sp.cli.main import main
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.mesh import Mesh, build_mesh
from wan_sp.tools import tiny_models
from wan_sp.training import loop
from wan_sp.training.config import read_config
from wan_sp.training.dataset import Dataset
from wan_sp.training.latent_cache import LatentCache
from wan_sp.training.loss import Example
from wan_sp.training.plan import Plan
from wan_sp.training.run_spec import RunSpec

CAPTIONS = {"a": "a heron", "b": "two herons, wading", "c": "héron cendré"}
LENGTHS = {"a": 9, "b": 5, "c": 11}


def pixels(name, height=48, width=80):
    return np.random.default_rng(ord(name)).integers(0, 256, (LENGTHS[name], height, width, 3), np.uint8)


def write_clips(folder, height=48, width=80):
    folder.mkdir(exist_ok=True)
    for name, caption in CAPTIONS.items():
        write_film(folder, pixels(name, height, width), f"{name}.mov")
        (folder / f"{name}.txt").write_text(caption, encoding="utf-8")
    return folder


def write_mixed_clips(folder):
    """Three landscape clips, two portrait ones of the same length, and a square picture."""
    write_clips(folder)
    for name, source in (("d", "a"), ("e", "c")):
        write_film(folder, pixels(source, 80, 48), f"{name}.mov")
        (folder / f"{name}.txt").write_text("a heron, upright")
    Image.fromarray(pixels("a", 48, 48)[0]).save(folder / "f.png")
    (folder / "f.txt").write_text("a still heron")
    return folder


def write_config(folder, model, name="run", **settings):
    usual = {"model": str(model), "data": "clips", "output": name, "height": 48, "width": 80, "frames": 9}
    usual |= {"fps": 16, "steps": 2, "learning_rate": 1e-2}
    lines = (f"{key} = {json.dumps(x)}\n" for key, x in (usual | settings).items() if x is not None)
    (folder / f"{name}.toml").write_text("".join(lines))
    return folder / f"{name}.toml"


def train(config, *flags):
    return main(["train", str(config), "--devices", "cpu", *map(str, flags)])


def on_ranks(mesh, config, replicas=1):
    layout = torch.arange(mesh.sp.size).view(replicas, -1).tolist()
    loop.train(RunSpec.of(read_config(config)), build_mesh(layout, mesh.device, is_supervised=True))


def opened(config, mesh=None, replicas=1):
    """The plan, cache and examples of a run. Nothing is encoded."""
    mesh = mesh or Mesh.solo(CPU)
    plan = Plan.of(RunSpec.of(read_config(config)), mesh, replicas)
    cache = LatentCache(plan.spec, plan.clips, mesh)
    return plan, cache, Dataset(plan, cache)


def curve(output):
    """The loss at each step, as TensorBoard shows it.

    TensorBoard orders event files by name, events.out.tfevents.SECOND.HOST.PID.COUNTER. Tests start several
    runs within a second, so the files are joined in the order in which they were written.
    """
    files = sorted(output.glob("logs/*"), key=lambda x: (int(x.name.split(".")[3]), x.stat().st_mtime_ns))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, files[0].name).write_bytes(b"".join(file.read_bytes() for file in files))
        events = EventAccumulator(folder).Reload()
    return [(event.step, event.value) for event in events.Scalars("loss")]


def assert_same_run(output, expected):
    assert [step for step, _ in curve(output)] == [step for step, _ in curve(expected)]
    assert dict(curve(output)) == pytest.approx(dict(curve(expected)), rel=1e-4)


def example(frames, seed=0, size=(6, 10), blocks=1, changes=(), channels=16):
    texts = {block: randn(7, tiny_models.TEXT_WIDTH, seed=seed + 10 * block) for block in (0, *changes)}
    levels = np.random.default_rng(seed).random(blocks).tolist()
    return Example(
        randn(channels, frames, *size, seed=seed),
        randn(channels, frames, *size, seed=seed + 1),
        levels,
        texts,
    )


class Dense(WanAttnProcessor):
    def __init__(self, mask):
        self.mask = mask

    def __call__(self, attn, x, text=None, mask=None, rotary=None):
        return super().__call__(attn, x, text, self.mask[None, None], rotary)


def dense_forward(model, latents, timesteps, texts, sees, reads, times):
    """One video. `sees` is frames x frames, `reads` each frame's text, and `times` its rotary position."""
    size = latents.shape[3] * latents.shape[4] // 4
    owner = torch.arange(len(texts)).repeat_interleave(len(texts[0]))
    for block in model.blocks:
        block.attn1.set_processor(Dense(sees.repeat_interleave(size, 0).repeat_interleave(size, 1)))
        block.attn2.set_processor(Dense(torch.tensor(reads).repeat_interleave(size)[:, None] == owner))

    def at_times(rope, args, made):
        tables = rope.forward(latents[:, :, :1].expand(-1, -1, max(times) + 1, -1, -1))
        return tuple(x.unflatten(1, (-1, size))[:, list(times)].flatten(1, 2) for x in tables)

    with model.rope.register_forward_hook(at_times):
        by_token = torch.as_tensor(timesteps).float().repeat_interleave(size)[None]
        return model(latents, by_token, torch.cat(list(texts))[None]).sample


def _errors(model, x, gives_first, block):
    """Of one clip alone, with no padding."""
    blocks = torch.arange(x.frames) // (block or x.frames)
    levels = torch.tensor(x.levels)[blocks]
    levels[0] *= not gives_first
    noisy = ((1 - levels[:, None, None]) * x.latents + levels[:, None, None] * x.noise)[None]
    if block:
        both, is_noisy = blocks.repeat(2), torch.arange(2 * x.frames) >= x.frames
        sees_clean = torch.where(is_noisy[:, None], both < both[:, None], both <= both[:, None])
        sees = torch.where(is_noisy, is_noisy[:, None] & (both == both[:, None]), sees_clean)
        reads = [sum(start <= each for start in x.texts) - 1 for each in both.tolist()]
        inputs = torch.cat([x.latents[None], noisy], 2), 1000 * torch.cat([0 * levels, levels])
        output = dense_forward(model, *inputs, [*x.texts.values()], sees, reads, [*range(x.frames)] * 2)
        output = output[:, :, x.frames :]
    else:
        noisy = noisy if x.condition is None else torch.cat([noisy, x.condition[None]], 1)
        timesteps = 1000 * levels.repeat_interleave(x.latents.shape[2:].numel() // 4)[None]
        output = model(noisy, timesteps, x.texts[0][None], None if x.image is None else x.image[None]).sample
    return (output[0] - (x.noise - x.latents))[:, int(gives_first) :].square().flatten()


def reference_loss(model, examples, gives_first=False, block=None):
    return torch.cat([_errors(model, x, gives_first, block) for x in examples]).mean()


def assert_same_gradients(ours, model):
    """Each within 1e-4 of its own size. Those that are zero but for rounding go by the largest."""
    stock = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    assert ours.keys() == stock.keys()
    least = 1e-4 * max(x.norm() for x in stock.values())
    errors = {name: float((ours[name] - x).norm() / max(x.norm(), least)) for name, x in stock.items()}
    assert {name: error for name, error in errors.items() if not error <= 1e-4} == {}
