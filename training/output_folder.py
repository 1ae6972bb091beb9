"""Keep a run from overwriting anything in its `output` that it did not write itself.

`wan-sp-export.json` has the digest of each file that the run last exported, under "files". That is null
while an export is under way: a run that is killed then cannot know which of the two exports is there.
"""

import json
from pathlib import Path

from diffusers import DiffusionPipeline

from wan_sp.models.loading.digests import remembered_digest
from wan_sp.pipelines.causal import recipes
from wan_sp.sp_backend.atomic import atomic_write
from wan_sp.sp_backend.errors import InputError, WanSPError
from wan_sp.training.checkpoint import Checkpoints, CheckpointState
from wan_sp.training.run_spec import RunSpec
from wan_sp.weights.torch_files import split_key

FORMAT = 1

_RECORD = "wan-sp-export.json"
_WEIGHTS = "diffusion_pytorch_model*"


def export_path(spec: RunSpec) -> Path:
    return spec.config.output / ("lora.safetensors" if spec.config.method == "lora" else spec.expert)


def sample_path(spec: RunSpec, step: int, index: int) -> Path:
    return spec.config.output / "samples" / f"step-{step:06d}-{index}.mp4"


def check_output(spec: RunSpec, state: CheckpointState) -> None:
    """Raise `InputError` if a run that starts from `state` would replace what is not its own."""
    output, is_lora = spec.config.output, spec.config.method == "lora"
    _check_sources(spec)
    is_a_model = (output / DiffusionPipeline.config_name).exists() or any(output.glob(_WEIGHTS))
    if is_a_model and not state.step:
        raise InputError(f"The output {str(output)!r} is a model's folder; choose another, to keep that.")

    foreign = Checkpoints(output).loras_after(state.step) if is_lora else []
    if not state.step:
        foreign += _exported(spec) if is_lora else export_path(spec).glob("[!.]*")
        # A run has a checkpoint before its first sample.
        foreign += (output / "samples").glob("step-*.mp4") if spec.config.sample_prompts else ()
    elif (output / _RECORD).exists() or state.inputs or (is_a_model and not is_lora):
        foreign += _not_as_recorded(spec)
    # Otherwise the checkpoint is from a release that kept no record, and the export counts as its own.
    if foreign:
        raise _in_the_way(min(foreign))


def record_export(spec: RunSpec) -> None:
    """Note that the exported files, as they are now, are the run's own."""
    _write_record(spec, {_name(spec, file): remembered_digest(file) for file in _exported(spec)})


def begin_export(spec: RunSpec) -> None:
    """Raise if something was put in the export's place during training. Call `record_export` afterwards."""
    if foreign := _not_as_recorded(spec):
        raise _in_the_way(foreign[0])
    _write_record(spec, None)


def _check_sources(spec: RunSpec) -> None:
    """Refuse weights that lie where the run writes, or lead there through a link."""
    output = spec.config.output
    if (output / spec.expert).resolve() == (spec.folder / spec.expert).resolve():
        raise InputError(
            "The output is the folder of the model that is trained; choose another, to keep that."
        )
    written = [export_path(spec).resolve(), (output / "checkpoints").resolve()]
    for source in spec.sources.values():
        place = split_key(source.path)[0]
        reached = [place.resolve(), place.parent.resolve() / place.name]
        if any(path.is_relative_to(folder) for path in reached for folder in written):
            raise InputError(
                f"The base weights {str(place)!r} lie where this run writes its own; "
                "choose another output, to keep them."
            )


def _exported(spec: RunSpec) -> list[Path]:
    """List the files that an export would replace or remove."""
    path = export_path(spec)
    if spec.config.method == "lora":
        return [path] if path.exists() else []
    return sorted(file for pattern in (_WEIGHTS, "config.json", recipes.FILE) for file in path.glob(pattern))


def _not_as_recorded(spec: RunSpec) -> list[Path]:
    try:
        files = json.loads((spec.config.output / _RECORD).read_bytes())["files"]
        if files is None:
            return []
        files = dict(files)
    except (OSError, ValueError, KeyError, TypeError):
        files = {}
    return [x for x in _exported(spec) if files.get(_name(spec, x)) != remembered_digest(x)]


def _write_record(spec: RunSpec, files: dict[str, str] | None) -> None:
    output = spec.config.output
    try:
        with atomic_write(output / _RECORD) as draft:
            draft.write_text(json.dumps({"format": FORMAT, "files": files}, indent=2))
    except OSError as error:
        raise WanSPError(
            f"Saving to {str(output)!r} failed ({error.strerror}); make room on the disk, and start again."
        ) from error


def _name(spec: RunSpec, file: Path) -> str:
    return file.relative_to(spec.config.output).as_posix()


def _in_the_way(file: Path) -> InputError:
    place = file if file.name == "lora.safetensors" else file.parent
    return InputError(
        f"{str(file)!r} is not as this run wrote it, or is from another run, and could be replaced; "
        f"move {place.name!r} away and start again, or choose another output."
    )
