"""Describe diffusers' `AutoencoderKLWan` to `wan_sp.vae`."""

from functools import partial
from itertools import chain
from typing import Any

from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor, nn

from wan_sp.models.patching import (
    causal_padding,
    has_user_hooks,
    innermost_forward,
    is_weight_managed,
    patch_innermost_forward,
)
from wan_sp.vae import reading
from wan_sp.vae.network import Network
from wan_sp.vae.reading import Block, Host, Reader
from wan_sp.vae.steps import Patchify, Unpatchify

_Tensors = dict[tuple[nn.Module, str], Tensor]


def describe(vae: AutoencoderKLWan, encodes: bool) -> Network:
    """Return the network of the encoder or decoder, or raise `UnsupportedError` if a layer was changed.

    It holds a copy of any weights that are offloaded, on the device.
    """
    layers = [vae.encoder, vae.quant_conv] if encodes else [vae.post_quant_conv, vae.decoder]
    steps = Reader(vae, _HOST).steps(layers)
    if any(is_weight_managed(module) for layer in layers for module in layer.modules()):
        steps = Reader(vae, _HOST, _onloaded(layers)).steps(layers)
    if (patch := vae.config.patch_size or 1) > 1:
        steps = [Patchify(patch), *steps] if encodes else [*steps, Unpatchify(patch)]
    return Network(steps, encodes)


def _onloaded(modules: list[nn.Module]) -> _Tensors:
    """Copy the weights of these modules from inside their forwards, where offloading has made them ready."""
    tensors: _Tensors = {}

    def copy(module: nn.Module) -> None:
        own = module.named_parameters(recurse=False)
        tensors.update({(module, name): x.detach().clone() for name, x in own})
        tensors.update(_onloaded(list(module.children())))

    for module in modules:
        with patch_innermost_forward(module, partial(copy, module)):
            module.forward()
    return tensors


def _residual(x: Any) -> Block:
    return Block(
        [x.norm1, x.nonlinearity, x.conv1, x.norm2, x.nonlinearity, x.dropout, x.conv2], x.conv_shortcut
    )


def _middle(x: Any) -> Block:
    return Block([x.resnets[0], *chain(*zip(x.attentions, x.resnets[1:], strict=True))])


def _head(x: Any) -> list[nn.Module]:
    return [x.norm_out, x.nonlinearity, x.conv_out]


def _padding(conv: Any) -> tuple[int, ...]:
    left, right, top, bottom, front, back = causal_padding(conv)
    return (front, top, left) if (left, top, back, *conv.padding) == (right, bottom, 0, 0, 0, 0) else ()


def _change_to(layer: nn.Module) -> str | None:
    """Hooks that only move or cast weights are no change."""
    if is_weight_managed(layer) and not has_user_hooks(layer):
        return reading.change_to(layer, vars(layer) | {"forward": innermost_forward(layer)})
    return reading.change_to(layer)


_HOST = Host(
    blocks={
        wan.WanEncoder3d: lambda x: Block([x.conv_in, *x.down_blocks, x.mid_block, *_head(x)]),
        wan.WanDecoder3d: lambda x: Block([x.conv_in, x.mid_block, *x.up_blocks, *_head(x)]),
        wan.WanMidBlock: _middle,
        wan.WanResidualBlock: _residual,
        wan.WanUpBlock: lambda x: Block([*x.resnets, *(x.upsamplers or ())]),
        wan.WanResidualUpBlock: lambda x: Block([*x.resnets, *filter(None, [x.upsampler])], x.avg_shortcut),
        wan.WanResidualDownBlock: lambda x: Block(
            [*x.resnets, *filter(None, [x.downsampler])], x.avg_shortcut
        ),
    },
    kinds={
        wan.WanCausalConv3d: "conv",
        nn.Conv2d: "conv2d",
        wan.WanRMS_norm: "norm",
        wan.WanResample: "resample",
        wan.WanUpsample: "upsample",
        wan.WanAttentionBlock: "attention",
        wan.AvgDown3D: "average",
        wan.DupUp3D: "repeat",
    },
    padding=_padding,
    change_to=_change_to,
)
