"""The jobs that workers run for a MODEL: load ComfyUI's own model, and run it on a rank's tokens."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wan_sp.models.torch_settings import TorchSettings
from wan_sp.nodes.comfy import compat as comfy_compat
from wan_sp.nodes.common import watched
from wan_sp.nodes.common.arguments import latents_among
from wan_sp.nodes.common.usage import Meter, Usage
from wan_sp.nodes.common.weights.loading import sample_weights
from wan_sp.nodes.families import blocks_of, family_of
from wan_sp.nodes.mirror import baseline
from wan_sp.nodes.mirror.callee import Incoming, Reply
from wan_sp.nodes.mirror.stand_ins import Interrupted, RetryState, describe
from wan_sp.nodes.mirror.state import RandomState
from wan_sp.nodes.mirror.tensors import TensorPayload, TensorStore
from wan_sp.nodes.worker.activations import Activations, Load
from wan_sp.nodes.worker.block_methods import hook_other_methods
from wan_sp.nodes.worker.split import splitter
from wan_sp.nodes.worker.start import Recipe
from wan_sp.nodes.worker.weights.placement import PlacedWeights
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.pool.worker import Cancelled, Worker
from wan_sp.sp_backend.sharded.tensor import gathered
from wan_sp.sp_backend.torch_internals import HOOK_DICTS, tree_map_only

Function = Callable[..., Any]

OVERRIDE = "optimized_attention_override"


class Fresh(NamedTuple):
    """How a model and ComfyUI's code are before any node has changed them."""

    layers: baseline.Marks
    code: baseline.Marks
    weights: Mapping[str, Hashable]
    own_modules: set[str]


class Call(NamedTuple):
    """One forward, with all that it depends on. It is copied, and its changes are sent back."""

    method: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    """The `transformer_options` among the arguments."""
    layers: baseline.Deltas
    code: baseline.Deltas
    answers: list[Any]


class Plan(NamedTuple):
    """How the ranks run one forward."""

    speeds: Speeds
    placement: str
    fp8_matmul: bool | None
    split: splitter.SplitOptions
    torch_settings: TorchSettings
    random_state: RandomState
    is_by_video: bool
    """Whether nothing mixes the batch, so that it runs a video at a time, in less memory."""
    is_cfg_parallel: bool
    load: Load
    may_overlap: bool
    """Whether no patch can read a weight outside its block, so that the forward may begin as they load."""

    def group_in(self, mesh: Mesh) -> Group:
        return mesh.cfg_mesh().sp if self.is_cfg_parallel else mesh.sp


class Outcome(NamedTuple):
    """What a rank returns. Only a group's leader has outputs, and only the first rank a reply."""

    outputs: Sequence[Any] = ()
    reply: Reply | None = None
    refusals: Sequence[str] = ()
    gathers: Mapping[str, int] = {}
    notes: Sequence[str] = ()
    should_repeat: bool = False
    """Whether the forward has left no trace, and would not be refused a second time."""
    split_share: float | None = None


@functools.cache
def _start() -> tuple[baseline.Namespaces, baseline.Marks]:
    """Make ComfyUI's code fit for split tokens. Return it, with the marks that it had before."""
    comfy_compat.become_worker()
    code = watched.code_of()
    marks = baseline.marks_of(code, watched.is_code_state)
    splitter.install()
    return code, marks


class RankModel(nn.Module):
    """ComfyUI's model in one worker."""

    def __init__(self, worker: Worker, recipe: Recipe) -> None:
        super().__init__()
        code, code_marks = _start()
        self.patch_tensors = TensorStore()
        self.patch_tensors.update_from(recipe.tensors, (), worker.mesh.device)
        patcher = Incoming(recipe.loader, self.patch_tensors, worker.mesh.device).value.load()
        self.patch_tensors.clear()
        self.model = patcher.model.diffusion_model
        self.layers = watched.layers_of(self.model)
        marks = baseline.marks_of(self.layers, watched.is_layer_state)
        modules = watched.modules_of(self.model)
        self.code = {path: x for path, x in code.items() if path[0] in modules}  # type: ignore[index]
        self.fresh = Fresh(
            marks,
            {path: code_marks[path] for path in self.code},
            sample_weights(watched.layers_in_forward(self.layers)),
            watched.own_modules_of(self.model),
        )
        self.activations = Activations(self.model)
        self.weights = PlacedWeights(patcher, worker.memory)
        for index, block in enumerate(blocks_of(self.model)):
            block.register_forward_pre_hook(functools.partial(self.weights.before_block, index), prepend=True)
            names = family_of(self.model).after_exchange
            late = next((getattr(block, x) for x in names if hasattr(block, x)), block)
            late.register_forward_pre_hook(functools.partial(self.weights.after_exchange, index))
            block.register_forward_hook(functools.partial(self.weights.after_block, index), always_call=True)
        self.splitter = splitter.Splitter(self.model)
        self.blocks = blocks_of(self.model)

        @torch.compiler.disable
        def check_cancelled(*_: object) -> None:
            worker.check_cancelled()

        for block in self.blocks:
            block.register_forward_pre_hook(check_cancelled, prepend=True)
            hook_other_methods(block)

    def patched_blocks(self, call: Call) -> list[nn.Module]:
        names, is_all = watched.layers_with_patched_code(call.layers, call.code, self.fresh.own_modules)
        changed = {self.layers[name] for name in names}
        return [block for block in self.blocks if is_all or not changed.isdisjoint(block.modules())]


def fresh(worker: Worker, held: RankModel) -> Fresh | None:
    return held.fresh if worker.mesh.sp.is_leader else None


def receive_patches(
    worker: Worker, held: RankModel, payloads: Mapping[int, TensorPayload], dropped: list[int]
) -> None:
    held.patch_tensors.update_from(payloads, dropped, worker.mesh.device)


def set_patches(worker: Worker, held: RankModel, body: bytes) -> None:
    held.weights.set_patches(Incoming(body, held.patch_tensors, worker.mesh.device, held.layers).value)


def _store(worker: Worker) -> TensorStore:
    """Return the tensors of this session, which is one run of a sampler."""
    return worker.state.setdefault(TensorStore, TensorStore())


def receive(
    worker: Worker, held: RankModel, payloads: Mapping[int, TensorPayload], dropped: list[int]
) -> None:
    _store(worker).update_from(payloads, dropped, worker.mesh.device)


@torch.inference_mode()
def fetch(worker: Worker, held: RankModel, key: int) -> Tensor | None:
    values = gathered(_store(worker)[key])
    return values if worker.mesh.sp.is_leader else None


def lacks_memory(worker: Worker, held: RankModel, load: Load, speeds: Speeds, placement: str) -> bool:
    worker.set_speeds(speeds)
    return held.weights.lacks(
        worker.mesh.sp.size, placement, held.activations.bytes_for(load, worker.mesh.sp)
    )


def fits_cfg_parallel(worker: Worker, held: RankModel, load: Load, speeds: Speeds, placement: str) -> bool:
    worker.set_speeds(speeds)
    needs = (held.activations.bytes_for(load, mesh.sp) for mesh in (worker.mesh, worker.mesh.cfg_mesh()))
    return held.weights.fits_cfg_parallel(worker.mesh.sp, load.own_tokens(worker.mesh.sp), placement, *needs)


def unload(worker: Worker, held: RankModel) -> None:
    held.weights.expect(None)  # ComfyUI does not list it as loaded, and would never ask it to leave.
    held.weights.evict()
    empty_cache(worker, held)


def empty_cache(worker: Worker, held: RankModel) -> None:
    torch.cuda.empty_cache()


def place(worker: Worker, held: RankModel, plan: Plan) -> str:
    """Place the weights for a forward, and return the placement. It does little if they are so placed."""
    worker.set_speeds(plan.speeds)
    group = plan.group_in(worker.mesh)
    needs = held.activations.bytes_for(plan.load, group), plan.load.own_tokens(group)
    with plan.torch_settings.applied(worker.mesh.device):  # As for the blocks that the forward merges.
        held.weights.prepare(group, plan.placement, plan.fp8_matmul, *needs, plan.may_overlap)
    return str(held.weights.current)


def get_head_start(worker: Worker, held: RankModel, running: int, placement: str) -> None:
    """Start to load the weights in the background, while the model with the key `running` goes on."""
    worker.objects[running].weights.give_head_start(held.weights, placement)


def usage(worker: Worker, held: RankModel) -> Usage:
    """Return how this rank has spent the session."""
    return _meter(worker).read()


def _meter(worker: Worker) -> Meter:
    if Meter not in worker.state:
        worker.state[Meter] = Meter(worker.mesh.device)
    return worker.state[Meter]


def forward(worker: Worker, held: RankModel, body: bytes, plan: Plan) -> Outcome:
    """Run one forward. A refusal is returned, not raised, so that the workers live on."""
    worker.set_speeds(plan.speeds)
    incoming = Incoming(body, _store(worker), worker.mesh.device, held.layers)
    retry = RetryState(list(incoming.value.answers))
    try:
        with retry.active():
            outcome = _forward(worker, held, incoming, plan, retry)
    except UnsupportedError as error:  # All ranks run one program, so they raise it at one point.
        outcome = Outcome(refusals=[str(error)])
    except Cancelled:
        held.weights.expect(None)
        raise
    finally:
        was_written = held.weights.finish()
    if was_written:
        retry.refusals.append(
            f"{incoming.suspects} writes to a weight inside the model, which the workers cannot keep; "
            "bypass its node."
        )
    reply = outcome.reply if worker.mesh.sp.is_leader else None
    return outcome._replace(reply=reply, refusals=[*retry.refusals, *outcome.refusals])


def _forward(worker: Worker, held: RankModel, incoming: Incoming, plan: Plan, retry: RetryState) -> Outcome:
    call: Call = incoming.value
    device, x = worker.mesh.device, latents_among(call.args)
    group = plan.group_in(worker.mesh)
    parts: list[Any] = [(call.args, call.kwargs)]
    if plan.is_by_video:
        rows = range(worker.mesh.cfg_rank, len(x), 2) if plan.is_cfg_parallel else range(len(x))
        parts = [_one_video(call, row) for row in rows]
    place(worker, held, plan)

    results = []
    with plan.torch_settings.applied(device), torch.inference_mode(), ExitStack() as mirrored:
        layer_changes = mirrored.enter_context(
            baseline.applied(held.layers, call.layers, watched.is_layer_state)
        )
        code_changes = mirrored.enter_context(baseline.applied(held.code, call.code, watched.is_code_state))
        incoming.watch()
        plan.random_state.apply(device)
        guard = functools.partial(_guarded, options=call.options, incoming=incoming, retry=retry)
        with suppress(Interrupted), _with_guarded_override(call.options, guard):
            method, patched = getattr(held.model, call.method), held.patched_blocks(call)
            run = functools.partial(held.splitter.run, others=incoming.layers, patched=patched, guard=guard)
            with _meter(worker).measuring(worker.mesh):
                results = [run(group, plan.split, method, *part) for part in parts]
        if retry.question:
            return Outcome(reply=incoming.ask(retry.question))
        if refusals := [each for _, report in results for each in report.refusals]:
            may_repeat = all(report.may_repeat for _, report in results if report.refusals)
            return Outcome(refusals=refusals, should_repeat=may_repeat and incoming.can_be_repeated())
        changes = layer_changes()
        if any(name in delta.put for delta in changes.values() for name in HOOK_DICTS):
            raise UnsupportedError(
                f"{incoming.suspects} leaves a hook on a layer from inside the model; bypass its node."
            )
        reply = incoming.reply((changes, code_changes(), RandomState.capture(device)))
    outputs, (report, *_) = zip(*results, strict=True)
    found = Outcome(gathers=report.gathers, notes=report.notes, split_share=report.split_share)
    return found._replace(outputs=outputs if group.is_leader else (), reply=reply)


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
    """Wrap a node's attention, to note a refusal if it keeps state: it is called for each group of heads."""
    snapshot = incoming.snapshot_of(attention, options)

    @functools.wraps(attention, updated=())
    def guarded(*args: Any, **kwargs: Any) -> Any:
        before, random_state = snapshot(), RandomState.capture(incoming.device)
        result = attention(*args, **kwargs)
        if any(before.changes()) or random_state != RandomState.capture(incoming.device):
            retry.refusals.append(
                f"The attention function {describe(attention)} keeps state or draws random numbers, but each "
                "GPU calls it for other heads; bypass its node."
            )
        return result

    return guarded


@contextmanager
def _with_guarded_override(options: dict[str, Any], guard: Callable[[Function], Function]) -> Iterator[None]:
    override = options.get(OVERRIDE)
    if override:
        options[OVERRIDE] = guard(override)
    try:
        yield
    finally:
        if override:
            options[OVERRIDE] = override
