"""Whole prompts in a real ComfyUI, node by node beside stock, over a user's edits.

With GPUs the templates and their files have their real sizes, and on CPUs they are miniatures. Run it as
`python scripts/dev.py benchmark-prompt`, or with the Python of the ComfyUI in `COMFYUI_DIR`.
"""

import os

import torch

if torch.cuda.device_count():  # This starts no CUDA context, so the halves can still be made.
    os.environ["COMFYUI_GPU"] = "1"

import testbed.comfyui.in_process  # noqa: F401 - it makes this checkout importable as `wan_sp`

# isort: split
import asyncio
import json
import shlex
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import aiohttp
from driver import main
from halves import leaving_free, memory_limit, on_halves
from prompt_counts import counts
from safetensors.torch import load_file

from testbed.comfyui.graphs import Parallelized, Stock
from testbed.comfyui.server import IS_ON_GPU, ROOT, Node, NodeError, Server, install
from testbed.comfyui.templates import TEMPLATES, Inputs
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.measure.table import markdown

EDITS: dict[str, Callable[[Inputs], Inputs]] = {
    "first": lambda inputs: inputs,
    "seed": lambda inputs: inputs._replace(seed=inputs.seed + 1),
    "text": lambda inputs: inputs._replace(text_and_picture=inputs.text_and_picture + 1),
    "lora": lambda inputs: inputs._replace(strength=0.8 * inputs.strength),
}
"""What changes before each prompt. "text" is a new text and a new picture."""
STAGES = {
    "Text": ("TextEncode",),
    "Encode": ("ImageToVideo", "ImgToVideo", "Upsampler"),
    "Sample": ("KSampler",),
    "Decode": ("Decode",),
    "Save": ("CreateVideo", "SaveVideo"),
}
"""Parts of the names of the nodes that count for each stage. All other time counts as loading."""


class Timing(NamedTuple):
    stages: Counter[str]
    latent: torch.Tensor

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())


async def _time_nodes(server: Server, prompt: dict[str, Any]) -> Counter[str]:
    """Queue a prompt as the page does, and return the seconds of each stage by the server's events."""
    client, stages, stage = uuid.uuid4().hex, Counter[str](), "Load"
    async with (
        aiohttp.ClientSession() as http,
        http.ws_connect(f"{server.url}/ws?clientId={client}") as events,
    ):
        last = time.perf_counter()
        server.queue(prompt, client_id=client)
        while True:
            message = await events.receive()
            if message.type == aiohttp.WSMsgType.BINARY:
                continue
            kind, data = map(message.json().get, ("type", "data"))
            if kind == "execution_error":
                raise NodeError(data)
            if kind in ("executing", "execution_success"):
                now = time.perf_counter()
                stages[stage] += now - last  # type: ignore[assignment]
                if kind == "execution_success":
                    return stages
                node, last = prompt.get(data["node"], {}).get("class_type", ""), now
                stage = next(
                    (x for x, parts in STAGES.items() if any(part in node for part in parts)), "Load"
                )


def _loop(
    server: Server, template: str, loaders: Stock | Parallelized, edits: Sequence[str]
) -> Iterator[Timing]:
    """Run a prompt after each edit."""
    inputs = Inputs()
    for edit in edits:
        inputs, name = EDITS[edit](inputs), uuid.uuid4().hex
        latent, video = TEMPLATES[template](loaders, inputs)
        prompt = video.prompt(Node("ProbeSave", value=latent, name=name))
        stages = asyncio.run(_time_nodes(server, prompt))
        yield Timing(stages, load_file(server.base / "output" / name)["value"])


def _row(name: str, edit: str, timing: Timing, stock: Timing | None) -> list[str]:
    cells = [name, edit, f"{timing.seconds:.1f}", *(f"{timing.stages[x]:.2f}" for x in ("Load", *STAGES))]
    if stock:
        error = (timing.latent - stock.latent).norm() / stock.latent.norm()
        cells += [f"{stock.seconds / timing.seconds:.2f}x", f"{error:.0e}"]
    return cells


def prompts(
    templates: Sequence[str] = ("wan",),
    edits: Sequence[str] = tuple(EDITS),
    ranks: int = 2,
    settings: Sequence[str] = ("{}",),
    halves_gib: float = 0.0,
    flags: str = "",
    without_stock: bool = False,
) -> None:
    """Time each template (wan, h3, h3-sparse, ltx) after each edit (first, seed, text, lora), beside stock.

    Each of --settings is a JSON object of inputs for Wan SP Settings, and gets a server of its own. With
    --halves-gib, one GPU stands for two cards with that much memory each. --flags are ComfyUI's.
    """
    size = int(halves_gib * GIB)
    devices = ",".join(["cuda:0"] * ranks if size else []) if IS_ON_GPU else "cpu"
    runs: dict[str, Stock | Parallelized] = {} if without_stock else {"stock": Stock()}
    for each in settings if ranks else ():
        runs[f"wan-sp {each}".removesuffix(" {}")] = Parallelized(ranks, devices=devices, **json.loads(each))
    for template in templates:
        rows, stocks = [], {}
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            base = install(folder, template.partition("-")[0], script="template_files.py")
            stack.enter_context(on_halves() if size else nullcontext())
            stack.enter_context(
                mock.patch.dict(os.environ, FOR_WORKERS=json.dumps(memory_limit(size) if size else {}))
            )
            for name, loaders in runs.items():
                is_stock = name == "stock"
                with (
                    Server(
                        base, *shlex.split(flags), libraries=ROOT / "benchmarks", is_exact=False
                    ) as server,
                    leaving_free(size) if size and is_stock else nullcontext(),
                ):
                    for turn, timing in enumerate(_loop(server, template, loaders, edits)):
                        rows.append(_row(name, edits[turn], timing, None if is_stock else stocks.get(turn)))
                        print(*rows[-1], flush=True)
                        if is_stock:
                            stocks[turn] = timing
                    print(*(line for line in server.log.splitlines() if "wan-sp:" in line), sep="\n")
        header = ["", "After", "Seconds", "Load", *STAGES, "Speed-up", "Latents from stock's"]
        print(f"\n{TEMPLATES[template].__doc__}\n\n{markdown(header, rows)}\n", flush=True)


if __name__ == "__main__":
    main(prompts, counts)
