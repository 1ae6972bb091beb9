"""Run ComfyUI's self-attention by the input exchange, where that is faster than Ulysses.

Separate key and value layers answer for all the tokens. Their results are then plain tensors, and attention
from split queries to whole keys needs no exchange. A fused layer answers with a tensor that is split by head,
and only attention's output returns. Either way, the model's forward is as it was.
"""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor, nn

from wan_sp.nodes.comfy.attention import attends_in_8_bits
from wan_sp.nodes.comfy.rows import can_cut_rows
from wan_sp.nodes.comfy.self_attention import SelfAttention
from wan_sp.nodes.worker.split.context import ForwardContext
from wan_sp.nodes.worker.split.input_formats import InputFormat, rounded_format, rounding_shows
from wan_sp.nodes.worker.split.layers import is_patched
from wan_sp.nodes.worker.split.projections import CutLayer, WholeInput
from wan_sp.sp_backend.attention.choice import AttentionSize, choose_exchange, may_send_input
from wan_sp.sp_backend.attention.vote import Kernels, Vote
from wan_sp.sp_backend.sharded.tensor import is_split


class WholeInputs:
    """Chooses the exchange of each self-attention in one forward."""

    def __init__(self, attentions: Iterable[SelfAttention | None], run: Hashable) -> None:
        """`run` is the same for the forwards of one run of a sampler."""
        self._by_first_layer = {x.layers[0]: x for x in attentions if x}
        self._vote = Vote(self._by_first_layer.values())
        self._run, self._is_probed, self._needs_ulysses = run, False, False
        self._current: WholeInput | None = None
        self._cut_layer: CutLayer | None = None
        """Kept while the sparse kernel asks for one layer's chunks, so that its rows are copied once."""

    def result(self, context: ForwardContext, layer: nn.Module, x: Any) -> Tensor | None:
        """Return `layer(x)` if the input exchange computes it. A query layer starts to send its input."""
        if attention := self._by_first_layer.get(layer):
            if not attention.is_fused:
                self.start(context, layer, x)
            elif context.may_split and (form := self._format_for(context, attention, x)):
                return self._project_own_heads(context, attention, x, form)
        if not (self._current and self._current.serves(layer, x)):
            return None
        with context.having(is_in_layer=True):
            return self._current.result(layer)

    def start(self, context: ForwardContext, query_layer: nn.Module, x: Any) -> bool:
        """Return whether `x` is on its way to the key and value layers. The first call sends it."""
        if (attention := self._by_first_layer.get(query_layer)) is None or not context.may_split:
            return False
        if not (self._current and self._current.serves(attention.key_layers[0], x)):
            self.end()
            if form := self._format_for(context, attention, x):
                self._current = WholeInput(x, attention.key_layers, form)
        return self._current is not None

    def note_probe(self, takes_whole_keys: bool) -> None:
        """Note that a node's attention has been probed. If it needs Ulysses, no more inputs are sent."""
        self._is_probed = True
        self._needs_ulysses |= self._current is not None and not takes_whole_keys

    def end(self) -> None:
        """End this attention, with no transfer in flight."""
        current, self._current, self._cut_layer = self._current, None, None
        if current:
            current.wait()

    def _project_own_heads(
        self, context: ForwardContext, attention: SelfAttention, x: Any, form: InputFormat
    ) -> Tensor:
        (layer,), own = attention.layers, self._cut_layer
        with context.having(is_in_layer=True):
            if not (own and own.layer is layer):
                own = CutLayer(layer, attention.heads, x.sharding.group, x.device)
            self._cut_layer = own if context.is_in_chunks else None
            return own.project(x, form)

    def _format_for(self, context: ForwardContext, attention: SelfAttention, x: Any) -> InputFormat | None:
        """Return the format in which to send `x`, or None if the ranks choose Ulysses."""
        if not is_split(x) or x.axis != x.ndim - 2 or x.ndim not in ((2, 3) if attention.is_fused else (3,)):
            return None
        size = AttentionSize(
            x.shape[:-2].numel(),
            x.sharding.counts,
            attention.heads,
            attention.width,
            x.itemsize,
            fused_input=x.shape[-1] * attention.is_fused,
            is_staged=attention.is_staged,
            in_fp8=context.fp8_exchange,
        )
        # A compiled block runs on plain shares, and its trace must be of the same calls.
        is_open = not (self._needs_ulysses or context.trace) and may_send_input(size, x.sharding.group)
        is_possible = is_open and _is_stock(attention, context)
        agree = functools.partial(self._agree, context, attention, x) if is_possible else None
        if (exchange := choose_exchange(size, x.sharding.group, agree)) == "ulysses":
            # Animate 2's video attends to the pose's keys, so it must not choose otherwise by its own size.
            self._needs_ulysses |= not attention.is_staged
            return None
        return rounded_format(attention, x) if exchange == "8-bit input" else InputFormat()

    def _agree(self, context: ForwardContext, attention: SelfAttention, x: Any) -> Kernels:
        """Return what holds for this attention on all ranks.

        The vote says whether its weights have 8 bits. Whether they round their input is then tried, once in a
        run, in the block itself: only there are the weights sure to be on the device.
        """

        def own_kernels(each: SelfAttention) -> Kernels:
            return Kernels(attends_in_8_bits(context.attention), rounds_input=each.has_8_bit_weights)

        def shows() -> bool:
            with context.having(is_in_kernel=True):  # Nothing is to split the trial's tokens.
                return rounding_shows(attention, x)

        group = x.sharding.group
        agreed = self._vote.result(attention, group, own_kernels)
        # Within a run, only a change to their patches makes ComfyUI's layers multiply in another way.
        key = self._run, group.ranks, id(attention.module), attention.patch_counts
        rounds = agreed.rounds_input and context.prober.holds(key, shows)
        return agreed._replace(rounds_input=rounds, is_probed=self._is_probed)


def _is_stock(attention: SelfAttention, context: ForwardContext) -> bool:
    """Whether no node's code can change the input between the layers, or would undo a split by head."""
    if any(map(is_patched, attention.layers)):
        return False
    if attention.is_fused:
        return (attention.has_stock_methods or context.is_in_chunks) and can_cut_rows(attention.layers[0])
    return attention.has_stock_methods
