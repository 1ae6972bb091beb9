"""One rank's time for a 14B block at 832x480x81, beside stock ComfyUI's. It needs one GPU.

Run it with a Python that has ComfyUI's requirements and wan-sp: `python benchmarks/block.py COMFYUI_FOLDER`.
All load the same file of random weights, and take turns. In fp8 each multiplies as the GPU allows.
A rank of several has no peers here: it receives a copy of what it sends. So its speed-up is what a link that
is fast enough would give.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import wan_sp
from testbed import files
from wan_sp.models.source import Source
from wan_sp.models.transformer.lora import adapters_of
from wan_sp.models.transformer.weights import WeightOptions, set_up_weights
from wan_sp.nodes.worker.start import import_comfyui
from wan_sp.sp_backend.group import Group, GroupState, Transfer
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.tools.measure.files import lora_factors

IS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if IS_GPU else "cpu")
CONFIG = {"num_layers": 2} | ({} if IS_GPU else {"num_attention_heads": 4, "ffn_dim": 688})
LATENTS = (21, 60, 104) if IS_GPU else (3, 12, 16)
LORA_RANK = 64
SPLITS = {"one of 2": (2, "ulysses"), "one of 2, input exchange": (2, "input"), "one of 4": (4, "ulysses")}
Lora = dict[str, Tensor]


class Variant(NamedTuple):
    forward: Callable[..., object]
    block: nn.Module


class Echo(Group):
    """A rank whose peers all answer as it does."""

    def start_all_to_all(
        self, send: Tensor, send_sizes: Any, receive: Tensor, receive_sizes: Any
    ) -> Transfer:
        if len(send) == len(receive):
            receive.copy_(send)
        else:
            receive.copy_(send.repeat(len(receive) // len(send) + 1)[: len(receive)])
        return Transfer(self)

    def start_send_recv(self, send: Mapping[int, Tensor], receive: Mapping[int, Tensor]) -> Transfer:
        for peer, flat in receive.items():
            flat.copy_(send[peer])
        return Transfer(self)

    def broadcast_object(self, value: Any) -> Any:
        return value

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value] * self.size

    def _count(self, flags: Sequence[bool]) -> list[int]:
        return [self.size * flag for flag in flags]

    def barrier(self) -> None:
        pass


def group_of(ranks: int, exchange: str) -> Group:
    return Echo(DEVICE, tuple(range(ranks)), state=GroupState(exchange=exchange))


def in_comfyui(path: Path, lora: Lora) -> Any:
    import comfy.model_management

    from wan_sp.nodes.comfy import compat as comfy_compat

    patcher = comfy_compat.load_stock(path, lora)
    comfy.model_management.load_models_gpu([patcher], force_full_load=True)
    return patcher


def in_nodes(model: Any) -> Iterator[tuple[str, Variant]]:
    from wan_sp.nodes.worker.split import splitter

    splitter.install()
    splitting, options = splitter.Splitter(model), splitter.SplitOptions()
    for name, split in SPLITS.items():

        def forward(*inputs: Tensor, group: Group = group_of(*split)) -> object:  # noqa: B008
            return splitting.run(group, options, model, inputs, {"transformer_options": {"uuids": [0]}})

        yield f"Nodes, {name}", Variant(forward, model.blocks[-1])


def in_a_script(path: Path, lora: Lora, group: Group) -> Variant:
    model, solo = Source(WanTransformer3DModel, path, torch.float16).load(DEVICE), Group(DEVICE)
    options = WeightOptions("replicate", fp8_matmul=bool(lora) and IS_GPU)
    set_up_weights(model, options, solo, DeviceMemory(DEVICE))
    wan_sp.parallelize_transformer(model, Mesh(group, solo))
    if lora:
        adapters_of(model).load_lora_adapter(lora)
    return Variant(model, model.blocks[-1])


def variants(folder: Path, form: str) -> dict[str, Variant]:
    model = WanTransformer3DModel(**CONFIG)
    path = files.write_transformer(folder / "wan.safetensors", model, form)
    linears = {
        f"diffusion_model.{files.original(name)}": x for name, x in model.state_dict().items() if x.ndim == 2
    }
    lora = {} if form == "fp16" else lora_factors(linears, LORA_RANK)
    stock, ours = (in_comfyui(path, lora).model.diffusion_model for _ in range(2))
    found = {"Stock ComfyUI": Variant(stock, stock.blocks[-1]), **dict(in_nodes(ours))}
    found["A script, alone"] = in_a_script(path, lora, Group(DEVICE))
    return found | {f"A script, {name}": in_a_script(path, lora, group_of(*x)) for name, x in SPLITS.items()}


def block_seconds(variant: Variant, inputs: Sequence[Tensor]) -> tuple[float, float]:
    """Return the second block's time on the GPU, and the host's time to launch its kernels."""
    stamps, events = [], []

    def stamp(*_: Any) -> None:
        stamps.append(time.perf_counter())
        if IS_GPU:
            events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))

    with (
        variant.block.register_forward_pre_hook(stamp, prepend=True),
        variant.block.register_forward_hook(stamp),
    ):
        variant.forward(*inputs)
    torch.get_device_module(DEVICE).synchronize()
    on_host = stamps[1] - stamps[0]
    return events[0].elapsed_time(events[1]) / 1000 if IS_GPU else on_host, on_host


def sample_inputs() -> tuple[Tensor, ...]:
    video, text = (torch.randn(x, device=DEVICE).half() for x in ((1, 16, *LATENTS), (1, 512, 4096)))
    return video, torch.tensor([500.0], device=DEVICE), text


def report(found: Mapping[str, Variant], repeats: int) -> None:
    inputs = sample_inputs()
    _, *turns = ([block_seconds(each, inputs) for each in found.values()] for _ in range(1 + repeats))
    print("| Block | ms | The host's ms | Speed-up | Range |\n|---|---|---|---|---|")
    for index, name in enumerate(found):
        whole, host = (1000 * statistics.median(turn[index][part] for turn in turns) for part in (0, 1))
        gains = [turn[0][0] / turn[index][0] for turn in turns]
        spread = f"{min(gains):.2f} to {max(gains):.2f}"
        print(f"| {name} | {whole:.1f} | {host:.1f} | {statistics.median(gains):.2f}x | {spread} |")


def start_comfyui(folder: str) -> None:
    sys.path.insert(0, folder)
    import comfy.cli_args

    comfy.cli_args.args.fp16_unet = True
    import_comfyui(None, DEVICE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", help="the folder of ComfyUI")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    start_comfyui(args.comfyui)
    print(torch.cuda.get_device_name() if IS_GPU else "A narrow block on a CPU, which shows nothing of a GPU")
    for title, form in (("fp16", "fp16"), ("Scaled fp8 with a LoRA", "comfy fp8")):
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            print(f"\n{title}\n")
            report(variants(Path(folder), form), args.repeats)
