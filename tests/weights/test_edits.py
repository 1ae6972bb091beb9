"""Digests, by which writes to tensors are found."""

import pytest
import torch

from wan_sp.weights.edits import digest, short_digest

EDITS = {
    "negated": torch.neg,
    "doubled": lambda x: 2 * x,
    "rows reversed": lambda x: x.flip(0),
    "last value": lambda x: torch.cat([x.flatten()[:-1], x.new_ones(1)]),
}


@pytest.mark.parametrize("function", [digest, short_digest])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 5), (512, 1024)])
def test_a_digest_shows_edits_of_a_whole_weight_and_of_one_value(function, dtype, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert torch.equal(function(x.clone()), function(x))
    assert [name for name, edit in EDITS.items() if torch.equal(function(edit(x)), function(x))] == []
