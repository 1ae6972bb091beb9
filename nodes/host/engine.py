"""Run the forwards of a model that ComfyUI holds in the workers, by copy and restore."""

import contextlib
import itertools
import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from wan_sp.nodes import families
from wan_sp.nodes.comfy import attention as comfy_attention
from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.comfy.forward import for_the_sampler, latents_among, options_among
from wan_sp.nodes.common.weights.loading import Loader
from wan_sp.nodes.host import compiling, next_model, next_vae, plugins, preflight, workers
from wan_sp.nodes.host.planning import plan_forward
from wan_sp.nodes.host.remote_model import RemoteModel
from wan_sp.nodes.host.run_report import RunReport
from wan_sp.nodes.host.settings import CFG_PARALLEL
from wan_sp.nodes.host.whole_weights import WholeWeights
from wan_sp.nodes.host.worker_baseline import WorkerBaseline
from wan_sp.nodes.mirror.caller import Outgoing
from wan_sp.nodes.mirror.policy import Policy
from wan_sp.nodes.mirror.state import RandomState
from wan_sp.nodes.mirror.tensors import TensorRegistry
from wan_sp.nodes.protocol import Call, Outcome, PayingRanks, Plan, Runner
from wan_sp.sp_backend.cfg_policy import CfgPolicy
from wan_sp.sp_backend.errors import UnsupportedError, WanSPError
from wan_sp.sp_backend.memory import evict_where_short
from wan_sp.sp_backend.pool.pool import Session
from wan_sp.sp_backend.torch_internals import has_global_interceptors, tree_map, tree_map_only
from wan_sp.sp_backend.torch_settings import TorchSettings
from wan_sp.weights.fingerprint import fingerprint_of, total_bytes
from wan_sp.weights.read_ahead import ReadAhead

if TYPE_CHECKING:
    from wan_sp.nodes.host.model import ParallelPatcher

logger = logging.getLogger(__name__)

MAX_FORWARD_ATTEMPTS = 24
"""How often one forward may start, each time because it needed something more from this process."""


@dataclass
class _Run:
    """One run of a sampler. What patches leave in the workers lasts as long."""

    model: RemoteModel
    baseline: WorkerBaseline
    session: Session
    tensors: TensorRegistry
    policy: Policy
    cfg_policy: CfgPolicy
    report: RunReport
    share: float
    has_chosen_ranks: bool = False
    fewer_ranks: PayingRanks | None = None
    """Those that work, if not all do. It holds for the run, since patches may keep state in them."""
    is_placed: bool = False
    has_run: bool = False
    has_looked_ahead: bool = False
    reader: ReadAhead | None = None
    """Of the next model's file, if the workers have yet to read it."""


class Engine:
    """One model in one pool. ComfyUI may keep it for long, so it loads when used, and can be dropped."""

    def __init__(
        self, layers: Mapping[Hashable, nn.Module], loader: Loader, devices: Sequence[torch.device]
    ) -> None:
        """`layers` are the model's own, without any node's patches."""
        self.pool = workers.pool_on(devices)
        self._layers, self._loader, self._fingerprint = layers, loader, fingerprint_of(loader.files)
        self._model: RemoteModel | None = None
        self._baseline: WorkerBaseline | None = None
        self._run: _Run | None = None
        self._whole_weights = WholeWeights(layers, loader)
        self.file_bytes = total_bytes(loader.files)
        self.is_loaded = False
        """Whether the workers may have weights of it on their devices."""

    def forward(
        self, patcher: "ParallelPatcher", method: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Call a method of the model in the workers, with the patches and settings of `patcher`.

        Raises:
            UnsupportedError: It cannot be split. Nothing has changed here then.
        """
        if torch.is_grad_enabled() and latents_among(args).requires_grad:
            raise UnsupportedError("The workers do not train.")
        if has_global_interceptors():
            raise UnsupportedError("A node has given all of torch a hook or a mode.")
        with workers.serving(self.pool):
            run = self._run or self._begin_run(patcher)
            with run.session.resumed():
                if run.has_run and not run.has_looked_ahead:  # This model's own file has been read.
                    run.has_looked_ahead = True
                    self._look_ahead(run)
                result = self._call(patcher, run, method, args, kwargs)
                if run.report.is_progress_due:  # The GPUs are idle between forwards, so none is held up.
                    run.report.show_progress(run.model.call(Runner.usage))
                return result

    def is_patched(self, patcher: "ParallelPatcher") -> bool:
        """Whether a node has given the model's layers, or their modules, other code."""
        with contextlib.suppress(UnsupportedError), workers.serving(self.pool):  # The forward will say why.
            return (self._run or self._begin_run(patcher)).baseline.has_patched_code()
        return True

    def bytes_on(self, device: torch.device) -> int:
        """Return the memory that the workers have taken on a GPU."""
        if device.type != "cuda" or self._run is None:
            return 0
        with self._run.session.resumed():
            sizes = self._run.model.call(Runner.reserved_bytes)
        return sum(size for size, own in zip(sizes, self.pool.devices, strict=True) if own == device)

    def end_run(self, reports: bool = True) -> None:
        """Bring back what patches have left in the workers, and free it there."""
        if (run := self._run) is None:
            return
        try:
            with contextlib.suppress(WanSPError):  # The workers have failed, which has been reported.
                run.tensors.bring_all_back()
                if reports and run.has_run and not comfy_server.is_cancelled():
                    with run.session.resumed():
                        run.report.end(run.model.call(Runner.usage))
        finally:
            self._run = None
            if run.reader:
                run.reader.stop()
            run.tensors.abandon()
            run.session.close()

    def unload(self) -> None:
        """Free its memory on every device. The workers stay, and it comes back when it is used."""
        self.is_loaded = False
        if model := self._model:
            model.free(Runner.unload)

    def give_up(self, size: int, device: torch.device) -> None:
        """Free this many bytes on one device, block by block. They come back during the next forward."""
        ranks = [rank for rank, each in enumerate(self.pool.devices) if each == device]
        if ranks and (model := self._model):
            model.free(Runner.give_up, -(-size // len(ranks)), ranks)

    def empty_cache(self) -> None:
        """Free all but its weights."""
        if model := self._model:
            model.free(Runner.empty_cache)

    def close(self, reports: bool = True) -> None:
        self.end_run(reports)
        self.is_loaded = False
        model, self._model, self._baseline = self._model, None, None
        if model:
            model.close()

    # Once for each run.

    def _begin_run(self, patcher: "ParallelPatcher") -> _Run:
        settings, status = patcher.settings, patcher.status
        preflight.refuse_all(compiling.refusals(patcher.compile_request))
        if (model := self._model) is None or not model.is_held:
            with workers.starting(self.pool, status):
                status.show("Loading the model...")
                model = self._open()
        session = self.pool.session()
        with contextlib.ExitStack() as on_failure, session.resumed():
            on_failure.callback(session.close)
            self._whole_weights.begin(patcher)  # Beside the workers' loading.
            if (baseline := self._baseline) is None or baseline.workers is not session.workers:
                baseline = self._baseline = WorkerBaseline(model, session.workers, self._layers)
            baseline.check_weights()
            cfg_policy = CfgPolicy(CFG_PARALLEL[settings.cfg_parallel], self.pool.speeds(settings.speeds))
            on_failure.pop_all()
        tensors = TensorRegistry(partial(_fetch, model, session))
        report = RunReport(status, self.pool.devices)
        share = next_model.share_of(self._loader.files)
        self._run = _Run(model, baseline, session, tensors, plugins.policy(), cfg_policy, report, share)
        return self._run

    def _open(self) -> RemoteModel:
        if self._model is None or not self._model.is_open:
            self._model, self._baseline = RemoteModel(self.pool, self._loader, self._fingerprint), None
        return self._model

    def _place(self, patcher: "ParallelPatcher", run: _Run, call: Call, plan: Plan) -> None:
        """Place the weights before the first forward, and say what is in use."""
        patcher.status.show("Loading the weights...")
        self._make_room(run, plan)
        settings = TorchSettings.capture(latents_among(call.args).device)
        self.is_loaded = True
        divisions = filter(None, run.model.call(Runner.place, plan, settings))
        division = min(divisions, key=lambda each: each.resident)
        run.is_placed = True
        attention = comfy_attention.name_in_use(plan.split.attention, call.options, self._layers.values())
        run.report.begin(division, attention, plan.is_cfg_parallel, run.fewer_ranks)
        if plan.is_guided and not plan.is_by_video and run.cfg_policy.is_forced:
            logger.info("wan-sp: the model or a patch may need both passes at once, so all GPUs share each.")

    def _make_room(self, run: _Run, plan: Plan) -> None:
        """Evict ComfyUI's own models from each GPU on which a rank is short of memory."""
        lacks_memory = partial(run.model.call, Runner.lacks_memory, plan)
        evict_where_short(workers.comfyuis_models(self.pool), self.pool.devices, lacks_memory)

    def _look_ahead(self, run: _Run) -> None:
        """Read the file of the prompt's next model into the system's cache, or else load the VAE."""
        following, file = next_model.find()
        if file:
            run.reader = ReadAhead([file])
        elif following is None:
            next_vae.give_head_start(self.pool)
        elif not following.engine.is_loaded:
            run.reader = ReadAhead(following.engine._loader.files)

    # Once for each forward.

    def _call(
        self, patcher: "ParallelPatcher", run: _Run, method: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Run the forward, again each time that a patch ends it with a question, and apply its changes."""
        baseline, device, options = run.baseline, latents_among(args).device, options_among(args, kwargs)
        unsent = {id(x): "ComfyUI's wrappers or callbacks" for x in for_the_sampler(options, method)}
        answers, suspects = list[Any](), "A patch"
        if not run.has_run:
            baseline.search_libraries()
        for _ in range(MAX_FORWARD_ATTEMPTS):
            call = baseline.call_of(method, args, kwargs, answers)
            baseline.send_patches(patcher, call.other_code)
            plan = self._plan(patcher, run, call)
            torch_state = TorchSettings.capture(device), RandomState.capture(device)
            if not run.is_placed:
                self._place(patcher, run, call, plan)
            outgoing = Outgoing(call, run.policy, run.tensors, device, baseline.shared_with(call), unsent)
            by_rank = run.model.call_with(outgoing, Runner.receive, Runner.run, plan, *torch_state)
            outcomes = by_rank[: plan.ranks]  # The others have rested.
            with contextlib.ExitStack() as unless_taken:
                unless_taken.callback(run.model.call, Runner.roll_back)
                if all(outcome.should_repeat for outcome in outcomes):
                    continue
                if not run.has_run:
                    self._whole_weights.check()
                if refusals := [each for outcome in outcomes for each in outcome.refusals]:
                    raise UnsupportedError("\n".join(dict.fromkeys(refusals)))
                reply = outcomes[0].reply
                assert reply is not None
                if not reply.is_question:
                    run.report.name_kernels([outcome.kernels for outcome in outcomes])
                    run.report.add(outcomes[0], *_check_unknown_model(patcher, outcomes[0], run))
                    baseline.restore(changes := outgoing.read(reply))
                    unless_taken.pop_all()
                    changes.random_state.apply(device)
                    run.has_run = True
                    return _joined([outcome.outputs for outcome in outcomes], device)
            answers, suspects = [*answers, *outgoing.answer(reply)], reply.suspects
        raise UnsupportedError(f"{suspects} keeps calling on ComfyUI's process from inside the model.")

    def _plan(self, patcher: "ParallelPatcher", run: _Run, call: Call) -> Plan:
        """Plan a forward: with CFG parallel if the policy and the memory allow, or on the ranks that pay."""
        settings, own_modules = patcher.settings, run.baseline.own_modules
        speeds = self.pool.speeds(settings.speeds)
        plan = plan_forward(self._layers[""], own_modules, call, settings, patcher.compile_request, speeds)
        plan = plan._replace(share=run.share)

        def fits() -> bool:
            on_half_of_the_ranks = plan.load._replace(tokens=2 * plan.load.tokens)
            self._make_room(run, plan._replace(load=on_half_of_the_ranks))
            return all(run.model.call(Runner.fits_cfg_parallel, plan))

        shape = latents_among(call.args).shape
        is_cfg_parallel = plan.is_guided and plan.is_by_video and run.cfg_policy.allows(fits, shape)
        if not run.has_chosen_ranks and not (is_cfg_parallel or settings.sp_degree):
            run.fewer_ranks = run.model.call(Runner.paying_ranks, plan)[0]
        run.has_chosen_ranks = True
        if run.fewer_ranks and not is_cfg_parallel:
            return plan._replace(ranks=run.fewer_ranks.ranks)
        return plan._replace(is_cfg_parallel=is_cfg_parallel)


def _fetch(model: RemoteModel, session: Session, key: int) -> Tensor:
    with session.resumed():
        values = model.call(Runner.fetch, key)[0]
    assert values is not None
    return values


def _check_unknown_model(patcher: "ParallelPatcher", outcome: Outcome, run: _Run) -> list[str]:
    """Refuse a model of no known family if its first forward was not split. Return what to say of it."""
    if families.family_of(patcher.model.diffusion_model) is not families.OTHER:
        return []
    name = type(patcher.model).__name__
    if outcome.stayed_whole and not run.has_run:
        message = f"The blocks of this {name} model gather all the tokens on every GPU, at this size."
        raise UnsupportedError(message)
    return [f"{name} is of no family that wan-sp knows, but its work is split"]


def _joined(by_rank: Sequence[Sequence[Any]], device: torch.device) -> Any:
    """Join the leaders' outputs. Under CFG parallel the two have taken the batch's videos in turn."""
    outputs = list(itertools.chain(*zip(*filter(None, by_rank), strict=True)))
    joined = tree_map(lambda *parts: torch.cat(parts), *outputs) if len(outputs) > 1 else outputs[0]
    return tree_map_only(Tensor, lambda x: x.to(device), joined)
