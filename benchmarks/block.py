"""One rank's time for a 14B block at 832x480x81, beside stock ComfyUI's. It needs one GPU."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from driver import main, report
from torch import Tensor, nn

import wan_sp
from testbed import files
from wan_sp.models.source import Source
from wan_sp.models.transformer.lora import adapters_of
from wan_sp.models.transformer.weights import WeightOptions, set_up_weights
from wan_sp.sp_backend.group import Group, GroupState
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.tools.comfyui import start_comfyui
from wan_sp.tools.measure.files import Tensors, lora_for
from wan_sp.tools.measure.runner import Outcome, Sample, Variant, take_turns
from wan_sp.tools.planner.stub_group import StubGroup

IS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if IS_GPU else "cpu")
CONFIG = {"num_layers": 2} | ({} if IS_GPU else {"num_attention_heads": 4, "ffn_dim": 688})
LATENTS = (21, 60, 104) if IS_GPU else (3, 12, 16)
LORA_RANK = 64
SPLITS = {"one of 2": (2, "ulysses"), "one of 2, input exchange": (2, "input"), "one of 4": (4, "ulysses")}


def variant(name: str, forward: Callable[..., object], block: nn.Module, inputs: Sequence[Tensor]) -> Variant:
    """Time one block on the GPU, and the host's time to launch its kernels."""

    def work(turn: int) -> Sample:
        stamps, events = [], []

        def stamp(*_: Any) -> None:
            stamps.append(time.perf_counter())
            if IS_GPU:
                events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))

        with block.register_forward_pre_hook(stamp, prepend=True), block.register_forward_hook(stamp):
            forward(*inputs)
        torch.get_device_module(DEVICE).synchronize()
        on_host = stamps[1] - stamps[0]
        seconds = events[0].elapsed_time(events[1]) / 1000 if IS_GPU else on_host
        return Sample(seconds=seconds, parts={"host": on_host})

    return Variant.of(name, work)


def groups() -> dict[str, Group]:
    return {
        name: StubGroup(DEVICE, tuple(range(ranks)), state=GroupState(exchange=exchange))
        for name, (ranks, exchange) in SPLITS.items()
    }


def in_comfyui(path: Path, lora: Tensors, inputs: Sequence[Tensor]) -> Iterator[Variant]:
    import comfy.model_management

    from wan_sp.nodes.comfy.stock import load_stock
    from wan_sp.nodes.protocol import SplitOptions
    from wan_sp.nodes.worker.split.splitter import Splitter

    def load() -> Any:
        patcher = load_stock(path, lora)
        comfy.model_management.load_models_gpu([patcher], force_full_load=True)
        return patcher.model.diffusion_model

    stock, ours = load(), load()
    yield variant("Stock ComfyUI", stock, stock.blocks[-1], inputs)
    run, keywords = Splitter.standalone(ours).run, {"transformer_options": {"uuids": [0]}}
    for name, group in groups().items():
        forward = partial(run, group, SplitOptions(), ours, inputs, keywords)
        yield variant(f"Nodes, {name}", forward, ours.blocks[-1], ())


def in_a_script(path: Path, lora: Tensors, inputs: Sequence[Tensor]) -> Iterator[Variant]:
    for name, group in {"alone": Group(DEVICE), **groups()}.items():
        model, solo = Source(WanTransformer3DModel, path, torch.float16).load(DEVICE), Group(DEVICE)
        options = WeightOptions("replicate", fp8_matmul=bool(lora) and IS_GPU)
        set_up_weights(model, options, solo, DeviceMemory(DEVICE))
        wan_sp.parallelize_transformer(model, Mesh(group, solo))
        if lora:
            adapters_of(model).load_lora_adapter(lora)
        yield variant(f"A script, {name}", model, model.blocks[-1], inputs)


def hosts_milliseconds(outcome: Outcome) -> str:
    return f"{1000 * statistics.median(sample.parts['host'] for sample in outcome.samples):.1f}"


def block(comfyui: str, repeats: int = 9) -> None:
    """Time the second of two blocks. Give ComfyUI's folder; use a Python with its requirements and wan-sp.

    All load the same file of random weights, and take turns. In fp8 each multiplies as the GPU allows.
    A rank of several has no peers here: it receives a copy of what it sends. So its speed-up is what a link
    that is fast enough would give.
    """
    sys.path.insert(0, comfyui)
    import comfy.cli_args

    comfy.cli_args.args.fp16_unet = True
    if obstacle := start_comfyui(Path(comfyui), DEVICE):
        sys.exit(f"ComfyUI cannot be imported: {obstacle}.")
    print(torch.cuda.get_device_name() if IS_GPU else "A narrow block on a CPU, which shows nothing of a GPU")
    for title, form in (("fp16", "fp16"), ("Scaled fp8 with a LoRA", "comfy fp8")):
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            model = WanTransformer3DModel(**CONFIG)
            path = files.write_transformer(Path(folder, "wan.safetensors"), model, form)
            linears = {files.original(name): x for name, x in model.state_dict().items() if x.ndim == 2}
            lora = {} if form == "fp16" else lora_for(linears, LORA_RANK, "diffusion_model.")
            video, text = (torch.randn(x, device=DEVICE).half() for x in ((1, 16, *LATENTS), (1, 512, 4096)))
            inputs = video, torch.tensor([500.0], device=DEVICE), text
            outcomes = take_turns(
                [*in_comfyui(path, lora, inputs), *in_a_script(path, lora, inputs)], repeats
            )
            report(title, outcomes, {"The host's ms": hosts_milliseconds})
            del outcomes  # They hold the models.


if __name__ == "__main__":
    main(block)
