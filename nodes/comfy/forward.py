"""A call of one of ComfyUI's models: its arguments, its `transformer_options`, and the code that it runs."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from wan_sp.sp_backend.torch_internals import tree_leaves

Options = Mapping[str, Any]
"""The `transformer_options`, which carry the nodes' patches and the sampler's state into a forward."""

MODEL_CODE = "comfy.ldm."
"""The package of all models' classes."""
TOKEN_WISE_HELPERS = ("comfy.ldm.flux.math", "comfy.ldm.common_dit")
"""The modules of helpers that all models share, and that treat each token alone."""
LAYER_LIBRARIES = ("comfy.ldm.modules.attention", "comfy.ops", "comfy.rmsnorm")
"""The modules that models are built from."""
CALLED_BY_MODELS = ("comfy.ops", "comfy.ldm.flux.math", "comfy.model_management", "comfy.ldm.modules")
"""The modules and packages that only do what a model's own code asks of them."""
PACKAGE = "comfy."
MERGING_CODE = ("comfy.lora", "comfy.weight_adapter", "comfy.float", "comfy.model_patcher")
"""The modules and packages that merge patches into weights."""
PROCESS_CODE = (
    "comfy.model_management",
    "comfy.memory_management",
    "comfy.model_prefetch",
    "comfy.cli_args",
    "comfy.pinned_memory",
    "comfy.options",
    "comfy.utils",
)
"""The modules whose data describes the process that they are in."""
WHOLE_FORWARD = "forward"
"""The method that goes to the workers if the nodes' wrappers must go with it."""


def is_vae_module(name: str) -> bool:
    """Whether a module in a family's package holds its VAE, which no forward of its transformer runs."""
    return "vae" in name


# The arguments, whose order differs between families.


def with_latents_first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return `args`, with the latents moved to their front if they were given by keyword."""
    return (kwargs.pop("x"), *args) if "x" in kwargs else args


def latents_among(args: Sequence[Any]) -> Tensor:
    """Return the video's latents. A model with sound gets them in a list, before the audio's."""
    return next(x for x in tree_leaves(args[0]) if isinstance(x, Tensor))


def options_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `transformer_options`. A ControlNet's outputs may come before them."""
    return kwargs.get("transformer_options", next((x for x in reversed(args) if isinstance(x, dict)), {}))


def text_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    return kwargs.get("context", args[2] if len(args) > 2 else None)


# The options.


def count_of_passes(options: Options) -> int:
    """Return how many guidance passes the batch holds, each with every video."""
    return len(options.get("cond_or_uncond", ()))


def ids_of_conditions(options: Options) -> Sequence[Hashable]:
    """Return the ids of the batch's conditions, which stay the same for one run of a sampler."""
    return options.get("uuids") or ()


def has_block_patches(options: Options) -> bool:
    """Whether nodes' functions run in, between or in place of the blocks."""
    return bool(options.get("patches") or options.get("patches_replace"))


def may_see_the_batch(model_options: Mapping[str, Any], our_key: str) -> bool:
    """Whether these give a node's function the guidance passes as ComfyUI has batched them."""
    from comfy.patcher_extension import WrappersMP

    from wan_sp.nodes.comfy.attention import foreign_override

    options = model_options.get("transformer_options", {})
    wrappers = (
        options.get("wrappers", {}).get(x, {}) for x in (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)
    )
    is_wrapped = "model_function_wrapper" in model_options or any(x.keys() - {our_key} for x in wrappers)
    return is_wrapped or has_block_patches(options) or bool(foreign_override(options))


def calls_patches(block_keywords: Mapping[str, Any]) -> bool:
    """Whether a block that gets these calls nodes' functions. The "double_block" ones run between blocks."""
    patches = (block_keywords.get("transformer_options") or {}).get("patches", {})
    return any(functions for name, functions in patches.items() if name != "double_block")


def holds_model_state(options: Options) -> bool:
    """Whether the model keeps an object of its own among the options, as Animate 2 does its cache."""
    return any(type(each).__module__.startswith(MODEL_CODE) for each in options.values())


# The wrappers, which run in ComfyUI's process if they can.


def method_inside_wrappers(model: nn.Module) -> str:
    """Name the method that a model's wrappers surround, or its forward if that runs layers outside them."""
    from wan_sp.nodes.comfy.folders import ROOT

    if getattr(model.forward, "__func__", None) is not type(model).forward:
        return WHOLE_FORWARD
    for forward in (vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind)):
        code: Any = getattr(forward, "__code__", None)
        if code is None or not code.co_filename.startswith(f"{ROOT}{os.sep}comfy{os.sep}"):
            break
        if {"WrapperExecutor", "_forward"} <= set(code.co_names):
            return "_forward"
        if {name for name in code.co_names if hasattr(model, name)} != {"forward"}:
            break  # It does more than pass its arguments on to its base class.
    return WHOLE_FORWARD


def for_the_sampler(options: Options, method: str) -> list[Any]:
    """Return the wrappers and callbacks in `transformer_options` that this method never calls."""
    from comfy.patcher_extension import WrappersMP

    wrappers = options.get("wrappers", {})
    inside = WrappersMP.DIFFUSION_MODEL if method == WHOLE_FORWARD else None
    return [*(x for kind, x in wrappers.items() if kind != inside), *options.get("callbacks", {}).values()]
