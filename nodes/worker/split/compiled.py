"""Compile blocks. Dynamo cannot trace a sharded tensor, so a compiled block runs on plain shares.

That is right only if the block treats each token alone, except in attention. So a block's first call with
inputs of some shapes is not compiled, but traced: the trace shows whether it does, which of its arguments
must be cut, and what each attention call must be told about its tensors.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy.forward import calls_patches
from wan_sp.nodes.worker.split.context import ForwardContext
from wan_sp.sp_backend.sharded.sharding import Sharding
from wan_sp.sp_backend.sharded.tensor import from_share, gathered, is_split, sharded_among, share_of
from wan_sp.sp_backend.torch_internals import dynamic_sources, dynamo_config, forward_hooks

_MAX_TRACES = 1024
_DYNAMO = {"allow_unspec_int_on_nn_module": True, "skip_nnmodule_hook_guards": False}
"""Blocks share their code whatever their numbers, but not if one has a hook that another lacks."""
_BLOCK_NUMBERS = ".*(block_index|block_id|total_blocks).*"
"""The values that are symbolic even with `dynamic=False`."""


class Split(NamedTuple):
    axis: int
    sharding: Sharding


@dataclass
class Trace:
    """What one call of a block did with split tokens. Arguments are known by place or by name."""

    arguments: Mapping[int, Hashable]
    """The keys of the call's arguments, by their ids."""
    cuts: dict[Hashable, Split] = field(default_factory=dict)
    attentions: list[list[Split | None]] = field(default_factory=list)
    outputs: list[Split | None] = field(default_factory=list)
    is_token_wise: bool = True

    def note_cut(self, whole: Tensor, axis: int, sharding: Sharding) -> None:
        key, split = self.arguments.get(id(whole)), Split(axis, sharding)
        if key is None or self.cuts.setdefault(key, split) != split or 0 in sharding.counts:
            self.is_token_wise = False

    def note_attention(self, inputs: Sequence[Any], output: Tensor) -> None:
        self.attentions.append([_split_of(x) for x in (*inputs, output)])


class Replay:
    """Gives each attention call of a compiled block the sharded tensors that it had in the trace."""

    def __init__(self, trace: Trace) -> None:
        self._attentions = iter(trace.attentions)
        self._output: Split | None = None

    def attention_inputs(self, shares: Sequence[Any]) -> list[Any]:
        *splits, self._output = next(self._attentions)
        return [_whole(x, split) for x, split in zip(shares, splits, strict=True)]

    def attention_output(self, output: Tensor) -> Tensor:
        return share_of(output, *self._output) if self._output else gathered(output)


class BlockCompiler:
    """Compiles the blocks of one model. The function is compiled, not the block, so all share its code."""

    def __init__(self) -> None:
        self._functions: dict[Hashable, Callable[..., Any]] = {}
        self._traces: dict[Hashable, Trace] = {}

    @contextmanager
    def compiling(
        self, blocks: Iterable[nn.Module], options: Mapping[str, Any], context: ForwardContext
    ) -> Iterator[set[nn.Module]]:
        """Have these blocks run compiled. It yields a set, to which it adds those that could not."""
        left_out: set[nn.Module] = set()

        def forward(block: nn.Module, patches: Hashable, *args: Any, **kwargs: Any) -> Any:
            stock = type(block).forward
            if patches == _patches_of(block) and not calls_patches(kwargs):
                if (key := (stock, repr(options))) not in self._functions:
                    self._functions[key] = torch.compile(stock, **options)
                trace = self._traces.get(signature := (block, _signature(args, kwargs)))
                if context.group.size == 1:
                    return self._functions[key](block, *args, **kwargs)
                if trace is None:
                    return self._traced(signature, context, functools.partial(stock, block), args, kwargs)
                if trace.is_token_wise:
                    return _replayed(
                        trace, context, functools.partial(self._functions[key], block), args, kwargs
                    )
            left_out.add(block)
            return stock(block, *args, **kwargs)

        forwards = {block: functools.partial(forward, block, _patches_of(block)) for block in blocks}
        for block, own in forwards.items():
            vars(block)["forward"] = own
        try:
            with dynamo_config(**_DYNAMO), dynamic_sources(_BLOCK_NUMBERS):
                yield left_out
        finally:
            for block, own in forwards.items():
                if vars(block).get("forward") is own:
                    del vars(block)["forward"]

    def _traced(
        self,
        signature: Hashable,
        context: ForwardContext,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
    ) -> Any:
        arguments = dict(enumerate(args)) | kwargs
        trace = Trace({id(x): key for key, x in arguments.items()})
        with context.having(trace=trace):
            output = forward(*args, **kwargs)
        trace.outputs = [_split_of(x) for x in (output if type(output) is tuple else [output])]
        splits = {key: split for key, x in arguments.items() if (split := _split_of(x))}
        containers = [x for x in arguments.values() if not isinstance(x, Tensor)]
        trace.cuts |= splits
        trace.is_token_wise &= isinstance(output, (Tensor, tuple))
        trace.is_token_wise &= not any(map(is_split, sharded_among(*containers)))
        trace.is_token_wise &= all(0 not in split.sharding.counts for split in splits.values())
        if len(self._traces) >= _MAX_TRACES:
            self._traces.clear()
        self._traces[signature] = trace
        return output


def _replayed(
    trace: Trace, context: ForwardContext, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    def local(key: Hashable, x: Any) -> Any:
        return share_of(x, *trace.cuts[key]) if key in trace.cuts else gathered(x)

    args, kwargs = (
        [local(*each) for each in enumerate(args)],
        {key: local(key, x) for key, x in kwargs.items()},
    )
    with context.having(is_in_layer=True, replay=Replay(trace)):
        output = forward(*args, **kwargs)
    if type(output) is tuple:
        return tuple(_whole(x, split) for x, split in zip(output, trace.outputs, strict=True))
    return _whole(output, trace.outputs[0])


def _split_of(x: Any) -> Split | None:
    return Split(x.axis, x.sharding) if is_split(x) else None


def _whole(share: Any, split: Split | None) -> Any:
    return from_share(share, *split) if split else share


def _signature(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    def of(x: Any) -> object:
        if isinstance(x, Tensor):
            return x.shape, _split_of(x)
        return x if isinstance(x, (int, float, str)) else type(x)

    return *map(of, args), *((name, of(x)) for name, x in kwargs.items())


def _patches_of(block: nn.Module) -> Hashable:
    """What changes if a node patches the block's layers in the middle of a forward."""
    inside = list(block.modules())[1:]
    layers = ((x, type(x).forward, id(vars(x).get("forward")), *forward_hooks(x)) for x in inside)
    return type(block).forward, *layers
