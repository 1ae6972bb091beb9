"""Project the tokens of all ranks, whose input has been sent. This rank's own hide the transfer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy.rows import with_rows
from wan_sp.nodes.worker.split.input_formats import InputFormat
from wan_sp.sp_backend.attention.input_exchange import InputExchange
from wan_sp.sp_backend.attention.ulysses import PIECES
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.sharded.heads import head_sharding
from wan_sp.sp_backend.sharded.tensor import from_share


class WholeInput:
    """The (B, S, C) input of one self-attention, on its way from the other ranks, for these layers."""

    def __init__(self, x: Any, layers: Sequence[nn.Module], form: InputFormat) -> None:
        self._x, self._layers, self._form = x, list(layers), form
        tokens = x.sharding
        self._exchange = InputExchange(form.encode(x.share), tokens.counts, tokens.group, PIECES)
        self._results: dict[nn.Module, Tensor] = {}

    def serves(self, layer: nn.Module, x: Any) -> bool:
        return x is self._x and layer in self._layers

    def result(self, layer: nn.Module) -> Tensor:
        """Return a layer's result, with the tokens in their true order. The first call runs them all."""
        self._results = self._results or self._project()
        self._layers.remove(layer)
        return self._results.pop(layer)

    def wait(self) -> None:
        self._exchange.wait()

    def _project(self) -> dict[nn.Module, Tensor]:
        x, tokens, form, results = self._x, self._x.sharding, self._form, {}
        for layer in self._layers:
            own = layer(x.share)
            results[layer] = own.new_empty(*x.shape[:2], own.shape[2])
            _put(results[layer], tokens.rows(x.device), own)
            del own
        for rows, piece in self._exchange.pieces():
            decoded, places = form.decode(piece), tokens.permutation(x.device).to_rank_order[rows]
            for layer, whole in results.items():
                _put(whole, places, form.project(layer, decoded))
        return results


class CutLayer:
    """A fused layer for queries, keys and values, cut down to this rank's heads."""

    def __init__(self, layer: Any, heads: int, group: Group, device: torch.device) -> None:
        of_one = head_sharding(heads, group, layer.out_features // (3 * heads))
        self._sharding = of_one.with_owners(3 * of_one.owners)
        self.layer, self._part = layer, with_rows(layer, self._sharding.rows(device))

    def project(self, x: Any, form: InputFormat) -> Tensor:
        """Return the layer's result for (S, C) or (B, S, C) tokens, split by head."""
        whole_input = WholeInput(x if x.ndim == 3 else x[None], [self._part], form)
        try:
            own = whole_input.result(self._part).view(*x.shape[:-1], -1)
        finally:
            whole_input.wait()
        return from_share(own, x.ndim - 1, dataclasses.replace(self._sharding, origin=x.sharding))


def _put(whole: Tensor, tokens: Tensor, part: Tensor) -> None:
    """A GPU's indexed copy takes its time by the element, so values are moved several to a word."""
    if whole.shape[2] * whole.itemsize % torch.int64.itemsize == 0:
        whole, part = whole.view(torch.int64), part.contiguous().view(torch.int64)
    whole.index_copy_(1, tokens, part)
