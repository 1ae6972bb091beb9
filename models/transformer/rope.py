"""A rank's rotary table. It depends on the video's shape alone, so it is made once, not at each forward."""

from typing import Any, NamedTuple

import torch
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from wan_sp.models.patching import has_user_hooks
from wan_sp.models.transformer.layout import TokenLayout
from wan_sp.sp_backend.torch_internals import version_of

_latest = WeakIdKeyDictionary()
"""By the buffer that it was made from. So it goes when the model is cast, moved or dropped."""


class RotaryTable(NamedTuple):
    cos: Tensor
    sin: Tensor


def rope_input(rope: Any, layout: TokenLayout, video: Tensor) -> Tensor:
    """What the stock layer is shown, which reads only its shape: the whole video, or next to nothing."""
    shape = (1, 1, *layout.patch) if _kept(rope, layout, video) else layout.video
    return video.new_empty(()).expand(shape)


def own_table(rope: Any, layout: TokenLayout, video: Tensor, made: tuple[Tensor, Tensor]) -> RotaryTable:
    """From what the stock layer made of `rope_input`."""
    if not (table := _kept(rope, layout, video)):
        table = RotaryTable(*map(layout.split_sequence, made))
        if key := _key(rope, layout, video):
            _latest[rope.freqs_cos] = key, table
    return _at_times(rope, table, layout.frame_metadata.times) if layout.frame_metadata.times else table


def _at_times(rope: Any, table: RotaryTable, times: tuple[int, ...]) -> RotaryTable:
    """The features for time come first. They are worked out as the stock table's are, which has an end."""
    positions = torch.tensor(times, dtype=torch.float64, device="cpu")
    rotation = get_1d_rotary_pos_embed(rope.t_dim, positions, use_real=True, freqs_dtype=torch.float64)
    moved = RotaryTable(*(x.clone() for x in table))
    for x, by_frame in zip(moved, rotation, strict=True):
        x.unflatten(1, (len(times), -1))[..., : rope.t_dim] = by_frame.to(x)[:, None, None]
    return moved


def _kept(rope: Any, layout: TokenLayout, video: Tensor) -> RotaryTable | None:
    key = _key(rope, layout, video)
    made_for, table = _latest.get(rope.freqs_cos, (None, None)) if key else (None, None)
    return table if made_for == key else None


def _key(rope: Any, layout: TokenLayout, video: Tensor) -> tuple[object, ...] | None:
    """None if a script has changed the layer, which may then depend on anything."""
    if has_user_hooks(rope):
        return None
    buffers = [(id(x), x.is_inference() or version_of(x)) for x in (rope.freqs_cos, rope.freqs_sin)]
    return layout.grid, layout.padded_local_slice, buffers, type(video), torch.is_inference_mode_enabled()
