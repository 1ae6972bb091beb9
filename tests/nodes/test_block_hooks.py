from types import SimpleNamespace

import pytest
import torch
from torch import nn

from wan_sp.nodes.worker import block_hooks


def test_a_block_looks_for_cancel_then_takes_its_weights_then_splits_and_gives_them_up(monkeypatch):
    events = []

    def noting(name):
        return lambda *args: events.append((name, args[0]) if args and isinstance(args[0], int) else name)

    monkeypatch.setattr(block_hooks, "split_block_input", noting("split"))
    model = nn.Module()
    model.blocks = nn.ModuleList(nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    weights = SimpleNamespace(**{x: noting(x) for x in ("before_block", "after_exchange", "after_block")})
    block_hooks.install_block_hooks(model, noting("cancel"), weights)

    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model.blocks[1](torch.zeros(3))
    assert events == ["cancel", ("before_block", 1), ("after_exchange", 1), "split", ("after_block", 1)]
