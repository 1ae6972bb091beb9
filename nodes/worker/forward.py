"""Run one forward on a rank: apply the nodes' patches, run the model, and collect what has changed."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from wan_sp.nodes.comfy.forward import latents_among
from wan_sp.nodes.common import watched
from wan_sp.nodes.common.surroundings import Surroundings
from wan_sp.nodes.mirror import baseline
from wan_sp.nodes.mirror.callee import Incoming
from wan_sp.nodes.mirror.stand_ins import Interrupted, RetryState, refuse_use
from wan_sp.nodes.mirror.state import RandomState
from wan_sp.nodes.protocol import Call, Changes, Outcome, Plan
from wan_sp.nodes.worker.meter import Meter
from wan_sp.nodes.worker.split import attention_state
from wan_sp.nodes.worker.split.direct_kernels import PluginCode
from wan_sp.nodes.worker.split.splitter import Splitter
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.torch_internals import HOOK_DICTS, tree_map_only

Function = Callable[..., Any]


class MirroredModel(NamedTuple):
    """A rank's model, with the parts of it that a call may bring patches for."""

    layers: dict[Hashable, nn.Module]
    """By name. The model itself has the empty name."""
    code: baseline.Namespaces
    own_modules: Collection[str]
    parts: Sequence[watched.Part]
    other_modules: set[Hashable]
    """The keys of ComfyUI's modules and classes that are not in `code`."""
    blocks: list[nn.Module]
    splitter: Splitter


def group_for(plan: Plan, mesh: Mesh) -> Group:
    """Return the ranks that share a video's tokens with this one."""
    return mesh.cfg_mesh().sp if plan.is_cfg_parallel else mesh.sp


def run_forward(
    model: MirroredModel,
    incoming: Incoming,
    plan: Plan,
    random_state: RandomState,
    retry: RetryState,
    mesh: Mesh,
    meter: Meter,
) -> Outcome:
    """Run the call that came in `incoming`. The model is as fresh afterwards as it was before."""
    call: Call = incoming.value
    group, inputs, results = group_for(plan, mesh), _inputs_of(call, plan, mesh), []
    with ExitStack() as patches:
        layer_changes = patches.enter_context(
            baseline.applied(model.layers, call.layers, watched.is_layer_state)
        )
        code_changes = patches.enter_context(baseline.applied(model.code, call.code, watched.is_code_state))
        unimported = {path for path in call.other_code if not watched.is_imported(path)}
        reached = model.other_modules.intersection((x,) for x in incoming.libraries)
        others = watched.namespaces_at({*call.other_code, *reached} - unimported)
        other_changes = patches.enter_context(
            baseline.applied(others, call.other_code, watched.is_code_state)
        )
        call.surroundings.apply()
        insides = watched.parts_at(model.layers, model.parts if incoming.modules else (), call.layers)
        marks = list(map(baseline.mark, insides.values()))
        incoming.watch()
        random_state.apply(mesh.device)
        guard = functools.partial(_guarded, options=call.options, incoming=incoming, retry=retry)
        plugins = PluginCode(incoming.modules, guard, functools.partial(_on_trial, incoming=incoming))
        method, patched = getattr(model.layers[""], call.method), _patched_blocks(model, call)
        run = functools.partial(model.splitter.run, others=incoming.layers, patched=patched, plugins=plugins)
        with suppress(Interrupted), meter.measuring(mesh):
            results = [run(group, plan.split, method, args, kwargs) for args, kwargs in inputs]

        _refuse_late_imports(call, unimported)
        if retry.question:
            return Outcome(reply=incoming.ask(retry.question))
        if refusals := [each for _, report in results for each in report.refusals]:
            may_repeat = all(report.may_repeat for _, report in results if report.refusals)
            return Outcome(refusals=refusals, should_repeat=may_repeat and incoming.can_be_repeated())
        changes = layer_changes()
        if any(name in delta.put for delta in changes.values() for name in HOOK_DICTS):
            raise UnsupportedError(f"{incoming.suspects} leaves a hook on a layer from inside the model.")
        if marks != list(map(baseline.mark, insides.values())):  # No reply would show that.
            raise UnsupportedError(
                f"{incoming.suspects} changes a buffer or an object of the model's inside the model."
            )
        surroundings = None if (now := Surroundings.capture()) == call.surroundings else now
        random_state = RandomState.capture(mesh.device)
        result = Changes(changes, code_changes(), other_changes(), surroundings, random_state)
        reply = incoming.reply(result, (call.args, call.kwargs))
    outputs, (report, *_) = zip(*results, strict=True)
    return Outcome(
        outputs if group.is_leader else (),
        reply,
        gathers=report.gathers,
        notes=report.notes,
        stayed_whole=report.stayed_whole,
        kernels=report.kernels,
    )


def _refuse_late_imports(call: Call, unimported: Collection[Any]) -> None:
    """Refuse a forward that has imported a monkeypatched library, and so may have run its own function."""
    if late := [
        x for path in unimported if watched.is_imported(path) for x in call.other_code[path].put.values()
    ]:
        refuse_use(late[0])


def _patched_blocks(model: MirroredModel, call: Call) -> list[nn.Module]:
    names, is_all = watched.layers_with_patched_code(call.layers, call.code, model.own_modules)
    changed = {model.layers[name] for name in names}
    return [block for block in model.blocks if is_all or not changed.isdisjoint(block.modules())]


def _inputs_of(call: Call, plan: Plan, mesh: Mesh) -> list[tuple[Any, Any]]:
    """Return the arguments of each run of the model: the whole batch, or this CFG group's videos."""
    if not plan.is_by_video:
        return [(call.args, call.kwargs)]
    batch = len(latents_among(call.args))
    rows = range(mesh.cfg_rank, batch, 2) if plan.is_cfg_parallel else range(batch)
    return [_one_video(call, row) for row in rows]


def _one_video(call: Call, row: int) -> tuple[Any, Any]:
    """Return the arguments for one video of the batch. ComfyUI joins conditions along the first dimension."""
    batch = len(latents_among(call.args))

    def own(x: Any) -> Any:
        if x is call.options:
            return x
        return tree_map_only(
            Tensor, lambda each: each[row : row + 1] if each.shape[:1] == (batch,) else each, x
        )

    return [own(x) for x in call.args], {name: own(x) for name, x in call.kwargs.items()}


def _guarded(attention: Function, options: dict[str, Any], incoming: Incoming, retry: RetryState) -> Function:
    snapshot = incoming.snapshot_of(attention, options)
    return attention_state.guarded(attention, snapshot, incoming.device, retry.refusals.append)


def _on_trial(function: Function, incoming: Incoming) -> Function:
    """Wrap a node's function, to call it without a trace. It returns None if there was one to remove."""
    snapshot = incoming.snapshot_of(function)

    def tried(*args: Any, **kwargs: Any) -> Any:
        before, random_state = snapshot(), RandomState.capture(incoming.device)
        try:
            result = function(*args, **kwargs)
        finally:
            has_changed = before.undo() or random_state != RandomState.capture(incoming.device)
            random_state.apply(incoming.device)
        return None if has_changed else result

    return tried
