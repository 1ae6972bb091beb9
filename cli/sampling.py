"""Check the sampling flags of `generate` against the model, and build the scheduler that they ask for."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import diffusers
import numpy as np
from diffusers import DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from diffusers.models.attention_dispatch import attention_backend

from wan_sp.models import attention_backends  # noqa: F401 - it adds our kernels' names
from wan_sp.models.catalog import ModelDefaults
from wan_sp.ops.attention import INT8, check_int8
from wan_sp.pipelines.generate import TEXT_TOKENS
from wan_sp.sp_backend.errors import InputError

_OTHER_SCHEDULES = ("use_dynamic_shifting", "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas")


class EvenEulerScheduler(FlowMatchEulerDiscreteScheduler):
    """Euler on noise levels that fall evenly to 0 before the shift, as step-distilled LoRAs were trained.

    diffusers' own levels end just above 0, which all but wastes one step in four.
    """

    def set_timesteps(self, num_inference_steps: int, device: Any = None) -> None:
        levels = np.linspace(1, 0, num_inference_steps, endpoint=False)
        super().set_timesteps(sigmas=levels.tolist(), device=device)


_SOLVERS = {
    "unipc": UniPCMultistepScheduler,
    "dpm++": DPMSolverMultistepScheduler,
    "euler": EvenEulerScheduler,
}


def check_sampling(args: Namespace, defaults: ModelDefaults, boundary_ratio: float | None) -> None:
    """Refuse a `--guidance-2` or `--text-tokens` that the model cannot follow. Fills in their defaults."""
    if "transformer_2" in defaults.experts and boundary_ratio is not None and not args.causal:
        if args.guidance_2 is None:
            args.guidance_2 = args.guidance
        elif args.guidance <= 1 < args.guidance_2:
            raise InputError(
                f"--guidance {args.guidance:g} turns guidance off for both experts, so --guidance-2 would "
                "have no effect; leave that out, or raise --guidance above 1, as with 1.01."
            )
    elif args.guidance_2 is not None:
        raise InputError("--guidance-2 is for the low-noise expert, and this model has none; use --guidance.")
    args.text_tokens = args.text_tokens or TEXT_TOKENS
    if defaults.transformer.get("image_dim") and args.text_tokens != TEXT_TOKENS:
        raise InputError(f"This model takes exactly {TEXT_TOKENS} tokens of text; leave --text-tokens out.")


def read_scheduler(args: Namespace) -> Any:
    """Return the scheduler for `--solver` and `--shift`, or None to keep the model's.

    Fills in their defaults, unless a causal recipe may have its own.
    """
    is_changed = args.solver is not None or args.shift is not None
    if args.causal and not is_changed:
        return None
    try:
        config = UniPCMultistepScheduler.load_config(args.model, subfolder="scheduler")
    except OSError as error:
        raise InputError(f"The scheduler of {args.model!r} cannot be read; download it again.") from error
    own_name, own_key = config.get("_class_name", ""), _shift_key(config)
    own_cls: Any = getattr(diffusers, own_name, None)
    solver_cls = _SOLVERS[args.solver] if args.solver else own_cls
    args.solver = next((name for name, cls in _SOLVERS.items() if cls is solver_cls), own_name)
    if args.shift is None and own_key:
        args.shift = float(config[own_key])
    if not is_changed:
        return None

    if own_cls is not None and solver_cls is own_cls and own_key:
        return own_cls.from_config(config, **{own_key: args.shift})
    if args.solver not in _SOLVERS or args.shift is None:
        raise InputError(f"This model's {own_name} has no fixed shift; give both --solver and --shift.")
    if solver_cls is EvenEulerScheduler:
        return EvenEulerScheduler(shift=args.shift)
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": args.shift}
    return _SOLVERS[args.solver](**flow)


def _shift_key(config: dict[str, Any]) -> str | None:
    """Return the key of a scheduler's config that sets its shift, or None if its schedule follows none."""
    key = "flow_shift" if config.get("use_flow_sigmas") else "shift"
    return key if key in config and not any(map(config.get, _OTHER_SCHEDULES)) else None


@contextmanager
def attention_kernel(name: str | None) -> Iterator[None]:
    """Make a kernel diffusers' active one, which the workers follow. None keeps the one that is."""
    with ExitStack() as stack:
        try:
            if name == INT8.name:
                check_int8()
            if name:
                stack.enter_context(attention_backend(name))
        except RuntimeError as error:
            raise InputError(f"--attention-backend {name} cannot be used: {error}") from error
        yield
