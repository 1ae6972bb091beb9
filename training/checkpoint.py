"""Save and load checkpoints, atomically. A run resumes from one on any number of ranks.

checkpoints/step-000100/state.json   the format, the step, the place in the data, the settings and inputs
                        tensors/     torch's distributed checkpoint of what is trained, and of AdamW
loras/step-000100.safetensors        the LoRA of a checkpoint that was pruned
"""

import json
import os
import pickle
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from wan_sp.sp_backend.distributed_checkpoint import load_tensors, save_tensors
from wan_sp.sp_backend.errors import InputError, UnsupportedError, WanSPError
from wan_sp.training.checkpoint_reader import SafeReader
from wan_sp.training.failures import failing_together
from wan_sp.training.trainer import Trainer

FORMAT = 1

_NAME = re.compile(r"step-(\d+)")
_UNFINISHED = ".unfinished"
_MOMENTS = ("exp_avg", "exp_avg_sq")
_FIXED = ("method", "lora_rank", "lora_alpha", "expert")
"""The settings that say what the tensors are."""
_IF_ABSENT = {"buckets": False, "init_lora": None, "skips_single_frames": False}
"""What the first release did, which recorded none of these."""


class CheckpointState(NamedTuple):
    step: int
    position: int
    """How many examples have been used."""
    settings: dict[str, Any]
    inputs: dict[str, Any] | None = None
    """The digests of the clips and weights. The first two releases recorded none."""


class Checkpoints:
    def __init__(self, output: Path) -> None:
        self._folder, self._loras = output / "checkpoints", output / "loras"

    def latest(self, settings: dict[str, Any]) -> CheckpointState:
        """Return the state from which a run with these settings resumes."""
        if not (found := self._all()):
            return CheckpointState(0, 0, settings)
        try:
            stored = json.loads((found[-1] / "state.json").read_bytes())
            if stored["format"] != FORMAT:
                raise UnsupportedError(f"{str(found[-1])!r} is of format {stored['format']}; upgrade wan-sp.")
            state = CheckpointState(
                stored["step"], stored["position"], stored["settings"], stored.get("inputs")
            )
            state = state._replace(settings=_IF_ABSENT | state.settings)
            SafeReader(found[-1] / "tensors")  # So that a bad index is refused before the long work.
        except (OSError, ValueError, KeyError, TypeError, pickle.UnpicklingError) as error:
            raise _damaged(found[-1], error) from error
        for name in _FIXED:
            if state.settings[name] != settings[name]:
                raise InputError(
                    f"{str(found[-1])!r} was trained with {name} = {state.settings[name]!r}, not "
                    f"{settings[name]!r}; set that again, or choose another output."
                )
        if settings["init_lora"] not in (None, state.settings["init_lora"]):
            raise InputError(
                f"{str(found[-1])!r} did not start from this init_lora; choose another output to start from "
                "it. To go on from the checkpoint, remove init_lora, and set lora_rank = "
                f"{state.settings['lora_rank']} and lora_alpha = {state.settings['lora_alpha']}."
            )
        return state

    def load(self, trainer: Trainer, state: CheckpointState) -> None:
        path, tensors = self._path(state.step), _tensors(trainer, state.step)
        with _failing_as(lambda error: _damaged(path, error)):
            load_tensors(tensors, SafeReader(path / "tensors"), trainer.mesh)

    def save(self, trainer: Trainer, state: CheckpointState, add: Callable[[Path], object]) -> None:
        """Save a checkpoint. Every rank calls this, and `add`, which may write more into its folder."""
        mesh, draft = trainer.mesh, self._folder / _UNFINISHED
        try:
            with failing_together(mesh), _failing_as(self._not_saved):
                if mesh.is_leader:
                    shutil.rmtree(draft, ignore_errors=True)
                    draft.mkdir(parents=True)
            with failing_together(mesh), _failing_as(self._not_saved):
                save_tensors(_tensors(trainer, state.step), draft / "tensors", mesh)
                add(draft)
                if mesh.is_leader:
                    self._commit(draft, state)
                    self._prune(trainer.config.keep_checkpoints)
        except WanSPError:
            if mesh.is_leader:  # It may be what fills the disk.
                shutil.rmtree(draft, ignore_errors=True)
            raise

    def loras_after(self, step: int) -> list[Path]:
        """List the kept LoRAs that a run from `step` on might replace."""
        found = ((x, _NAME.fullmatch(x.stem)) for x in self._loras.glob("step-*.safetensors"))
        return [file for file, name in found if name and int(name[1]) > step]

    def _commit(self, draft: Path, state: CheckpointState) -> None:
        (draft / "state.json").write_text(json.dumps({"format": FORMAT, **state._asdict()}, indent=2))
        _sync(*draft.iterdir(), draft)
        draft.rename(self._path(state.step))
        _sync(self._folder)

    def _prune(self, keep: int) -> None:
        """Remove all but the last `keep` checkpoints. Their LoRAs stay."""
        for old in self._all()[:-keep]:
            if old.is_symlink():  # Such as to another run's checkpoint, which is not ours to remove.
                old.unlink()
                continue
            if (lora := old / "lora.safetensors").exists():
                self._loras.mkdir(exist_ok=True)
                shutil.move(lora, self._loras / f"{old.name}.safetensors")
                _sync(self._loras)
            shutil.rmtree(old.rename(self._folder / _UNFINISHED))

    def _all(self) -> list[Path]:
        steps = {int(found[1]): x for x in self._folder.glob("step-*") if (found := _NAME.fullmatch(x.name))}
        return [steps[step] for step in sorted(steps)]

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:06d}"

    def _not_saved(self, error: object) -> WanSPError:
        return WanSPError(
            f"A checkpoint could not be saved in {str(self._folder)!r} ({error}); earlier ones are whole, "
            "so make room on the disk, and start again."
        )


def _tensors(trainer: Trainer, step: int) -> dict[str, Tensor]:
    """Return the weights and AdamW's moments by parameter name, a layout independent of ranks and torch."""
    tensors: dict[str, Tensor] = {}
    for name, parameter in trainer.trained.items():
        state = trainer.optimizer.state[parameter]
        if not state:
            state["step"] = torch.tensor(float(step), device="cpu")
            state |= {moment: torch.zeros_like(parameter) for moment in _MOMENTS}
        tensors |= {name: parameter.detach(), **{f"{name}/{moment}": state[moment] for moment in _MOMENTS}}
    return tensors


@contextmanager
def _failing_as(ours: Callable[[object], WanSPError]) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:  # It holds each rank's own, with its traceback.
        cause = next(iter(error.failures.values()))[0]
        is_refusal = isinstance(cause, pickle.UnpicklingError)  # torch's text advises loading it anyway.
        raise ours("a shard was refused: it is not plain tensors" if is_refusal else repr(cause)) from error
    except (OSError, pickle.UnpicklingError) as error:
        raise ours(error) from error


def _damaged(path: Path, error: object) -> InputError:
    return InputError(
        f"The checkpoint {str(path)!r} is damaged, or is for another model ({error}); "
        "move it away to go on from the one before, or choose another output."
    )


def _sync(*paths: Path) -> None:
    """Flush these paths to disk, so that a rename is never stored before the files that it names."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
