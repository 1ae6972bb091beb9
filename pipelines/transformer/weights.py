"""Set a transformer up to keep and multiply its weights as a pipeline's options ask."""

import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

from diffusers import WanTransformer3DModel

from wan_sp.pipelines.checkpoints.adapters import adapters_of
from wan_sp.pipelines.checkpoints.files import Stored
from wan_sp.pipelines.checkpoints.quantised import QuantisedLinear, has_fp8_matmul
from wan_sp.pipelines.compiling import compile_blocks
from wan_sp.pipelines.hooks import is_offloaded_by_others
from wan_sp.pipelines.kinds import is_in_block
from wan_sp.pipelines.memory import bytes_of
from wan_sp.pipelines.transformer.placement import Placement, placement_of
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.room import Room


class WeightOptions(NamedTuple):
    placement: str = "auto"
    fp8_matmul: bool = False


def set_up_weights(model: WanTransformer3DModel, options: WeightOptions, group: Group, room: Room) -> None:
    """This needs no other rank. With the same options again, it keeps what the script has changed since."""
    before = vars(model).get("_wan_sp_weights", WeightOptions())
    if placement_of(model) is None:
        _take_over(model, options.placement, room)
    if placement := placement_of(model):
        vars(model)["compile_repeated_blocks"] = partial(compile_blocks, model)
        placement.join(group, room, None if options.placement == before.placement else options.placement)
        if "_wan_sp_weights" not in vars(model):
            placement.preload()
    if options.fp8_matmul != before.fp8_matmul:
        _set_fp8_matmul(model, options.fp8_matmul, group)
    if not hasattr(model, "peft_config"):  # LoRAs that peft has put there stay peft's.
        adapters_of(model)
    vars(model)["_wan_sp_weights"] = options


def _take_over(model: WanTransformer3DModel, placement: str, room: Room) -> None:
    """Of a model that the script loaded. Its own tensors, in host memory, become the sources."""
    can_stream = not (getattr(model, "is_quantized", False) or is_offloaded_by_others(model))
    is_tight = 2 * bytes_of(model, CPU) > room.free()  # A second expert, or a video, may need as much again.
    if placement == "replicate" or (
        placement == "auto" and not (can_stream and is_tight and room.device != CPU)
    ):
        return
    if not can_stream:
        raise UnsupportedError(
            f"weight_placement={placement!r} cannot stream a model that diffusers quantised or offloads; "
            "pass the path of an fp8 or GGUF file as the transformer."
        )
    sources = {name: x.detach().cpu() for name, x in model.named_parameters() if is_in_block(name)}
    Placement(model, sources, Stored(Path()))


def _set_fp8_matmul(model: WanTransformer3DModel, wanted: bool, group: Group) -> None:
    layers = [
        x
        for name, x in model.named_modules()
        if is_in_block(name) and isinstance(x, QuantisedLinear) and x.format.allows_fp8_matmul
    ]
    for layer in layers:
        layer.fp8_matmul = wanted and has_fp8_matmul(group.device)
    if wanted and not any(layer.fp8_matmul for layer in layers):
        why = (
            "the card has none (RTX 40 and later do)" if layers else "no weight is fp8 (e4m3) that allows it"
        )
        warnings.warn(f"fp8_matmul is not used, since {why}.", stacklevel=1)
