"""Train the toy Wan that `wan-sp demo` shows, and put it in the package.

python scripts/toy/make.py WORK_FOLDER

What is already in the folder is kept, so a run that was cut short goes on.
"""

import csv
import json
import sys
from pathlib import Path

import autoencoder
import numpy as np
import shapes
import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from wan_sp.cli.main import main as wan_sp
from wan_sp.media.video_write import write_video
from wan_sp.tools import tiny_models

TRANSFORMER = {"num_attention_heads": 4, "attention_head_dim": 24, "ffn_dim": 384, "num_layers": 4}
TRANSFORMER |= {"freq_dim": 64, "in_channels": autoencoder.CHANNELS, "out_channels": autoencoder.CHANNELS}
CLIPS = 768
CHANGES = (5, 13)
"""The first frames of the second and the third block."""

COMMON = {"model": "untrained", "cache": "cache", "height": shapes.SIDE, "width": shapes.SIDE}
COMMON |= {"method": "full", "schedule": "cosine", "warmup_steps": 50, "checkpoint_every": 250}
COMMON |= {
    "gradient_checkpointing": False,
    "sample_prompts": [shapes.HELD_OUT[0].caption],
    "sample_steps": 10,
}
WHOLE = {"data": "steady.csv", "frames": 17, "batch_size": 16}
CAUSAL = {"data": "changing.csv", "frames": 21, "batch_size": 8, "causal": True, "block_frames": 2}
# Wan's 512 tokens of text are most of so small a model's work. So it learns with 8, and then adapts.
STAGES = {
    "whole-short": (None, {**WHOLE, "steps": 3000, "learning_rate": 2e-3, "text_tokens": 8}),
    "whole": ("whole-short", {**WHOLE, "steps": 500, "learning_rate": 7e-4}),
    "causal-short": ("whole-short", {**CAUSAL, "steps": 1500, "learning_rate": 1e-3, "text_tokens": 8}),
    "causal": ("causal-short", {**CAUSAL, "steps": 250, "learning_rate": 5e-4}),
}


def untrained(vae: AutoencoderKLWan) -> WanPipeline:
    """Its text encoder keeps its random weights, which tell a dozen words apart well enough."""
    torch.manual_seed(0)
    words = sorted({word for scene in shapes.SCENES for word in scene.caption.split()})
    numbered = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *words])}
    reader = Tokenizer(models.WordLevel(numbered, "<unk>"))
    reader.pre_tokenizer = pre_tokenizers.Whitespace()
    reader.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    text = tiny_models.text_components() | {
        "tokenizer": PreTrainedTokenizerFast(tokenizer_object=reader, **special)
    }
    return WanPipeline(vae=vae, transformer=tiny_models.transformer(**TRANSFORMER), **text)


def write_data(table: Path, frames: int, changes: tuple[int, ...]) -> None:
    """Three clips in four change colour and direction, at one of `changes`."""
    rng, rows = np.random.default_rng(frames), [("video", "caption", "from_frame")]
    table.with_suffix("").mkdir(exist_ok=True)
    for index in range(CLIPS):
        first = shapes.TRAINED[index % len(shapes.TRAINED)]
        others = [x for x in shapes.TRAINED if x.shape == first.shape and x.direction != first.direction]
        scenes = {0: first}
        if changes and rng.random() < 0.75:
            scenes[int(rng.choice(changes))] = others[rng.integers(len(others))]
        name = f"{table.stem}/{index}.mp4"
        write_video(table.parent / name, shapes.film(scenes, frames, rng), fps=16)
        rows += [(name, scene.caption, str(frame)) for frame, scene in scenes.items()]
    with table.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def train(work: Path, stage: str) -> None:
    start, settings = STAGES[stage]
    settings = {**COMMON, **settings, "output": stage, "sample_every": 1000}
    settings |= {"transformer": f"{start}/transformer"} if start else {}
    config = work / f"{stage}.toml"
    config.write_text("".join(f"{name} = {json.dumps(x)}\n" for name, x in settings.items()))
    if status := wan_sp(["train", str(config), "--devices", "cpu"]):
        sys.exit(status)


def ship(work: Path, folder: Path) -> None:
    """In fp16, to be small, and under names that transformers 4 knows too."""
    whole, causal = (
        WanTransformer3DModel.from_pretrained(work / x / "transformer") for x in ("whole", "causal")
    )
    pipe = WanPipeline.from_pretrained(work / "untrained", transformer=whole)
    pipe.vae.half(), whole.half()
    pipe.save_pretrained(folder)
    causal.half().save_pretrained(folder / "causal")
    (folder / "causal/causal.json").write_bytes((work / "causal/transformer/causal.json").read_bytes())
    for file in folder.rglob("*.json"):
        content = json.loads(file.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))
        content = {name: x for name, x in content.items() if name not in ("_name_or_path", "is_local")}
        file.write_text(json.dumps(content, indent=2) + "\n")


def prepare(work: Path) -> None:
    if not (work / "vae").exists():
        autoencoder.train().save_pretrained(work / "vae")
    if not (work / "untrained").exists():
        untrained(AutoencoderKLWan.from_pretrained(work / "vae")).save_pretrained(work / "untrained")
    for settings, changes in ((WHOLE, ()), (CAUSAL, CHANGES)):
        if not (work / settings["data"]).exists():
            write_data(work / settings["data"], settings["frames"], changes)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    work = Path(sys.argv[1])
    prepare(work)
    for stage in STAGES:
        train(work, stage)
    ship(work, tiny_models.TOY)
