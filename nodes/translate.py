"""Convert a ComfyUI Wan forward's arguments to diffusers'. What the workers cannot do is refused by name.

Shapes:  B batch    C channels    F latent frames    H, W latent rows and columns    K controls
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch.nn.functional as F
from torch import Tensor

from wan_sp.models.transformer.overrides import Axis, Compiler, ContextParts, ForwardOverrides
from wan_sp.nodes import comfy_compat
from wan_sp.nodes.patcher import refuse
from wan_sp.sp_backend.errors import InputError, UnsupportedError

_UNREAD = {"denoise_mask", "reference_latent"}
"""Arguments that ComfyUI passes to the models that we run, and that its own forward does not read."""

_ATTENTION = "optimized_attention_override"
_KNOWN_OPTIONS = {"patches", "patches_replace", "rope_options", "wrappers", "callbacks", "easycache"}


def check_model_options(options: Mapping[str, Any]) -> None:
    """Refuse unknown options that nodes have set on the model. A sampler adds its own only later."""
    for name, value in options["transformer_options"].items():
        if name == _ATTENTION and value is not None:
            _refuse_attention(value)
        if name not in _KNOWN_OPTIONS and value is not None:
            refuse(f"The model option {name!r}")


def compiler_of(options: Mapping[str, Any]) -> Compiler | None:
    """Return what TorchCompileModel asks for, if anything. Its guard filter does not apply to our blocks."""
    _, key = comfy_compat.compile_keys()
    if (asked := options.get(key)) is None:
        return None
    compiler = Compiler(asked["backend"], asked.get("mode"), asked.get("dynamic"))
    if compiler.backend == "cudagraphs" or compiler.mode in ("reduce-overhead", "max-autotune"):
        raise UnsupportedError(
            f"TorchCompileModel's {compiler.mode or compiler.backend!r} needs CUDA graphs, which cannot span "
            "the exchange between GPUs in each block; choose the backend 'inductor', in its default mode."
        )
    for name, value in {"fullgraph": asked.get("fullgraph"), **(asked.get("options") or {})}.items():
        if value and name != "guard_filter_fn":
            refuse(f"The compiler option {name!r}", "or use TorchCompileModel")
    return compiler


def check_call(options: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
    for name, value in extras.items():
        if name not in _UNREAD and value is not None:
            refuse(f"The conditioning {name!r}")
    for name, patches in options.get("patches", {}).items():
        for patch in patches:
            refuse(f"The patch {name!r} ({_name_of(patch)})")
    if override := options.get(_ATTENTION):
        _refuse_attention(override)


def _refuse_attention(override: object) -> NoReturn:
    refuse(f"An attention override ({_name_of(override)})", "and set attention_backend in Wan SP Settings")


def padded(x: Tensor, patch: tuple[int, ...]) -> Tensor:
    """Pad to whole patches by wrapping around, as ComfyUI does."""
    extra = [-size % side for size, side in zip(x.shape[2:], patch, strict=True)]
    return F.pad(x, [n for size in reversed(extra) for n in (0, size)], mode="circular") if any(extra) else x


def with_controls(
    arguments: dict[str, Any], overrides: ForwardOverrides, controls: Tensor, strengths: Sequence[float]
) -> tuple[dict[str, Any], ForwardOverrides]:
    """Add VACE's controls (K, C, F, H, W). ComfyUI makes a blank one if the graph has none."""
    wanted, given = tuple(arguments["hidden_states"].shape[2:]), tuple(controls.shape[2:])
    if given != wanted:
        raise InputError(
            f"VACE's control has {given} latent frames, rows and columns, and the video {wanted}; "
            "sample the latent that WanVaceToVideo gives, and trim it only afterwards."
        )
    arguments = {**arguments, "control_hidden_states": controls}
    return arguments, overrides._replace(control_strengths=tuple(strengths[: len(controls)]))


def translate(
    config: Any, x: Tensor, timestep: Tensor, text: Tensor, image: Tensor | None, options: Mapping[str, Any]
) -> tuple[dict[str, Any], ForwardOverrides]:
    """Convert one video's arguments: x (1, C, F, H, W) in whole patches, and timestep (1,) or (1, F)."""
    _check_width("text", text, config.text_dim, "use the UMT5-XXL text encoder, with the type 'wan'")
    if timestep.numel() > 1:
        tokens = x[0, 0].numel() // math.prod(config.patch_size)
        timestep = timestep.repeat_interleave(-(-tokens // timestep.numel()), dim=1)[:, :tokens]
    image, parts = _image_context(config, image)
    arguments = {
        "hidden_states": x,
        "timestep": timestep if timestep.numel() > 1 else timestep.flatten(),
        "encoder_hidden_states": text,
        "encoder_hidden_states_image": image,
    }
    return arguments, ForwardOverrides(parts, _positions(options), _skipped_blocks(options))


def _image_context(config: Any, image: Tensor | None) -> tuple[Tensor | None, ContextParts | None]:
    """Return the CLIP vision tokens, and which part of the context each branch attends to.

    As in stock, a model with no image branch ignores them, and without them that branch reads the text.
    """
    if config.image_dim is None:
        return None, None
    if image is None:
        return None, ContextParts(image=slice(None), text=slice(None))
    _check_width("CLIP vision", image, config.image_dim, "use the CLIP vision model clip_vision_h")
    given = image.shape[1]
    total = config.pos_embed_seq_len or given
    if given > total:
        raise InputError(f"This model takes {total} CLIP vision tokens, not {given}; give it two images.")
    if config.pos_embed_seq_len:  # diffusers wants both frames, a row each. Nothing attends to the filling.
        image = F.pad(image, (0, 0, 0, total - given)).view(2, total // 2, -1)
    return image, ContextParts(image=slice(given), text=slice(total, None))


def _check_width(what: str, x: Tensor, width: int, remedy: str) -> None:
    if x.shape[-1] != width:
        raise InputError(f"The {what} conditioning is {x.shape[-1]} wide, and Wan's is {width}; {remedy}.")


def _positions(options: Mapping[str, Any]) -> tuple[Axis, ...] | None:
    rope = dict(options.get("rope_options") or {})
    if not rope:
        return None
    axes = tuple(Axis(rope.pop(f"scale_{axis}", 1.0), rope.pop(f"shift_{axis}", 0.0)) for axis in "tyx")
    if rope:
        refuse(f"The rotary option {min(rope)!r}")
    return axes


def _skipped_blocks(options: Mapping[str, Any]) -> frozenset[int]:
    """Return the blocks that skip-layer guidance skips. It names "single" blocks too, which Wan lacks."""
    skipped = set()
    for kind, patches in options.get("patches_replace", {}).items():
        for place, patch in patches.items():
            if kind != "dit" or not _is_skip(patch):
                refuse(f"Replacing {kind} {place} ({_name_of(patch)})")
            if place[0] == "double_block":
                skipped.add(place[1])
    return frozenset(skipped)


def _is_skip(patch: Callable[..., Any]) -> bool:
    """Whether a patch returns a block's input untouched. It is tried on objects that allow nothing else."""
    inputs = {name: object() for name in ("img", "txt", "vec", "pe", "transformer_options")}
    try:
        return patch(dict(inputs), {})["img"] is inputs["img"]
    except (AttributeError, KeyError, TypeError):
        return False


def _name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__).partition(".")[0]
