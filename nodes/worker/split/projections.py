"""Project the tokens of all ranks, whose input has been sent. This rank's own hide the transfer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy.rows import with_rows
from wan_sp.nodes.worker.split.input_formats import InputFormat
from wan_sp.sp_backend.attention.input_exchange import InputExchange
from wan_sp.sp_backend.attention.ulysses import PIECES
from wan_sp.sp_backend.sharded.heads import head_sharding
from wan_sp.sp_backend.sharded.sharding import Sharding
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


def project_own_heads(x: Any, layer: Any, heads: int, form: InputFormat) -> Tensor:
    """Return the queries, keys and values of a fused layer for (S, C) or (B, S, C) tokens, split by head.

    A rank computes its own heads for all the tokens, so no arithmetic is repeated.
    """
    tokens = x.sharding
    of_one = head_sharding(heads, tokens.group, layer.out_features // (3 * heads))
    sharding = Sharding(tokens.group, of_one.frame_size, 3 * of_one.owners, origin=tokens)
    part = with_rows(layer, sharding.rows(x.device))
    whole_input = WholeInput(x if x.ndim == 3 else x[None], [part], form)
    try:
        return from_share(whole_input.result(part).view(*x.shape[:-1], -1), x.ndim - 1, sharding)
    finally:
        whole_input.wait()


def _put(whole: Tensor, tokens: Tensor, part: Tensor) -> None:
    """A GPU's indexed copy takes its time by the element, so values are moved several to a word."""
    if whole.shape[2] * whole.itemsize % torch.int64.itemsize == 0:
        whole, part = whole.view(torch.int64), part.contiguous().view(torch.int64)
    whole.index_copy_(1, tokens, part)
