"""Run ComfyUI's self-attention by the input exchange: its key and value layers answer for all the tokens.

Their results are then plain tensors, equal to gathered ones, and attention from split queries to whole keys
needs no exchange. So the model's forward is as it was. This rank's three projections hide the transfer.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy.attention import SelfAttention, name_in_use
from wan_sp.nodes.worker.split.context import ForwardContext
from wan_sp.nodes.worker.split.layers import is_patched
from wan_sp.ops.attention import SAGE, is_8_bit
from wan_sp.ops.fused import FP8, dequantize_fp8, quantize_fp8
from wan_sp.ops.kitchen import sample
from wan_sp.sp_backend.attention.choice import AttentionSize, choose_exchange
from wan_sp.sp_backend.attention.input_exchange import InputExchange
from wan_sp.sp_backend.attention.vote import Kernels, Vote
from wan_sp.sp_backend.sharded.tensor import is_split

Layer = Callable[[Tensor], Tensor]


class WholeInputs:
    """Sends the input of each self-attention in one forward, where that is faster than Ulysses."""

    def __init__(self, blocks: Iterable[nn.Module], run: Hashable) -> None:
        """`run` is the same for the forwards of one run of a sampler."""
        attentions = list(filter(None, map(SelfAttention.of, blocks)))
        self._by_query_layer, self._vote = {x.query_layer: x for x in attentions}, Vote(attentions)
        self._run, self._is_probed, self._needs_ulysses = run, False, False
        self._current: WholeInput | None = None

    def result(self, context: ForwardContext, layer: nn.Module, x: Any) -> Tensor | None:
        """Return `layer(x)` for all the tokens, if it is a key or value layer whose input was sent.

        A query layer starts to send it.
        """
        if (attention := self._by_query_layer.get(layer)) is not None:
            self.end()
            self._current = self._start(context, attention, x)
        if not (self._current and self._current.serves(layer, x)):
            return None
        with context.having(is_in_layer=True):
            return self._current.result(layer)

    def note_probe(self, takes_whole_keys: bool) -> None:
        """Note that a node's attention has been probed. If it needs Ulysses, no more inputs are sent."""
        self._is_probed = True
        self._needs_ulysses |= self._current is not None and not takes_whole_keys

    def end(self) -> None:
        """End this attention, with no transfer in flight."""
        current, self._current = self._current, None
        if current:
            current.wait()

    def _start(self, context: ForwardContext, attention: SelfAttention, x: Any) -> "WholeInput | None":
        """Start to send `x`, if the ranks choose the input exchange for this attention."""
        if not is_split(x) or (x.ndim, x.axis) != (3, 1):
            return None
        # A compiled block runs on plain shares, and its trace must be of the same calls.
        needs_ulysses = (
            self._needs_ulysses or context.trace or context.fp8_exchange or not _is_stock(attention)
        )
        agree = None if needs_ulysses else functools.partial(self._agree, context, attention, x)
        itemsize = 1 if context.fp8_exchange else x.itemsize
        size = AttentionSize(len(x), x.sharding.counts, attention.heads, x.shape[2], itemsize)
        if (exchange := choose_exchange(size, x.sharding.group, agree)) == "ulysses":
            return None
        scale = _input_scale(attention, x) if exchange == "fp8 input" else None
        return WholeInput(x, attention.kv_layers, scale)

    def _agree(self, context: ForwardContext, attention: SelfAttention, x: Any) -> Kernels:
        """Return what holds for this attention on all ranks.

        The vote says whether its weights are fp8. Whether they round their input is then tried, once in a
        run, in the block itself: only there are the weights sure to be on the device.
        """

        def own_kernels(each: SelfAttention) -> Kernels:
            return Kernels(_is_8_bit(context.attention), rounds_to_fp8=each.has_fp8_kv)

        group = x.sharding.group
        agreed = self._vote.result(attention, group, own_kernels)
        # Within a run, only a change to their patches makes ComfyUI's layers multiply in another way.
        rounds = agreed.rounds_to_fp8 and context.prober.holds(
            (self._run, group.ranks, id(attention.module), attention.kv_patch_counts),
            functools.partial(_rounding_shows, context, attention, x),
        )
        return agreed._replace(rounds_to_fp8=rounds, is_probed=self._is_probed)


class WholeInput:
    """The input of one self-attention, on its way from the other ranks, for these layers."""

    def __init__(self, x: Any, layers: Sequence[Layer], scale: Tensor | None) -> None:
        """With a `scale`, it travels in fp8."""
        self._x, self._layers, self._scale = x, list(layers), scale
        sent = x.share if scale is None else _in_fp8(x.share, scale)
        self._exchange: InputExchange | None = InputExchange(sent, x.sharding.counts, x.sharding.group)
        self._results: dict[Layer, Tensor] = {}

    def serves(self, layer: Layer, x: Any) -> bool:
        return x is self._x and layer in self._layers

    def result(self, layer: Layer) -> Tensor:
        """Return a layer's result, with the tokens in their true order. The first call runs them all."""
        self._results = self._results or self._project()
        self._layers.remove(layer)
        return self._results.pop(layer)

    def wait(self) -> None:
        if self._exchange:
            self._exchange.wait()

    def _project(self) -> dict[Layer, Tensor]:
        x, sharding, results = self._x, self._x.sharding, {}
        rows, start = (
            sharding.permutation(x.device).to_rank_order,
            sum(sharding.counts[: sharding.group.rank]),
        )
        stop = start + x.share.shape[1]
        for layer in self._layers:
            own = layer(x.share)
            results[layer] = own.new_empty(*x.shape[:2], own.shape[2]).index_copy_(1, rows[start:stop], own)
            del own
        assert self._exchange is not None
        others, self._exchange = self._exchange.of_others().contiguous(), None
        if self._scale is not None:
            others = dequantize_fp8(others, FP8, self._scale, x.dtype)
        for layer, whole in results.items():
            whole.index_copy_(1, torch.cat([rows[:start], rows[stop:]]), layer(others))
        return results


def _is_stock(attention: SelfAttention) -> bool:
    """Whether no node's code can change the input between the three layers."""
    layers = attention.query_layer, *attention.kv_layers
    return attention.has_stock_forward and not any(map(is_patched, layers))


@functools.cache
def _is_8_bit(attention_backend: str) -> bool:
    """Whether this rank attends in 8 bits. Whoever has SageAttention uses it, by a flag or by a node."""
    return is_8_bit(name_in_use(attention_backend, {})) or (
        attention_backend == "auto" and SAGE.is_installed()
    )


def _rounding_shows(context: ForwardContext, attention: SelfAttention, like: Tensor) -> bool:
    """Whether rounding their input to fp8 changes any bit of the layers' results.

    That depends on the file, the GPU, the flags and the patches, so it is tried: on tokens from below fp8's
    smallest normal number to beyond its largest.
    """
    scale, noise = _input_scale(attention, like), _trial_tokens(like.shape[2], like.device)
    x = (noise * scale).to(like.dtype)
    rounded = dequantize_fp8(_in_fp8(x, scale), FP8, scale, like.dtype)
    with context.having(is_in_kernel=True):  # Nothing is to split them.
        results = [layer(torch.cat([x, rounded])) for layer in attention.kv_layers]
    return not all(torch.equal(*result) for result in results)


@functools.cache
def _trial_tokens(width: int, device: torch.device) -> Tensor:
    sizes = torch.logspace(-3, 3, 16, device=device)[:, None]
    return sample(device, torch.float32, 1, 16, width) * sizes


def _input_scale(attention: SelfAttention, like: Tensor) -> Tensor:
    scale = attention.kv_input_scale
    return (
        torch.ones((), device=like.device) if scale is None else scale.to(like.device, torch.float32).view(())
    )


def _in_fp8(x: Tensor, scale: Tensor) -> Tensor:
    """Return the bytes, which every operator can copy."""
    return quantize_fp8(x.flatten(0, 1), scale).view(torch.uint8).view(x.shape)
