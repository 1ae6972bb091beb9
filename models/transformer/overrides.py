"""Changes that ComfyUI can ask of one forward, and that diffusers' arguments cannot express.

They last for that forward alone, so there is nothing to replay in restarted workers.

Shapes:  B batch    s this rank's tokens    H heads    D head size
         K controls of a VACE model
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from diffusers.models.transformers.transformer_wan import WanAttention, WanRotaryPosEmbed
from torch import Tensor, nn

from wan_sp.models.patching import patch_attr
from wan_sp.models.registry import blocks_of
from wan_sp.models.transformer.block import lean_forward_of
from wan_sp.models.transformer.cross_attention import cross_attend
from wan_sp.sp_backend.torch_internals import dynamo_config

_DYNAMO = {"skip_nnmodule_hook_guards": False, "recompile_limit": 64}
"""Dynamo's settings. All models in a worker share compiled code, across sizes, formats and LoRA hooks."""


class Axis(NamedTuple):
    """The RoPE positions along one axis: the patch at `index` is at `shift + scale * index`."""

    scale: float
    shift: float


class ContextParts(NamedTuple):
    """Which tokens of the context each branch of a 2.1 image-to-video model attends to.

    Stock takes the last 512 for the text, however long the prompt is.
    """

    image: slice
    text: slice


class Compiler(NamedTuple):
    """Arguments of `torch.compile`, for each block."""

    backend: str
    mode: str | None = None
    dynamic: bool | None = None


class ForwardOverrides(NamedTuple):
    """The changes for one forward. The default changes nothing."""

    context: ContextParts | None = None
    positions: tuple[Axis, ...] | None = None
    """Along frames, rows and columns."""
    skipped_blocks: frozenset[int] = frozenset()
    control_strengths: tuple[float, ...] = ()
    """One for each of VACE's controls, which are the batch of `control_hidden_states`, for one video."""
    compiler: Compiler | None = None

    @contextmanager
    def applied(self, model: WanTransformer3DModel) -> Iterator[None]:
        with ExitStack() as changes:

            def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
                """Patch a module's forward.

                Its hooks still run, so weights stream and LoRAs apply as usual.
                """
                changes.enter_context(patch_attr(module, "forward", forward))

            if self.compiler:
                changes.enter_context(dynamo_config(**_DYNAMO))
                for block in blocks_of(model):
                    replace_forward(block, partial(_compiled(lean_forward_of(block), self.compiler), block))
            if self.control_strengths:
                embedding = model.vace_patch_embedding
                replace_forward(embedding, partial(_embed_controls, embedding.forward))
                for block in model.vace_blocks:
                    replace_forward(block, partial(_run_controls, block.forward, self))
            if self.positions:
                for name, table in _rotary_tables(model.rope, self.positions).items():
                    changes.enter_context(patch_attr(model.rope, name, table))
            for index, block in enumerate(model.blocks):
                if index in self.skipped_blocks:
                    replace_forward(block, lambda x, *_: x)
                elif self.context:
                    processor = _CrossAttention(self.context)
                    changes.enter_context(patch_attr(block.attn2, "processor", processor))
            yield


@cache
def _compiled(forward: Callable[..., Any], compiler: Compiler) -> Callable[..., Any]:
    return torch.compile(forward, **compiler._asdict())


def _embed_controls(embed: Callable[[Tensor], Tensor], controls: Tensor) -> Tensor:
    """(K, ...) -> (1, K x H x D, ...). The stock forward carries these as one wide control."""
    return embed(controls).flatten(0, 1)[None]


def _run_controls(
    block: Callable[..., tuple[Tensor, Tensor]],
    overrides: ForwardOverrides,
    x: Tensor,
    context: Tensor,
    controls: Tensor,
    *rest: Any,
) -> tuple[Tensor, Tensor]:
    """Run each control of (B, s, K x H x D) through a VACE block alone, and sum their hints."""
    strengths, total, states = overrides.control_strengths, torch.zeros_like(x), []
    for control, strength in zip(controls.chunk(len(strengths), dim=2), strengths, strict=True):
        # ComfyUI adds hints in place. With the first block skipped, later controls start from that sum.
        start = x + total if 0 in overrides.skipped_blocks else x
        hint, state = block(start, context, control.contiguous(), *rest)
        total.add_(hint, alpha=strength)
        states.append(state)
    return total, torch.cat(states, dim=2)


def _rotary_tables(rope: WanRotaryPosEmbed, axes: tuple[Axis, ...]) -> dict[str, Tensor]:
    indexes = torch.arange(rope.max_seq_len, dtype=torch.float64)
    by_axis = (
        get_1d_rotary_pos_embed(size, shift + scale * indexes, use_real=True, freqs_dtype=torch.float64)
        for size, (scale, shift) in zip((rope.t_dim, rope.h_dim, rope.w_dim), axes, strict=True)
    )
    cos, sin = (torch.cat(parts, dim=1).to(rope.freqs_cos) for parts in zip(*by_axis, strict=True))
    return {"freqs_cos": cos, "freqs_sin": sin}


class _CrossAttention:
    def __init__(self, parts: ContextParts) -> None:
        self._parts = parts

    def __call__(self, attn: WanAttention, hidden_states: Tensor, context: Tensor, *_: None) -> Tensor:
        image, text = (context[:, part] for part in self._parts)
        return cross_attend(attn, hidden_states, text, image, None)
