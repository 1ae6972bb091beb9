"""Work out what a run has still to do, from its config, its data and its last checkpoint."""

from dataclasses import replace
from typing import Any, NamedTuple

from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.training.checkpoint import Checkpoints, CheckpointState
from wan_sp.training.failures import failing_together
from wan_sp.training.output_folder import check_output
from wan_sp.training.provenance import check_changes, describe_inputs
from wan_sp.training.run_spec import RunSpec
from wan_sp.training.survey import SurveyedClip, summary, survey

_INHERITED = ("init_lora", "skips_single_frames")
"""The settings that were fixed at a run's first step, whatever its config says now."""


class Plan(NamedTuple):
    spec: RunSpec
    """With `epochs` turned into `steps`."""
    clips: list[SurveyedClip]
    """Those of one epoch."""
    per_step: int
    """How many clips a step sees."""
    state: CheckpointState
    """Where the run starts."""
    settings: dict[str, Any]
    inputs: dict[str, Any]
    """The digests of the clips and weights."""
    summary: list[str]

    def state_at(self, step: int) -> CheckpointState:
        """Return what the checkpoint of `step` records."""
        position = self.state.position + (step - self.state.step) * self.per_step
        return CheckpointState(step, position, self.settings, self.inputs)

    @classmethod
    def of(cls, spec: RunSpec, mesh: Mesh, replicas: int) -> "Plan":
        """Make the plan, or raise if the data or the output does not allow the run. Every rank calls this."""
        config = spec.config
        state = mesh.all_gather_object(Checkpoints(config.output).latest(spec.settings))[0]
        with failing_together(mesh):  # Before anything is written.
            if mesh.is_leader:
                check_output(spec, state)
        surveyed, per_step = survey(spec, mesh), config.batch_size * config.accumulation * replicas
        clips = [x for x in surveyed if not (x.is_skipped and state.settings["skips_single_frames"])]
        lines = summary(spec, surveyed, f"{mesh.dp.size} x {mesh.sp.size} ranks")
        with failing_together(mesh):
            inputs = describe_inputs(spec, surveyed) if mesh.is_leader else {}
        inputs = mesh.all_gather_object(inputs)[0]
        if config.epochs:
            steps = state.step - (state.position - config.epochs * len(clips)) // per_step  # Rounded up.
            spec = replace(spec, config=replace(config, steps=steps))
            lines.append(f"epochs = {config.epochs} ends at step {steps}")
        if state.step > spec.config.steps:
            raise InputError(
                f"The run in {str(config.output)!r} is already at step {state.step}; "
                f"raise {'epochs' if config.epochs else 'steps'}, or change output."
            )
        settings = (
            spec.settings | {"replicas": replicas} | {name: state.settings[name] for name in _INHERITED}
        )
        plan = cls(spec, clips, per_step, state, settings, inputs, lines)
        if state.step:
            check_changes(spec, state, plan.state_at(state.step))
        return plan
