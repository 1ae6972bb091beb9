"""What a release does to write its samples, and today's code does again to read them."""

import hashlib
import os
import shutil

import torch
from compatibility.interface import TOY
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wan_sp
from wan_sp.cli.main import main

FOLDER = "<folder>"
"""Stands for the run's absolute path in the recorded keys of the latent cache."""
_MTIME_NS = 1_700_000_000 * 10**9


def add_model(folder):
    """Copy the toy model into `folder`, and give every file there a fixed date, as cache keys hold dates."""
    shutil.copytree(TOY, folder / "toy", ignore=shutil.ignore_patterns("causal"))
    for file in folder.rglob("*"):
        os.utime(file, ns=(_MTIME_NS, _MTIME_NS))


def cache_entry(folder, key):
    """Return the file in which a latent cache of format 1 keeps this key."""
    name = hashlib.sha256(key.encode()).hexdigest()
    return folder / "run" / "cache" / name[:2] / f"{name[2:32]}.safetensors"


def move_entry(folder, old_key, new_key):
    os.renames(cache_entry(folder, old_key), cache_entry(folder, new_key))


def train(folder):
    """Run `run.toml` on one rank, and return what it logged, as {name: {step: value}}."""
    assert main(["train", str(folder / "run.toml"), "--sp-degree", "1", "--devices", "cpu"]) == 0
    events = EventAccumulator(str(folder / "run" / "logs")).Reload()
    return {name: {str(x.step): x.value for x in events.Scalars(name)} for name in ("loss", "grad_norm")}


def stream_and_save(model, saved):
    """Return the latents of a short video by the model's own recipe, and save the pipeline in `saved`."""
    with wan_sp.WanSPCausalPipeline.from_pretrained(model, sp_degree=1, devices="cpu") as pipe:
        pipe.save_pretrained(saved)
        return pipe(
            {0: "a red ball moves right", 3: "a blue ball moves left"},
            height=32,
            width=32,
            num_frames=29,
            max_sequence_length=8,
            generator=torch.Generator().manual_seed(0),
            output_type="latent",
        ).frames
