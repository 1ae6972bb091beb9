"""Run the forwards of a model that ComfyUI holds in the workers, by copy and restore."""

import contextlib
import itertools
import logging
import pickle
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.models.cfg_policy import CfgPolicy
from wan_sp.models.torch_settings import TorchSettings
from wan_sp.nodes import families
from wan_sp.nodes.comfy import compat as comfy_compat
from wan_sp.nodes.common import usage, watched
from wan_sp.nodes.common.arguments import latents_among, options_among
from wan_sp.nodes.common.weights.loading import Loader, sample_weights
from wan_sp.nodes.common.weights.patches import patches_of, version_of
from wan_sp.nodes.host import compiling, next_model, plugins, preflight, workers
from wan_sp.nodes.host.settings import CFG_PARALLEL, FP8_MATMUL, Settings
from wan_sp.nodes.host.status import Status
from wan_sp.nodes.mirror.baseline import Baseline
from wan_sp.nodes.mirror.caller import Outgoing
from wan_sp.nodes.mirror.pickling import Policy
from wan_sp.nodes.mirror.stand_ins import describe
from wan_sp.nodes.mirror.state import RandomState, set_attributes
from wan_sp.nodes.mirror.tensors import TensorRegistry
from wan_sp.nodes.worker import runner
from wan_sp.nodes.worker import start as worker_start
from wan_sp.nodes.worker.activations import Load
from wan_sp.nodes.worker.split.splitter import SplitOptions
from wan_sp.sp_backend.errors import UnsupportedError, WanSPError
from wan_sp.sp_backend.memory import evict_where_short
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.pool.pool import Job, RemoteHandle, Session
from wan_sp.sp_backend.torch_internals import tree_map, tree_map_only
from wan_sp.weights.fingerprint import fingerprint_of
from wan_sp.weights.head_start import ReadAhead

logger = logging.getLogger(__name__)

_MOST_QUESTIONS = 24
"""How often one forward may start again, each time because it needed something more from this process."""
_LEAST_SPLIT_SHARE = 0.5
"""With less of its work split, a model gains at most a third from a second GPU, before its exchanges."""
_PROGRESS_SECONDS = 1.0
"""The least time between two readings of the ranks' figures during a run."""
_AMONG_THE_BLOCKS = ("patches", "patches_replace")


@dataclass
class _Held:
    """What one set of workers holds of the model."""

    workers: object
    layers: Baseline
    code: Baseline
    fresh: runner.Fresh
    patch_tensors: TensorRegistry = field(default_factory=TensorRegistry)
    patches: Hashable = None


@dataclass
class _Run:
    """One run of a sampler. What patches leave in the workers lasts as long."""

    session: Session
    tensors: TensorRegistry
    policy: Policy
    cfg_policy: CfgPolicy
    status: Status
    choices: tuple[str, ...] = ()
    """What is in use, the placement first. It is empty until the weights are placed."""
    gathers: dict[str, int] = field(default_factory=dict)
    notes: Sequence[str] = ()
    division: Sequence[str] = ()
    """What the first forward has shown of a model of no known family."""
    has_run: bool = False
    has_looked_ahead: bool = False
    next_progress: float = 0.0
    """When the ranks' figures are next due, by `time.monotonic`."""
    reader: ReadAhead | None = None
    """Of the next model's file, if that model's nodes have yet to run."""


class Engine:
    """One model in one pool. ComfyUI may keep it for long, so it loads when used, and can be dropped."""

    def __init__(
        self, layers: Mapping[Hashable, nn.Module], loader: Loader, devices: Sequence[torch.device]
    ) -> None:
        """`layers` are the model's own, without any node's patches."""
        self.pool = workers.pool_on(devices)
        self._layers, self._loader, self._family = layers, loader, families.family_of(layers[""])
        self._fingerprint = fingerprint_of(loader.files)
        self._handle: RemoteHandle | None = None
        self._held: _Held | None = None
        self._run: _Run | None = None

    @property
    def is_running(self) -> bool:
        return self._run is not None

    def forward(self, patcher: Any, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a method of the model in the workers, with the patches and settings of `patcher`."""
        with workers.serving(self.pool):
            run = self._run or self._begin_run(patcher)
            with run.session.resumed():
                self._send_patches(patcher)
                if run.has_run and not run.has_looked_ahead:  # The first forward has shown what it needs.
                    run.has_looked_ahead = True
                    self._look_ahead(run)
                result = self._call(patcher, run, method, args, kwargs)
                self._show_progress(run)
                return result

    def end_run(self) -> None:
        """Bring back what patches have left in the workers, and free it there."""
        if run := self._run:
            try:
                with contextlib.suppress(WanSPError):  # The workers have failed, which has been reported.
                    run.tensors.bring_all_back()
                    self._report(run)
            finally:
                self._run = None
                if run.reader:
                    run.reader.stop()
                run.tensors.abandon()
                run.session.close()

    def unload(self) -> None:
        """Free its memory on every device. The workers stay, and it comes back when it is used."""
        workers.free(self._handle, runner.unload)

    def empty_cache(self) -> None:
        """Free all but its weights."""
        workers.free(self._handle, runner.empty_cache)

    def close(self) -> None:
        self.end_run()
        handle, self._handle, self._held = self._handle, None, None
        if handle:
            handle.close()

    def _submit(self, job: Job, *args: Any, local: bool = True) -> list[Any]:
        assert self._handle is not None
        return self._handle.submit(job, *args, local=local).result()

    # Once for each run.

    def _begin_run(self, patcher: Any) -> _Run:
        settings, status = patcher.settings, patcher.status
        preflight.refuse_all(compiling.refusals(patcher.compile_request))
        if not (self._handle and self._handle.is_held):
            with workers.starting(self.pool, status):
                status.show("Loading the model...")
                self._open()
        session = self.pool.session()
        with contextlib.ExitStack() as on_failure, session.resumed():
            on_failure.callback(session.close)
            if self._held is None or self._held.workers is not session.workers:
                fresh: runner.Fresh = self._submit(runner.fresh)[0]
                code = watched.code_of({path[0] for path in fresh.code})  # type: ignore[index]
                layers = Baseline(self._layers, fresh.layers, watched.is_layer_state)
                self._held = _Held(
                    session.workers, layers, Baseline(code, fresh.code, watched.is_code_state), fresh
                )
            self._check_weights(self._held)
            policy = CfgPolicy(CFG_PARALLEL[settings.cfg_parallel], self.pool.speeds(settings.speeds))
            on_failure.pop_all()
        tensors = TensorRegistry(partial(self._fetch, session))
        self._run = _Run(session, tensors, plugins.policy(), policy, status)
        return self._run

    def _open(self) -> None:
        if self._handle is None or not self._handle.is_open:
            self._handle = RemoteHandle(self.pool, worker_start.load, self._recipe())
            self._held = None

    def _look_ahead(self, run: _Run) -> None:
        """Give the model of the prompt's next sampler a head start."""
        assert self._handle is not None
        patcher, file = next_model.find()
        if file:
            run.reader = ReadAhead([file])
        elif patcher is not None and patcher.pool is self.pool and patcher.engine is not self:
            with contextlib.suppress(WanSPError):  # Its own sampler raises it again.
                patcher.engine._open()
                patcher.engine._submit(
                    runner.get_head_start, self._handle.key, patcher.settings.weight_placement
                )

    def _show_progress(self, run: _Run) -> None:
        """Say how the GPUs have spent the run so far. They are idle between forwards, so none is held up."""
        if time.monotonic() >= run.next_progress:
            figures = usage.figures(self.pool.devices, self._submit(runner.usage))
            run.status.show(run.status.in_use(*run.choices), *figures, "Sampling...")
            run.next_progress = time.monotonic() + _PROGRESS_SECONDS

    def _report(self, run: _Run) -> None:
        """Say how the GPUs have spent the run."""
        if run.has_run and not comfy_compat.is_cancelled():
            with run.session.resumed():
                usages = self._submit(runner.usage)
            devices = self.pool.devices
            hints = usage.hints(devices, usages, run.choices[0], run.gathers)
            notes = (f"{note}." for note in (*run.division, *run.notes))
            run.status.say(run.status.in_use(*run.choices), *usage.figures(devices, usages), *hints, *notes)

    def _recipe(self) -> worker_start.Recipe:
        loader = Outgoing(self._loader, plugins.policy(), TensorRegistry(), comfy_compat.model_device())
        tensors = {key: payload for payloads, _ in loader.updates() for key, payload in payloads.items()}
        files = self._loader.files, self._fingerprint
        flags = pickle.dumps(comfy_compat.flags())
        return worker_start.Recipe(flags, loader.body, tensors, *files, comfy_compat.reserved_bytes())

    def _check_weights(self, held: _Held) -> None:
        now = sample_weights(watched.layers_in_forward(self._layers))
        for name in (name for name, sample in held.fresh.weights.items() if now.get(name, sample) != sample):
            raise UnsupportedError(
                f"The weight {name!r} is not the one in the model's file, which the workers read: a node has "
                "edited it in place, or the file has changed; bypass that node, and load the model again."
            )

    def _fetch(self, session: Session, key: int) -> Tensor:
        with session.resumed():
            return self._submit(runner.fetch, key, local=False)[0]

    # Once for each forward.

    def _send_patches(self, patcher: Any) -> None:
        """Send the weight patches if they have changed. A LoRA's tensors go once, at any strength."""
        held, version = self._held, version_of(patcher)
        assert held is not None
        if held.patches != version:
            held.patches = None  # If the wait is cancelled, the workers make the change all the same.
            patches = Outgoing(patches_of(patcher), plugins.policy(), held.patch_tensors, None, self._layers)
            self._send(runner.receive_patches, patches)
            self._submit(runner.set_patches, patches.body)
            held.patches = version

    def _send(self, job: Job, outgoing: Outgoing) -> None:
        """Send the tensors that the workers lack, with at most two messages' copies in memory."""
        assert self._handle is not None
        earlier = None
        for update in outgoing.updates():
            sent = self._handle.submit(job, *update, local=True)
            if earlier:
                earlier.result()
            earlier = sent

    def _call(self, patcher: Any, run: _Run, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        held, device = self._held, latents_among(args).device
        assert held is not None
        options = options_among(args, kwargs)
        unsent = {
            id(x): "ComfyUI's wrappers or callbacks" for x in comfy_compat.for_the_sampler(options, method)
        }
        answers, suspects = list[Any](), "A patch"
        for _ in range(_MOST_QUESTIONS):
            call = runner.Call(
                method, args, kwargs, options, held.layers.deltas(), held.code.deltas(), answers
            )
            plan = self._plan(patcher, held, run, call)
            outgoing = Outgoing(call, run.policy, run.tensors, device, self._layers, unsent)
            self._send(runner.receive, outgoing)
            outcomes: list[runner.Outcome] = self._submit(runner.forward, outgoing.body, plan, local=False)
            if all(outcome.should_repeat for outcome in outcomes):
                continue
            with plugins.named_by_pack():
                if refusals := [each for outcome in outcomes for each in outcome.refusals]:
                    preflight.refuse_all(refusals)
                reply = outcomes[0].reply
                assert reply is not None
                if not reply.is_question:
                    if outcomes[0].split_share is not None:
                        _check_division(run, type(patcher.model).__name__, outcomes[0].split_share)
                    self._restore(held, device, *outgoing.read(reply))
                    run.gathers |= {plugins.by_pack(cause): n for cause, n in outcomes[0].gathers.items()}
                    run.notes, run.has_run = outcomes[0].notes, True
                    return _joined([outcome.outputs for outcome in outcomes], plan, device)
            answers, suspects = [*answers, *outgoing.answer(reply)], reply.suspects
        with plugins.named_by_pack():
            raise UnsupportedError(
                f"{suspects} keeps calling on ComfyUI's process from inside the model; bypass its node."
            )

    def _restore(self, held: _Held, device: torch.device, layers: Any, code: Any, state: RandomState) -> None:
        for baseline, deltas in ((held.layers, layers), (held.code, code)):
            for key in deltas.keys() & baseline.namespaces.keys():
                set_attributes(baseline.namespaces[key], deltas[key])
        state.apply(device)

    def _plan(self, patcher: Any, held: _Held, run: _Run, call: runner.Call) -> runner.Plan:
        settings: Settings = patcher.settings
        x, speeds = latents_among(call.args), self.pool.speeds(settings.speeds)
        is_patched = any(watched.layers_with_patched_code(call.layers, call.code, held.fresh.own_modules))
        is_patched |= any(call.options.get(key) for key in _AMONG_THE_BLOCKS)
        is_known = self._family is not families.OTHER
        may_overlap = is_known and not is_patched  # An attention override is given no layer.
        is_patched |= bool(call.options.get(runner.OVERRIDE))
        # State that the model keeps among its options, as Animate 2 does its cache, is of the whole batch.
        is_patched |= any(
            type(each).__module__.startswith(watched.MODEL_CODE) for each in call.options.values()
        )
        is_one_video = len(x) == len(call.options.get("cond_or_uncond", ()))
        may_part = {"videos": True, "passes": is_one_video, "nothing": False}[self._family.independent]
        is_by_video = may_part and call.method != "forward" and not is_patched
        tokens = self._family.tokens(call.kwargs) or families.token_counts(self._layers[""], x.shape)[1]
        load = Load(tokens * (1 if is_by_video else len(x)), x.dtype)
        where = speeds, settings.weight_placement

        def fits() -> bool:
            self._make_room(Load(2 * tokens, x.dtype), *where)  # Each rank has twice the tokens.
            return all(self._submit(runner.fits_cfg_parallel, load, *where))

        is_guided = len(x) % 2 == 0
        is_cfg_parallel = is_guided and is_by_video and run.cfg_policy.allows(None, fits, key=x.shape)
        compile_options = patcher.compile_request and compiling.options_for(patcher.compile_request)
        counts_work = not (is_known or run.has_run)
        plan = runner.Plan(
            speeds,
            settings.weight_placement,
            FP8_MATMUL[settings.fp8_matmul],
            SplitOptions(settings.fp8_exchange, settings.attention_backend, compile_options, counts_work),
            TorchSettings.capture(x.device),
            RandomState.capture(x.device),
            is_by_video,
            is_cfg_parallel,
            load,
            may_overlap,
        )
        if not run.choices:
            run.status.show("Loading the weights...")
            self._make_room(load, *where)
            placement = self._submit(runner.place, plan, local=False)[0]
            run.choices = placement, _attention(settings, call.options), *["CFG parallel"] * is_cfg_parallel
            run.status.show(run.status.in_use(*run.choices), *usage.first_step(self.pool.devices))
            if is_guided and not is_by_video and run.cfg_policy.is_forced:
                logger.info(
                    "wan-sp: the model or a patch may need both passes at once, so all GPUs share each."
                )
        return plan

    def _make_room(self, load: Load, speeds: Speeds, placement: str) -> None:
        """Evict ComfyUI's own models from each GPU on which a rank is short of memory."""
        evict_where_short(
            workers.comfyuis_models(self.pool),
            self.pool.devices,
            lambda: self._submit(runner.lacks_memory, load, speeds, placement),
        )


def _check_division(run: _Run, model: str, split_share: float) -> None:
    """Refuse a model of no known family unless most of its work was split. Either way its node says so."""
    if split_share < _LEAST_SPLIT_SHARE:
        message = (
            f"Only {split_share:.0%} of this {model} model's work divides among the GPUs, at this size; "
            "bypass Use All GPUs."
        )
        run.status.show(message)
        raise UnsupportedError(message)
    run.division = [f"{model} is of no family that wan-sp knows, but {split_share:.0%} of its work is split"]


def _attention(settings: Settings, options: Mapping[str, Any]) -> str:
    """Name the attention kernel that a forward uses, as in "sage"."""
    if override := options.get(runner.OVERRIDE):
        return "sage" if "sage" in describe(override).partition(" ")[0].lower() else "a node's attention"
    name = settings.attention_backend
    return comfy_compat.attention_name() if name == "auto" else name


def _joined(by_rank: Sequence[Sequence[Any]], plan: runner.Plan, device: torch.device) -> Any:
    """Join the leaders' outputs. Under CFG parallel the two have taken the batch's videos in turn."""
    outputs = list(itertools.chain(*zip(*filter(None, by_rank), strict=True)))
    joined = tree_map(lambda *parts: torch.cat(parts), *outputs) if len(outputs) > 1 else outputs[0]
    return tree_map_only(Tensor, lambda x: x.to(device), joined)
