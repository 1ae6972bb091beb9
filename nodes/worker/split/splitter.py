"""Run one forward of a ComfyUI model on a group of ranks, each with a share of the tokens.

ComfyUI's own process imports this module too. Only a worker calls `install`, or makes a `Splitter`.
"""

import importlib.util
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import nn

from wan_sp.nodes.comfy.nvfp4 import count_quantizing, nvfp4_layers
from wan_sp.nodes.common.arguments import latents_among, options_among
from wan_sp.nodes.families import token_counts
from wan_sp.nodes.mirror.stand_ins import describe
from wan_sp.nodes.worker.split import layers
from wan_sp.nodes.worker.split.compiled import BlockCompiler
from wan_sp.nodes.worker.split.context import ForwardContext, culprit_among
from wan_sp.nodes.worker.split.probes import Prober, Verdicts
from wan_sp.nodes.worker.split.whole_input import WholeInputs
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.sharded.tensor import gathered, map_sharded
from wan_sp.sp_backend.torch_internals import is_missing_memory_error


class SplitOptions(NamedTuple):
    fp8_exchange: bool = False
    attention: str = "auto"
    """The attention kernel. With "auto", ComfyUI chooses by its flags."""
    compile: Mapping[str, Any] | None = None
    """The keyword arguments of `torch.compile`, for each block."""
    counts_work: bool = False
    """Whether to find out how much of the work is split. Nothing is compiled then."""


class SplitReport(NamedTuple):
    gathers: dict[str, int]
    """How often each function needed all the tokens, up to the end of the last block."""
    refusals: list[str]
    """Why the outputs must not be used."""
    notes: Sequence[str] = ()
    """What else the user should be told, once."""
    may_repeat: bool = False
    """Whether the same forward, run again from the same state, would not be refused."""
    split_share: float | None = None
    """The share of the arithmetic that was split, if that was asked for."""


def install() -> None:
    """Make ComfyUI's code in this process fit for split tokens, for good."""
    _bindings().install()


class Splitter:
    """Splits the forwards of one model, as it was loaded."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._blocks = [block for x in model.children() if isinstance(x, nn.ModuleList) for block in x]
        self._nvfp4_layers = nvfp4_layers(model)
        self._verdicts, self._compiler = Verdicts(), BlockCompiler()
        _bindings().wrap_linear_classes([model], only_comfyuis=False)
        for block in self._blocks:
            block.register_forward_pre_hook(layers.split_block_input, with_kwargs=True)
            block.register_forward_hook(layers.end_block)

    def run(
        self,
        group: Group,
        options: SplitOptions,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        others: Iterable[nn.Module] = (),
        patched: Collection[nn.Module] = (),
        guard: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function,
    ) -> tuple[Any, SplitReport]:
        """Call `forward` on every rank of `group`, under inference mode. Each gets the whole outputs.

        The first argument has the video's latents. `others` are the modules that came with the call, and
        `patched` the blocks that a node has changed, which are not compiled. `guard` wraps a node's
        replacement of ComfyUI's attention function, which is called more often than on one device.
        """
        bindings = _bindings()
        bindings.wrap_linear_classes(others, only_comfyuis=True)
        run = tuple(options_among(args, kwargs).get("uuids") or [object()])
        helpers = Prober(group, self._verdicts), WholeInputs(self._blocks, run)
        tokens = token_counts(self._model, latents_among(args).shape)
        context = ForwardContext(group, *tokens, options.attention, options.fp8_exchange, *helpers)
        if self._nvfp4_layers:
            counts = group.all_gather_object(count_quantizing(self._nvfp4_layers))
            context.shares_nvfp4_scale = len(set(counts)) == 1
        uncompiled: set[nn.Module] = set()
        with (
            context.active(),
            bindings.attention_bindings.replacements_as_kernels(guard),
            ExitStack() as stack,
        ):
            if options.counts_work:
                stack.enter_context(context.work.counting_convolutions(self._model))
            elif options.compile is not None:
                blocks = [x for x in self._blocks if x not in patched and "forward" not in vars(x)]
                uncompiled = stack.enter_context(self._compiler.compiling(blocks, options.compile, context))
                uncompiled.update(set(self._blocks).difference(blocks))
            outputs = map_sharded(gathered, _refusing_raw_kernels(forward, args, kwargs))
        if options.compile is not None and context.attentions_run and not context.blocks_run:
            uncompiled.update(self._blocks)  # The model has run them by other methods than `forward`.
        share = context.work.split_share if options.counts_work else None
        return outputs, self._report(context, uncompiled)._replace(split_share=share)

    def _report(self, context: ForwardContext, uncompiled: Collection[nn.Module]) -> SplitReport:
        gathers, notes = dict(context.gathers), []
        if context.group.size > 1 and context.blocks_run and not (context.has_split or gathers):
            gathers[describe(type(self._blocks[0]).forward)] = context.blocks_run
        if uncompiled:
            notes.append(
                f"{len(uncompiled)} of {len(self._blocks)} blocks run uncompiled, since a node has "
                "patched them, or they do not treat each token alone"
            )
        refusals = [
            f"The attention of {name} began to depend on the other tokens or heads after the first "
            "step; run the workflow again, and it will be given them."
            for name in context.prober.wrongly_assumed()
        ]
        return SplitReport(gathers, refusals, notes, may_repeat=bool(refusals))


def _refusing_raw_kernels(forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A kernel that asks for a tensor's memory in Python gets it gathered. One that asks in C++ fails."""
    try:
        return forward(*args, **kwargs)
    except RuntimeError as error:
        if not is_missing_memory_error(error):
            raise
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        raise UnsupportedError(
            f"{culprit_among(reversed(frames))} gives tokens that are split over the GPUs to a kernel "
            "outside torch; bypass its node."
        ) from error


def _bindings() -> Any:
    return importlib.import_module("wan_sp.nodes.worker.split.bindings")
