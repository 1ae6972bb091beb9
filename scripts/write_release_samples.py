"""Have the latest release write the samples that `tests/compatibility` holds later versions to.

Unpack the release as FOLDER/wan_sp. Then run both of these, the second with ComfyUI's Python:

    PYTHONPATH=FOLDER python scripts/write_release_samples.py NAME FOLDER
    PYTHONPATH=FOLDER python scripts/write_release_samples.py NAME FOLDER --comfyui .comfyui/ComfyUI
"""

import argparse
import asyncio
import json
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import wan_sp

TESTS = Path(__file__).resolve().parents[1] / "tests"
CONFIG = """\
model = "toy"
data = "clips"
output = "run"
height = 32
width = 32
frames = 5
fps = 16
text_tokens = 8
lora_rank = 1
learning_rate = 0.01
steps = {steps}
"""
CAPTIONS = ("a red ball moves right", "a blue ball moves left", "a green ball moves up")
# No value is the default, so a key that is dropped on reading shows.
RECIPE = {"format": 1, "block_frames": 2, "window_frames": 4, "sink_frames": 1, "num_inference_steps": 2}
RECIPE |= {"guidance_scale": 2.0, "shift": 3.0, "is_distilled": True, "recaches": True}


def write_json(file: Path, content: object) -> None:
    file.write_text(json.dumps(content, indent=1) + "\n", newline="\n")


def write_training(samples: Path, folder: Path) -> None:
    """Keep a run's checkpoint and cache after two steps, and the curve on which the release goes on."""
    import numpy as np
    from compatibility import scenarios

    from support.films import write_film

    run, kept = folder / "run", folder / "kept"
    (folder / "clips").mkdir()
    for index, caption in enumerate(CAPTIONS):
        pixels = np.random.default_rng(index).integers(0, 256, (5, 4, 4, 3), np.uint8)
        write_film(folder / "clips", pixels.repeat(8, 1).repeat(8, 2), f"{index}.mov")
        (folder / "clips" / f"{index}.txt").write_text(caption)
    scenarios.add_model(folder)
    (folder / "run.toml").write_text(CONFIG.format(steps=2))
    scenarios.train(folder)

    shutil.rmtree(run / "logs")
    (folder / "run.toml").write_text(CONFIG.format(steps=5))
    for name in ("clips", "run/cache", "run/checkpoints"):
        shutil.copytree(folder / name, kept / name)
    shutil.copy(folder / "run.toml", kept)
    resumed = scenarios.train(folder)

    # The run's absolute path is in a note of torch's, which loading ignores.
    (index_file,) = kept.rglob(".metadata")
    metadata = pickle.loads(index_file.read_bytes())
    metadata.storage_meta.checkpoint_id = None
    index_file.write_bytes(pickle.dumps(metadata))
    assert not any(folder.name.encode() in x.read_bytes() for x in kept.rglob("*") if x.is_file())
    shutil.make_archive(str(samples / "training"), "zip", kept)
    write_json(samples / "training.json", {"resumed": resumed})


def write_causal_pipeline(samples: Path, folder: Path) -> None:
    """Keep a saved pipeline's recipe, and latents that it makes. The rest of it is the toy model."""
    from compatibility import scenarios
    from safetensors.torch import save_file

    write_json(folder / "toy/transformer/causal.json", RECIPE)
    latents = scenarios.stream_and_save(folder / "toy", folder / "saved")
    save_file({"latents": latents.contiguous()}, samples / "causal_latents.safetensors")
    shutil.copy(folder / "saved/transformer/causal.json", samples)


def write_batches(samples: Path, folder: Path) -> None:
    """Keep the folders of videos and pictures that the release's command makes."""
    from compatibility import scenarios

    start = Path.cwd()
    os.chdir(folder)  # The batches name their inputs by relative paths.
    try:
        scenarios.write_batch_inputs()
        for name in scenarios.BATCHES:
            assert scenarios.generate(name) == 0
            shutil.copytree(name, samples / "batches" / name, dirs_exist_ok=True)
    finally:
        os.chdir(start)


def write_nodes(samples: Path, comfyui: Path) -> None:
    """Keep what `/object_info` serves for each node, and the smallest of the release's workflows."""
    sys.path.insert(0, str(comfyui.resolve()))
    from comfy.cli_args import args
    from compatibility.releases import describe_node

    with tempfile.TemporaryDirectory() as empty:  # So that no model file is among the choices.
        args.cpu, args.base_directory = True, empty
        nodes = asyncio.run(wan_sp.comfy_entrypoint().get_node_list())
        infos = [node.GET_NODE_INFO_V1() for node in nodes]
    write_json(samples / "nodes.json", {info["name"]: describe_node(info) for info in infos})
    workflows = Path(wan_sp.__file__).with_name("workflows").glob("*.json")
    shutil.copy(min(workflows, key=lambda file: file.stat().st_size), samples / "workflow.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", help="of the release, and of its folder of samples")
    parser.add_argument("folder", type=Path, help="holds the release as wan_sp")
    parser.add_argument("--comfyui", type=Path, help="a ComfyUI checkout: write the samples of the nodes")
    args = parser.parse_args()
    if Path(wan_sp.__file__).resolve().parents[1] != args.folder.resolve():
        parser.error(f"wan_sp comes from {wan_sp.__file__}; set PYTHONPATH={args.folder}")
    sys.path.append(str(TESTS))
    samples = TESTS / "compatibility" / args.name
    samples.mkdir(exist_ok=True)
    if args.comfyui:
        write_nodes(samples, args.comfyui)
        return

    from compatibility.interface import describe

    interface = describe(with_stock_signatures=False)
    for earlier in samples.parent.glob("*/interface.json"):  # Only the latest release's must still hold.
        earlier.unlink()
    write_json(samples / "interface.json", interface)
    with tempfile.TemporaryDirectory() as folder:
        write_training(samples, Path(folder).resolve())
        write_causal_pipeline(samples, Path(folder))
        write_batches(samples, Path(folder))
    # An editable install would supply a module that the release lacks.
    files = [x.__file__ for name, x in sys.modules.items() if name.startswith("wan_sp.")]
    assert all(Path(file).resolve().is_relative_to(args.folder.resolve()) for file in files)


if __name__ == "__main__":
    main()
