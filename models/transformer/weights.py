"""Set a transformer up to keep and multiply its weights as a pipeline's options ask."""

import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from diffusers import WanTransformer3DModel

from wan_sp.models.layers.formats import matmul_obstacle
from wan_sp.models.layers.linear import QuantizedLinear
from wan_sp.models.oom import bytes_of
from wan_sp.models.patching import is_offloaded_by_others
from wan_sp.models.registry import blocks_of, is_in_block
from wan_sp.models.state import state_of, update_state
from wan_sp.models.transformer.compile import compile_blocks
from wan_sp.models.transformer.lora import adapters_of, remove_adapters
from wan_sp.models.transformer.weight_placement import Placement, placement_of
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.weights.files import MappedStateDict

_MATMULS = {"fp8_matmul": "fp8 (e4m3)", "low_bit_matmul": "int8, mxfp8 or nvfp4"}
"""The options that ask for a matmul in the weights' own precision, and the weights that each is for."""


class WeightOptions(NamedTuple):
    placement: str = "auto"
    fp8_matmul: bool = False
    low_bit_matmul: bool = False


def set_up_weights(
    model: WanTransformer3DModel, options: WeightOptions, group: Group, memory: DeviceMemory
) -> None:
    """Apply the placement and matmul options. This is not a collective.

    With the same options again, it keeps what the script has changed since.
    """
    applied = state_of(model).weight_options
    before = applied or WeightOptions()
    if placement_of(model) is None:
        _take_over(model, options.placement, memory)
    if placement := placement_of(model):
        vars(model)["compile_repeated_blocks"] = partial(compile_blocks, model)
        placement.join(group, memory, None if options.placement == before.placement else options.placement)
        if applied is None:
            placement.preload()
    for option in _MATMULS:
        # Each time that any option changes, so that the latest options alone decide the result.
        if options != before and ((wanted := getattr(options, option)) or getattr(before, option)):
            _set_matmul(model, option, wanted, group.device)
    adapters_of(model)
    update_state(model, weight_options=options)


def restore_weights(model: WanTransformer3DModel, device: torch.device) -> None:
    """Undo `set_up_weights`. A model with a `Placement` keeps it, and works on in this process alone."""
    if placement := placement_of(model):
        placement.join(Group(device), DeviceMemory(device))
    else:
        remove_adapters(model)
        update_state(model, weight_options=None)


def _take_over(model: WanTransformer3DModel, placement: str, memory: DeviceMemory) -> None:
    """Give a model that the script loaded a `Placement`, if it needs one. Its tensors become the sources."""
    can_stream = not (getattr(model, "is_quantized", False) or is_offloaded_by_others(model))
    # A second expert, or a video, may need as much again.
    is_tight = 2 * bytes_of(model, CPU) > memory.free_bytes()
    if placement == "replicate" or (
        placement == "auto" and not (can_stream and is_tight and memory.device != CPU)
    ):
        return
    if not can_stream:
        raise UnsupportedError(
            f"weight_placement={placement!r} cannot stream a model that diffusers quantized or offloads; "
            "pass the path of an fp8 or GGUF file as the transformer."
        )
    sources = {name: x.detach().cpu() for name, x in model.named_parameters() if is_in_block(name)}
    Placement(model, sources, MappedStateDict(Path()))


def _set_matmul(model: WanTransformer3DModel, option: str, wanted: bool, device: torch.device) -> None:
    quantized = (x for block in blocks_of(model) for x in block.modules() if isinstance(x, QuantizedLinear))
    layers = [x for x in quantized if x.format.option == option and x.suits_low_bit_matmul]
    obstacles = set() if layers else {f"no weight is {_MATMULS[option]} that allows it"}
    for layer in layers:
        kind: type = type(layer.format)
        obstacle = matmul_obstacle(kind, device, layer.bias.dtype) if wanted else None
        layer.low_bit_matmul = wanted and not obstacle
        obstacles |= {obstacle} if obstacle else set()
    if wanted and obstacles:
        where = " on some layers" if any(layer.low_bit_matmul for layer in layers) else ""
        warnings.warn(f"{option} is not used{where}, since {' and '.join(sorted(obstacles))}.", stacklevel=1)
