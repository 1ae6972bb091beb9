"""Run one forward of a ComfyUI model on a group of ranks, each with a share of the tokens."""

import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import nn

from wan_sp.nodes.comfy.attention import fastest
from wan_sp.nodes.comfy.forward import ids_of_conditions, latents_among, options_among
from wan_sp.nodes.comfy.linear import count_quantizing, layers_in_format
from wan_sp.nodes.comfy.self_attention import SelfAttention
from wan_sp.nodes.families import blocks_of, family_of, token_counts
from wan_sp.nodes.mirror.stand_ins import describe
from wan_sp.nodes.protocol import SplitOptions
from wan_sp.nodes.worker.block_hooks import install_block_hooks
from wan_sp.nodes.worker.split import attention_bindings, bindings, direct_kernels, sparse_attention
from wan_sp.nodes.worker.split.compiled import BlockCompiler
from wan_sp.nodes.worker.split.context import ForwardContext, culprit_among
from wan_sp.nodes.worker.split.direct_kernels import PluginCode
from wan_sp.nodes.worker.split.probes import Prober, Verdicts
from wan_sp.nodes.worker.split.whole_input import WholeInputs
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.sharded.tensor import gathered, map_sharded
from wan_sp.sp_backend.torch_internals import is_missing_memory_error


class SplitReport(NamedTuple):
    gathers: dict[str, int]
    """How often each function needed all the tokens, up to the end of the last block."""
    refusals: list[str]
    """Why the outputs must not be used."""
    notes: Sequence[str] = ()
    """What else the user should be told, once."""
    may_repeat: bool = False
    """Whether the same forward, run again from the same state, would not be refused."""
    stayed_whole: bool = False
    """Whether every rank had all the tokens after each block."""
    kernels: Sequence[str] = ()
    """The attention kernels that have run in the place of ComfyUI's, since they are faster."""


class Splitter:
    """Splits the forwards of one model, as it was loaded. Its blocks need `install_block_hooks` too."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._family, self._blocks = model, family_of(model), blocks_of(model)
        self._nvfp4_layers = layers_in_format(model, "nvfp4")
        self._verdicts, self._compiler = Verdicts(), BlockCompiler()
        bindings.install_family(self._family)
        bindings.wrap_linear_classes([model], only_comfyuis=False)

    @classmethod
    def standalone(cls, model: nn.Module) -> "Splitter":
        """Prepare ComfyUI and the blocks of a model that holds its own weights, and return its splitter."""
        bindings.install()
        install_block_hooks(model)
        return cls(model)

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
        plugins: PluginCode = PluginCode(),  # noqa: B008 - it is frozen
    ) -> tuple[Any, SplitReport]:
        """Call `forward` on every rank of `group`, under inference mode. Each gets the whole outputs.

        The first argument has the video's latents. `others` are the modules that came with the call, and
        `patched` the blocks that a node has changed, which are not compiled.
        """
        bindings.wrap_linear_classes(others, only_comfyuis=True)
        run = tuple(ids_of_conditions(options_among(args, kwargs)) or [object()])
        attentions = (SelfAttention.of(x, self._family.self_attention) for x in self._blocks)
        helpers = Prober(group, self._verdicts), WholeInputs(attentions, run)
        tokens = token_counts(self._model, latents_among(args).shape)
        context = ForwardContext(group, *tokens, options.attention, options.fp8_exchange, *helpers)
        if self._nvfp4_layers:
            context.shares_nvfp4_scale = context.prober.holds(
                ("nvfp4", run, group.ranks),
                lambda: len(set(group.all_gather_object(count_quantizing(self._nvfp4_layers)))) > 1,
            )
        uncompiled: set[nn.Module] = set()
        with (
            context.active(),
            attention_bindings.replacements_as_kernels(plugins.guard),
            attention_bindings.override_as_kernel(options_among(args, kwargs), plugins.guard),
            direct_kernels.splitting(plugins, run),
            sparse_attention.chunked_kernel_by_head(),
            ExitStack() as stack,
        ):
            if options.compile is not None:
                blocks = [x for x in self._blocks if x not in patched and "forward" not in vars(x)]
                uncompiled = stack.enter_context(self._compiler.compiling(blocks, options.compile, context))
                uncompiled.update(set(self._blocks).difference(blocks))
            outputs = map_sharded(gathered, _refusing_raw_kernels(forward, args, kwargs))
        if options.compile is not None and context.attentions_run and not context.blocks_run:
            uncompiled.update(self._blocks)  # The model has run them by other methods than `forward`.
        return outputs, self._report(context, uncompiled)

    def _report(self, context: ForwardContext, uncompiled: Collection[nn.Module]) -> SplitReport:
        gathers, notes = dict(context.gathers), []
        stayed_whole = context.group.size > 1 and not context.has_split
        if stayed_whole and context.blocks_run and not gathers:
            gathers[describe(type(self._blocks[0]).forward)] = context.blocks_run
        if uncompiled:
            notes.append(
                f"{len(uncompiled)} of {len(self._blocks)} blocks run uncompiled, since a node has "
                "patched them, or they do not treat each token alone"
            )
        wrongly_assumed = [
            f"The attention of {name} began to depend on the other tokens or heads after the first step."
            for name in context.prober.wrongly_assumed()
        ]
        refusals, may_repeat = [*context.refusals, *wrongly_assumed], not context.refusals
        return SplitReport(gathers, refusals, notes, may_repeat, stayed_whole, fastest().take_used())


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
            "outside torch."
        ) from error
