"""Record what a run was trained from, so that old weights never pass for the result of new inputs."""

import warnings
from collections.abc import Sequence
from typing import Any

from wan_sp.sp_backend.errors import InputError
from wan_sp.training.checkpoint import CheckpointState
from wan_sp.training.output_folder import export_path
from wan_sp.training.run_spec import RunSpec
from wan_sp.training.survey import SurveyedClip

_NAMED = 3
"""How many changed files a message names."""


def describe_inputs(spec: RunSpec, clips: Sequence[SurveyedClip]) -> dict[str, Any]:
    """Return the digests of the clips and weights. Clips are named from the data's folder, which may move."""
    data = spec.config.data
    root = data if data.is_dir() else data.parent
    names = (x.file.relative_to(root) if x.file.is_relative_to(root) else x.file for x in clips)
    return {
        "clips": {name.as_posix(): clip.digest for name, clip in zip(names, clips, strict=True)},
        "weights": spec.weights,
    }


def check_changes(spec: RunSpec, old: CheckpointState, new: CheckpointState) -> None:
    """Refuse to resume from `old` if a file was replaced under its name, or if a finished run has changed.

    `new` is the same step with today's settings and inputs.
    """
    config = spec.config
    key = "init_lora" if config.method == "lora" else "transformer"
    elsewhere = f"choose another output, and to build on this run, give its result as {key}"
    if replaced := _replaced(old, new):
        more = len(replaced) - _NAMED
        names = ", ".join(replaced[:_NAMED]) + f" and {more} more" * (more > 0)
        raise InputError(
            f"The content of {names} has changed since the run in {str(config.output)!r} was trained on it, "
            f"to step {old.step}; put back what was there, or {elsewhere}."
        )
    if old.step == config.steps and (changed := _changed(old, new, is_finished=True)):
        raise InputError(
            f"The run in {str(config.output)!r} has finished, with another {' and '.join(changed)}, so "
            f"{export_path(spec).name} would not show the change; raise "
            f"{'epochs' if config.epochs else 'steps'} to go on from it, or choose another output."
        )


def warn_of_changes(old: CheckpointState, new: CheckpointState) -> None:
    if changed := _changed(old, new, is_finished=False):
        warnings.warn(
            f"The run goes on from step {old.step} with another {' and '.join(changed)} than before, "
            "so its curve may part from what it would have been.",
            stacklevel=1,
        )


def _replaced(old: CheckpointState, new: CheckpointState) -> list[str]:
    """List the clips and weights that have their old name and another content."""
    if not (old.inputs and new.inputs):
        return []
    weights, clips = old.inputs["weights"], old.inputs["clips"]
    return [
        f"the {part} {x['name']!r}"
        for part, x in new.inputs["weights"].items()
        if part in weights and weights[part]["name"] == x["name"] and weights[part]["digest"] != x["digest"]
    ] + [repr(name) for name, x in new.inputs["clips"].items() if clips.get(name, x) != x]


def _changed(old: CheckpointState, new: CheckpointState, is_finished: bool) -> list[str]:
    """List the settings that differ. A run may be exported on any ranks, and at any step."""
    before, now = _comparable(old, bool(old.inputs)), _comparable(new, bool(old.inputs))
    ignored = {"replicas", "steps"} if is_finished else set()
    if is_finished and _clips_per_step(before) == _clips_per_step(now):
        ignored |= {"batch_size", "accumulation"}
    return [name for name, x in now.items() if name not in ignored and before.get(name, x) != x]


def _comparable(state: CheckpointState, by_content: bool) -> dict[str, Any]:
    if not (by_content and state.inputs):
        return state.settings
    return state.settings | {
        "model": {part: x["digest"] for part, x in state.inputs["weights"].items()},
        "data": [state.settings["data"], *state.inputs["clips"].values()],
    }


def _clips_per_step(settings: dict[str, Any]) -> int:
    return settings["batch_size"] * settings["accumulation"] * settings.get("replicas", 1)
