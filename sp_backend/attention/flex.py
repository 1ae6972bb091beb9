"""Masked attention through FlexAttention, for GPUs only: on CPUs it has no backward."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from wan_sp.sp_backend.torch_internals import dynamo_config

_BLOCK_SIZE = 128
"""The side of the blocks of tokens that the kernel skips, takes whole, or masks."""
_MIN_HEAD_SIZE = 16
_RECOMPILE_LIMIT = 1024
"""Dynamo's limit. The kernel is compiled for each shape, and past the limit a dense matrix is made."""


def supports(query: Tensor) -> bool:
    return query.is_cuda and query.shape[3] >= _MIN_HEAD_SIZE and _has_triton()


def attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Tensor:
    """Run FlexAttention on tensors of shape (batch, tokens, heads, head size)."""
    with dynamo_config(recompile_limit=_RECOMPILE_LIMIT, accumulated_recompile_limit=_RECOMPILE_LIMIT):
        return _compiled()(*(x.transpose(1, 2) for x in (query, key, value)), block_mask=mask).transpose(1, 2)


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def block_mask(
    mask: Sequence[Sequence[Sequence[range]]], counts: Sequence[int], frame_size: int, device: torch.device
) -> BlockMask:
    """Build the `BlockMask` for tokens sorted by frame.

    Frames have `counts` queries and `frame_size` keys.
    """
    with torch.device("cpu"):
        table = torch.zeros(len(mask), len(counts), len(counts), dtype=torch.bool)
        for video, frames in enumerate(mask):
            for frame, seen in enumerate(frames):
                for run in seen:
                    table[video, frame, run.start : run.stop] = True
        each = torch.arange(len(counts))
        queries, keys = each.repeat_interleave(torch.tensor(counts)), each.repeat_interleave(frame_size)
        lengths = len(queries), len(keys)
        queries, keys = _in_blocks(queries), _in_blocks(keys)

        # How many pairs of frames are allowed in each block, from a summed-area table.
        sums = F.pad(table.cumsum(1).cumsum(2), (1, 0, 1, 0))
        top, bottom, left, right = queries[:, :1], queries[:, -1:] + 1, keys[:, 0], keys[:, -1] + 1
        allowed = sums[:, bottom, right] - sums[:, top, right] - sums[:, bottom, left] + sums[:, top, left]
        is_full = allowed == (bottom - top) * (right - left)
        is_full[:, lengths[0] // _BLOCK_SIZE :] = is_full[:, :, lengths[1] // _BLOCK_SIZE :] = False
        is_partial = (allowed > 0) & ~is_full

    table, queries, keys = table.to(device), queries.flatten().to(device), keys.flatten().to(device)

    def sees(video: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return table[video, queries[query], keys[key]]

    listed = (*_listed(is_partial.to(device)), *_listed(is_full.to(device)))
    return BlockMask.from_kv_blocks(*listed, BLOCK_SIZE=_BLOCK_SIZE, mask_mod=sees, seq_lengths=lengths)


def _in_blocks(frames: Tensor) -> Tensor:
    """Reshape to blocks, padding the last one, since the kernel reads past the end before it masks."""
    return torch.cat([frames, frames[-1].expand(-len(frames) % _BLOCK_SIZE)]).view(-1, _BLOCK_SIZE)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many blocks each row has, and their indices, for all heads alike."""
    blocks = blocks[:, None].int()
    return blocks.sum(3).int(), blocks.argsort(dim=3, descending=True, stable=True).int()


@cache
def _has_triton() -> bool:
    """Whether Triton is installed. torch for Windows comes without it."""
    return importlib.util.find_spec("triton") is not None


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(flex_attention, fullgraph=True, dynamic=False)
