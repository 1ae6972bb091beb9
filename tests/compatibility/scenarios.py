"""What a release does to write its samples, and today's code does again to read them."""

import os
import shutil
from pathlib import Path

import torch
from compatibility.interface import TOY
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wan_sp
from wan_sp.cli.main import main

BATCHES = {
    "videos": "--prompts prompts.txt --count 2 --frames 5 --lora lora.safetensors:0.5",
    "pictures": "--prompt blue --count 1 --frames 1",
    "streamed": "--prompt blue --count 1 --frames 5 --causal --transformer causal "
    "--image pictures/0001-seed10001.png",
}
"""The flags of `wan-sp generate` for each batch folder."""
_MTIME_NS = 1_700_000_000 * 10**9


def add_model(folder):
    """Copy the toy model into `folder`, and fix every file's date, which a cache of format 1 goes by."""
    shutil.copytree(TOY, folder / "toy", ignore=shutil.ignore_patterns("causal"))
    for file in folder.rglob("*"):
        os.utime(file, ns=(_MTIME_NS, _MTIME_NS))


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


def write_batch_inputs():
    """Write the files that `BATCHES` names into the working directory."""
    Path("prompts.txt").write_text("# the toy's own\na red ball moves right\n")
    shutil.copytree(TOY / "causal", "causal")
    down = (torch.arange(4096 * 96) % 7).view(4096, 96) / 1e4  # Large enough to have been sampled.
    layer = "transformer.blocks.0.attn1.to_q"
    save_file(
        {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": down.T.contiguous()}, "lora.safetensors"
    )


def generate(name, more="--seed 10001"):
    """Make or resume one of `BATCHES` in the working directory, and return the command's status."""
    flags = f"--height 32 --width 32 --steps 2 --devices cpu --output {name} {BATCHES[name]} {more}"
    return main(["generate", "--model", str(TOY), *flags.split()])
