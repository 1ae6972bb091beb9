"""Describe ComfyUI's Wan 2.1 and 2.2 VAEs to `wan_sp.vae`."""

from typing import Any

import comfy.ldm.wan.vae
import comfy.ldm.wan.vae2_2
import comfy.ops
from torch import nn

from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.vae import reading
from wan_sp.vae.network import Network
from wan_sp.vae.reading import Block, Host, Reader
from wan_sp.vae.steps import Patchify, Unpatchify

_PATCH_SIZES = {"comfy.ldm.wan.vae": 1, "comfy.ldm.wan.vae2_2": 2}
_WEIGHT_PATCHES = ("function", "lowvram_function")


def is_wan_vae(model: nn.Module) -> bool:
    """It goes by name, since some packs bind `WanVAE` to a factory of their own."""
    return type(model).__name__ == "WanVAE" and type(model).__module__ in _PATCH_SIZES


def describe(model: Any, encodes: bool) -> Network:
    """Return the network of `encode` or `decode`. Raise `UnsupportedError` if it was changed."""
    if method := reading.replaced_method(model, ["encode" if encodes else "decode"]):
        raise UnsupportedError(f"The VAE has had its {method} replaced")
    patch = getattr(model, "patch_size", _PATCH_SIZES[type(model).__module__])
    layers = [model.encoder, model.conv1] if encodes else [model.conv2, model.decoder]
    steps = Reader(model, _host()).steps(layers)
    if patch > 1:
        steps = [Patchify(patch), *steps] if encodes else [*steps, Unpatchify(patch)]
    return Network(steps, encodes, mean_only=True)


def _host() -> Host:
    old = comfy.ldm.wan.vae
    new = comfy.ldm.wan.vae2_2
    blocks: dict[type, Any] = {
        new.Down_ResidualBlock: lambda x: Block([x.downsamples], x.avg_shortcut),
        new.Up_ResidualBlock: lambda x: Block([x.upsamples], x.avg_shortcut),
    }
    for encoder in (old.Encoder3d, new.Encoder3d):
        blocks[encoder] = lambda x: Block([x.conv1, x.downsamples, x.middle, x.head])
    for decoder in (old.Decoder3d, new.Decoder3d):
        blocks[decoder] = lambda x: Block([x.conv1, x.middle, x.upsamples, x.head])
    for residual in (old.ResidualBlock, new.ResidualBlock):
        blocks[residual] = lambda x: Block([x.residual], x.shortcut)
    kinds = {
        old.CausalConv3d: "conv",
        comfy.ops.disable_weight_init.Conv2d: "conv2d",
        old.RMS_norm: "norm",
        old.Resample: "resample",
        new.Resample: "resample",
        old.AttentionBlock: "attention",
        new.AvgDown3D: "average",
        new.DupUp3D: "repeat",
    }
    return Host(blocks, kinds, _padding, _change_to)


def _padding(conv: Any) -> tuple[int, ...]:
    return () if conv.padding[0] else (conv._padding, *conv.padding[1:])


def _change_to(layer: nn.Module) -> str | None:
    if any(getattr(layer, f"{name}_{kind}", None) for name in ("weight", "bias") for kind in _WEIGHT_PATCHES):
        return "has its weights patched as it runs"
    attention = getattr(layer, "optimized_attention", None)
    if attention and not getattr(attention, "__module__", "").startswith("comfy."):
        return "has had its attention replaced"
    if method := reading.replaced_method(layer, ["run_up"]):
        return f"has had its {method} replaced"
    return reading.change_to(layer)
