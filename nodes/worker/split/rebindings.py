"""The functions of ComfyUI's layers that a worker wraps, each with the models that use it.

They are named by strings, so that ComfyUI's process can check those that one model needs, and a worker can
pass over those that are gone.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from wan_sp.nodes.families import LTX2, WAN, family_of, linear_layers
from wan_sp.nodes.worker.split import layers

Function = Callable[..., Any]


class Rebinding(NamedTuple):
    name: str
    """The dotted name of a function, or of a method in its class."""
    wrap: Callable[[Function], Function]
    is_used_by: Callable[[nn.Module], bool]
    needed_for: str = ""
    """The models that are refused without it. If there are none, it saves only time and memory."""
    reads: Sequence[str] = ()
    """The other names that the wrapper uses."""


def _has_format(name: str) -> Callable[[nn.Module], bool]:
    return lambda model: any(name in (getattr(x, "quant_format", None) or "") for x in linear_layers(model))


_TIMESTEP = f"{LTX2.code}.CompressedTimestep"

REBINDINGS = (
    Rebinding("comfy.ops.linear_input_act", layers.fused_linear_on_shares, _has_format("int8")),
    Rebinding(f"{WAN.code}.model.repeat_e", layers.repeat_on_shares, lambda model: family_of(model) is WAN),
    Rebinding(
        f"{_TIMESTEP}.expand_for_computation",
        layers.expansion_on_shares,
        lambda model: family_of(model) is LTX2,
        needed_for="LTX-2 models",
        reads=[f"{_TIMESTEP}.{name}" for name in ("data", "num_frames", "patches_per_frame")],
    ),
    Rebinding(
        "comfy.quant_ops.TensorCoreNVFP4Layout.quantize",
        layers.nvfp4_with_shared_scale,
        _has_format("nvfp4"),
        needed_for="nvfp4 files",
    ),
)
