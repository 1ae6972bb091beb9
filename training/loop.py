"""The training loop, from its checks to its export."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NoReturn

import filelock
from safetensors import SafetensorError
from tqdm import tqdm

from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.launch.stopping import StopRequest
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.out_of_memory import out_of_memory
from wan_sp.sp_backend.tempdir import ScratchDir
from wan_sp.training.checkpoint import Checkpoints
from wan_sp.training.config import TrainingConfig
from wan_sp.training.dataset import Dataset
from wan_sp.training.event_log import EventLog
from wan_sp.training.export import export
from wan_sp.training.failures import RunStopped, failing_together
from wan_sp.training.latent_cache import LatentCache
from wan_sp.training.loss import Example
from wan_sp.training.output_folder import begin_export, record_export
from wan_sp.training.plan import Plan
from wan_sp.training.provenance import warn_of_changes
from wan_sp.training.run_spec import RunSpec, cache_folder
from wan_sp.training.survey import warn_of_long_texts
from wan_sp.training.trainer import Trainer, compute_dtype
from wan_sp.training.validation import first_frame, write_samples

_LOCK_SECONDS = 10
"""How long to wait for the output's lock. The ranks of a run that was just killed take a moment to go."""
_REMEDIES = (
    "more ranks for each clip, sharding = 'full', a LoRA over an fp8 transformer, a smaller batch_size, "
    "or fewer or smaller frames"
)


def check(spec: RunSpec, mesh: Mesh, replicas: int) -> None:
    """Raise on every rank if anything is wrong with the data or the output. The ranks share the reading."""
    Plan.of(spec, mesh, replicas)
    first_frame(spec)


def train(spec: RunSpec, mesh: Mesh, say: Callable[[str], object] = lambda _: None) -> Path:
    """Train from the last checkpoint, and return the path of the export. Every rank calls this.

    The leader first has `say` tell what is trained on. Raises `RunStopped`, after a checkpoint, on Ctrl-C.
    """
    with out_of_memory(_REMEDIES), _own_folders(spec.config.output, cache_folder(spec.config), mesh):
        plan = Plan.of(spec, mesh, mesh.dp.size)
        spec, state = plan.spec, plan.state
        with failing_together(mesh):
            if mesh.is_leader:
                say("\n".join(plan.summary))
                if state.step == spec.config.steps:
                    say(f"The run has finished already, at step {state.step}, so nothing is trained")
                elif state.step:
                    warn_of_changes(state, plan.state_at(state.step))
                warn_of_long_texts(spec, plan.clips)
                record_export(spec)
        run = _Run(plan, mesh)
        with StopRequest(mesh.is_leader) as request:
            run.take_steps(request)
            return run.export()


class _Run:
    """The model and data of a run, at the step from which it starts."""

    def __init__(self, plan: Plan, mesh: Mesh) -> None:
        spec, config = plan.spec, plan.spec.config
        self._plan, self._spec, self._config, self._mesh = plan, spec, config, mesh
        cache = LatentCache(spec, plan.clips, mesh)
        cache.fill(compute_dtype(config, mesh.device))
        self._dataset, self._image = Dataset(plan, cache), first_frame(spec)
        self._embeddings = {x: cache.text(x) for x in ("", *config.sample_prompts)}
        base = spec.sources[spec.expert].read()
        self._trainer = Trainer(base, config, mesh, initial_lora=spec.initial_lora)
        self._checkpoints = Checkpoints(config.output)
        self._step = self._saved_step = plan.state.step
        if self._step:
            self._checkpoints.load(self._trainer, plan.state)

    def take_steps(self, request: StopRequest) -> None:
        config, mesh, trainer = self._config, self._mesh, self._trainer
        if self._step and self._is_due(config.sample_every):
            self._sample(request, only_missing=True)
        log = EventLog(config.output / "logs", self._step + 1) if mesh.is_leader else None
        shown = {"initial": self._step, "total": config.steps, "disable": not mesh.is_leader}
        with tqdm(desc="Training", unit="step", **shown) as bar:
            while self._step < config.steps:
                start, rate = time.perf_counter(), learning_rate(config, self._step + 1)
                loss = trainer.backward(self._spec.objective, self._next_batches(request))
                norm = trainer.update(rate)
                self._step += 1
                bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
                bar.update()
                if log:
                    seconds = time.perf_counter() - start
                    log.add(self._step, loss=loss, grad_norm=norm, learning_rate=rate, seconds=seconds)
                has_samples = bool(config.sample_prompts) and self._is_due(config.sample_every)
                # A checkpoint comes before the first sample, so that samples without one are another run's.
                if self._is_due(config.checkpoint_every) or (has_samples and not self._saved_step):
                    self._save()
                if has_samples:
                    self._sample(request, only_missing=False)

    def export(self) -> Path:
        mesh, spec = self._mesh, self._spec
        with failing_together(mesh):
            if mesh.is_leader:
                begin_export(spec)
        with failing_together(mesh):
            result = export(self._trainer, spec, self._config.output)
            if mesh.is_leader:
                record_export(spec)
        return result

    def _is_due(self, every: int) -> bool:
        return self._step % every == 0 or self._step == self._config.steps

    def _next_batches(self, request: StopRequest) -> list[list[Example]]:
        try:
            batches = self._dataset.batches_of_step(self._plan.state_at(self._step).position, self._mesh.dp)
        except (OSError, SafetensorError):
            batches = []
        self._check_stop(request, has_lost_cache=not batches)
        return batches

    def _sample(self, request: StopRequest, only_missing: bool) -> None:
        check_stop = partial(self._check_stop, request)
        check_stop()
        write_samples(
            self._trainer, self._spec, self._embeddings, self._image, self._step, only_missing, check_stop
        )

    def _save(self) -> None:
        trainer, spec = self._trainer, self._spec
        self._checkpoints.save(
            trainer,
            self._plan.state_at(self._step),
            lambda folder: export(trainer, spec, folder) if self._config.method == "lora" else None,
        )
        self._saved_step = self._step

    def _check_stop(self, request: StopRequest, has_lost_cache: bool = False) -> None:
        """Save a checkpoint and raise on every rank, if any got a signal or cannot read its examples."""
        own = request.signal_number, has_lost_cache
        numbers, lost = zip(*self._mesh.all_gather_object(own), strict=True)
        if any(numbers):
            self._stop("Training was interrupted", "run the same command to go on", 128 + max(numbers))
        if any(lost):
            cause = f"The cache {str(cache_folder(self._config))!r} was deleted or damaged during training"
            self._stop(cause, "run the same command, which encodes the data again and goes on", 1)

    def _stop(self, cause: str, remedy: str, status: int) -> NoReturn:
        if self._step > self._saved_step:
            self._save()
        kept = f"step {self._step} is saved" if self._step else "no step had been taken"
        raise RunStopped(f"{cause}, and {kept}; {remedy}.", status)


def learning_rate(config: TrainingConfig, step: int) -> float:
    """Return the learning rate at `step`, which counts from 1."""
    peak, warmup = config.learning_rate or 0.0, config.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (config.steps - warmup) if config.schedule == "cosine" else 0
    return peak * (1 + math.cos(math.pi * done)) / 2


@contextmanager
def _own_folders(output: Path, cache: Path, mesh: Mesh) -> Iterator[None]:
    """Keep other runs out of the output, and make sure that all ranks mean the same folders."""
    with ExitStack() as held:
        problem, marks = "", []
        try:
            for folder in (output, cache) if mesh.is_leader else ():
                folder.mkdir(parents=True, exist_ok=True)
                marks.append(held.enter_context(ScratchDir(folder)).name)
                if folder is output:
                    held.enter_context(filelock.FileLock(output / ".lock", timeout=_LOCK_SECONDS))
        except filelock.Timeout:
            problem = f"Another run is writing to {str(output)!r}; end that, or choose another output."
        except OSError as error:
            problem = f"{str(folder)!r} cannot be written ({error.strerror}); choose another output or cache."
        problem, marks = mesh.all_gather_object((problem, marks))[0]
        if problem:
            raise InputError(problem)
        for folder, mark in zip((output, cache), marks, strict=True):
            if not all(mesh.all_gather_object((folder / mark).exists())):
                raise InputError(
                    f"The hosts do not share {str(folder)!r}; put it on a disk that all of them see."
                )
        yield
