import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.overrides import TorchFunctionMode

from support.matrix import exhaustive
from wan_sp.sp_backend.attention import flex
from wan_sp.sp_backend.attention.masks import masked_attention
from wan_sp.sp_backend.attention.token_order import TokenOrder, frame_permutation

CPU = torch.device("cpu")


def attend(query, key, value, mask=None):
    heads_first = (x.transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, attn_mask=mask).transpose(1, 2)


def case(seed, share=9):
    """Two videos, in which runs of frames see one or two runs of frames."""
    rng = random.Random(seed)
    token_order = TokenOrder(rng.randint(5, 8), (rng.randint(1, share), rng.randint(0, share), share))

    def seen():
        a, b, c, d = sorted(rng.randint(0, token_order.frames - 1) for _ in range(4))
        return range(a, b), range(c, d + 1)

    mask = tuple(
        tuple(x for x in (seen() for _ in range(4)) for _ in range(2))[: token_order.frames] for _ in range(2)
    )
    start = rng.randrange(len(token_order.rows)) * (seed % 2)
    rows = range(start, rng.randint(start + 1, len(token_order.rows))) if seed % 2 else token_order.rows
    qkv = torch.randn(3, 2, len(token_order.rows), 2, 16, generator=torch.Generator().manual_seed(seed))
    return qkv, mask, token_order, rows


def ours(qkv, mask, token_order, rows):
    return masked_attention(
        attend, qkv[0, :, rows.start : rows.stop], qkv[1], qkv[2], mask, token_order, rows
    )


def dense(qkv, mask, token_order, rows):
    frames = [
        frame for share in token_order.shares for frame in range(token_order.frames) for _ in range(share)
    ]
    table = torch.tensor(
        [[[any(k in run for run in x) for k in range(token_order.frames)] for x in v] for v in mask]
    )
    return attend(*qkv, table[:, None, frames][..., frames].to(qkv.device))[:, rows.start : rows.stop]


def assert_equals_dense(qkv, *rest, **tolerance):
    results = [way(qkv.requires_grad_(), *rest) for way in (ours, dense)]
    found, expected = ([x, torch.autograd.grad(x.sin().sum(), qkv)] for x in results)
    torch.testing.assert_close(found, expected, **tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_the_exact_path_and_its_gradient_are_those_of_a_dense_mask(seed):
    assert_equals_dense(*case(seed))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("seed", "is_compiled"),
    [(0, False), (3, False), *(exhaustive(x, True) for x in (0, 3))],
)
def test_flex_attention_equals_the_exact_path(monkeypatch, seed, is_compiled):
    """Only when compiled does it skip squares by our lists."""
    arguments, calls = case(seed, share=150), []
    expected = ours(*arguments)
    kernel = flex._compiled() if is_compiled else flex_attention
    monkeypatch.setattr(flex, "supports", lambda query: True)
    monkeypatch.setattr(flex, "_compiled", lambda: calls.append(1) or kernel)
    torch.testing.assert_close(torch.compiler.disable(ours)(*arguments), expected)
    assert calls


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 3])
def test_on_a_gpu_flex_attention_and_its_gradient_are_those_of_a_dense_mask(seed):
    qkv, *rest = case(seed, share=150)
    assert_equals_dense(qkv.cuda(), *rest, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_the_squares_are_those_that_torch_finds_in_the_dense_mask(seed):
    _, mask, token_order, rows = case(seed, share=200)
    found = flex.block_mask(
        mask, frame_permutation(token_order, rows, CPU).counts, token_order.frame_size, CPU
    )
    expected = create_block_mask(found.mask_mod, 2, 1, len(rows), len(rows), CPU)
    for lists in (("kv_num_blocks", "kv_indices"), ("full_kv_num_blocks", "full_kv_indices")):
        assert all(torch.equal(getattr(found, name), getattr(expected, name)) for name in lists)


def test_masks_of_equal_length_but_another_shape_are_not_taken_for_each_other():
    def causal(frames):
        return (tuple((range(frame + 1),) for frame in range(frames)),)

    shapes = [(causal(4), (96,) * 4, 96), (causal(3), (128,) * 3, 128), (causal(3), (256, 0, 128), 128)]
    masks = [flex.block_mask(*shape, CPU) for shape in shapes]
    assert len({str([x.to_dense(), x.full_kv_num_blocks]) for x in masks}) == 3
    assert flex.block_mask(*shapes[0], CPU) is masks[0]


class Largest(TorchFunctionMode):
    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_neither_path_makes_anything_of_tokens_x_tokens():
    qkv, mask, token_order, rows = case(0, share=600)
    with Largest() as largest:
        ours(qkv, mask, token_order, rows)
        flex.block_mask(mask, frame_permutation(token_order, rows, CPU).counts, token_order.frame_size, CPU)
    assert 0 < largest.size <= qkv[0].numel() < len(rows) ** 2 / 50
