"""Check a transformer's inputs against its config alone, so that a caller can do so for its workers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wan_sp.models.limits import check_latents
from wan_sp.models.transformer.frame_metadata import FrameMetadata
from wan_sp.models.video_size import video_frames
from wan_sp.sp_backend.errors import InputError

_IN_THE_MODELS_DTYPE = (
    *("hidden_states", "encoder_hidden_states", "encoder_hidden_states_image"),
    *("control_hidden_states", "pose_hidden_states"),
)
_CAST_BY_AUTOCAST = {torch.float32, torch.float16, torch.bfloat16}


def channels_of(config: Any) -> tuple[int, int]:
    """Return the input and output channels. Animate's config may give either as `latent_channels`."""
    given = config.in_channels or 2 * config.latent_channels + 4
    latent = (given - 4) // 2 if "latent_channels" in config else given
    return given, config.out_channels or latent


def output_shape(config: Any, latents: Tensor) -> tuple[int, ...]:
    sizes = (size - size % side for size, side in zip(latents.shape[2:], config.patch_size, strict=True))
    return len(latents), channels_of(config)[1], *sizes


def check_inputs(config: Any, arguments: Mapping[str, Any]) -> None:
    shape, (channels, _) = _shape_of(arguments["hidden_states"]), channels_of(config)
    if len(shape) != 5 or shape[1] != channels:
        raise InputError(
            f"This transformer takes latents of shape (batch, {channels}, frames, height, width), "
            f"not {shape or None}; check that the pipeline suits the model (text- or image-to-video)."
        )
    if not shape[0] or any(size < side for size, side in zip(shape[2:], config.patch_size, strict=True)):
        raise InputError(f"Latents of shape {shape} hold no whole patch; ask for a larger video.")
    check_latents(config, shape[2:])

    _check_timestep(config, arguments.get("timestep"), shape)
    _check_text(config, arguments, shape[0])
    if (image := arguments.get("encoder_hidden_states_image")) is not None:
        _check_image(config, image, len(arguments["encoder_hidden_states"]))

    _, _, frames, *size = shape
    if "vace_layers" in config:
        _check_control(config, arguments.get("control_hidden_states"), shape)
        scale, layers = arguments.get("control_hidden_states_scale"), len(config.vace_layers)
        if scale is not None and len(scale) != layers:
            raise InputError(f"control_hidden_states_scale has {len(scale)} values; give {layers}.")
    if "motion_encoder_size" in config:  # The first latent frame is the reference, and has no pose or face.
        _check_video(arguments, "pose_hidden_states", (channels - 4) // 2, range(frames - 1, frames), size)
        faces = range(max(1, video_frames(frames - 1)), video_frames(frames))
        _check_video(arguments, "face_pixel_values", 3, faces, [config.motion_encoder_size] * 2)


def check_dtypes(dtype: torch.dtype, arguments: Mapping[str, Any]) -> None:
    """Check that checked inputs have the model's `dtype`, or that autocast makes up for it."""
    is_autocast = torch.is_autocast_enabled(arguments["hidden_states"].device.type)
    for name in (name for name in _IN_THE_MODELS_DTYPE if arguments.get(name) is not None):
        given = arguments[name].dtype
        if given != dtype and not (is_autocast and {given, dtype} <= _CAST_BY_AUTOCAST):
            raise InputError(
                f"This transformer is {dtype} but {name} is {given}; use .to(transformer.dtype)."
            )


def _shape_of(x: object) -> tuple[int, ...]:
    return tuple(x.shape) if isinstance(x, Tensor) else ()


def _patches(config: Any, shape: Sequence[int]) -> int:
    return math.prod(size // side for size, side in zip(shape[2:], config.patch_size, strict=True))


def _check_timestep(config: Any, timestep: object, latents: tuple[int, ...]) -> None:
    """Check that there is a timestep for each video or for each token. A dimension of 1 is broadcast."""
    shape, batch, tokens = _shape_of(timestep), latents[0], _patches(config, latents)
    takes_each_token = not ("vace_layers" in config or "motion_encoder_size" in config)
    fitting = [(batch,), (batch, tokens)] if takes_each_token else [(batch,)]
    if not any(
        len(shape) == len(sizes) and all(x in (1, size) for x, size in zip(shape, sizes, strict=True))
        for sizes in fitting
    ):
        given = f"has the shape {shape}" if isinstance(timestep, Tensor) else "is not a tensor"
        raise InputError(
            f"timestep {given}; give one of shape {' or '.join(map(str, fitting))} to go with these latents."
        )


def _check_text(config: Any, arguments: Mapping[str, Any], batch: int) -> None:
    shape, frame_metadata = _shape_of(arguments.get("encoder_hidden_states")), FrameMetadata.of(arguments)
    has_several_prompts = frame_metadata and frame_metadata.prompts
    if (
        len(shape) != 3
        or shape[2] != config.text_dim
        or not all(shape)
        or (shape[0] % batch if has_several_prompts else shape[0] not in (1, batch))
    ):
        raise InputError(
            f"This transformer takes text embeddings of shape ({batch}, tokens, {config.text_dim}), not "
            f"{shape or None}; make them with the model's own text encoder."
        )


def _check_image(config: Any, image: object, texts: int) -> None:
    """Check that there is an image for each text, or a first and a last where the model takes both."""
    if config.image_dim is None:
        raise InputError("This transformer takes no image embeddings; leave image_embeds out.")
    shape, both = _shape_of(image), config.get("pos_embed_seq_len")
    fitting = (2 * texts, both // 2, config.image_dim) if both else (texts, "tokens", config.image_dim)
    if len(shape) != 3 or any(size not in (x, "tokens") for x, size in zip(shape, fitting, strict=True)):
        raise InputError(
            f"This transformer takes image embeddings of shape ({', '.join(map(str, fitting))}), not "
            f"{shape or None}; make image_embeds with the model's own image encoder"
            f"{', from a first and a last image' if both else ''}."
        )


def _check_control(config: Any, control: object, latents: tuple[int, ...]) -> None:
    """Check VACE's control. It may be smaller than the latents: stock pads its tokens with zeros."""
    shape, most = _shape_of(control), _patches(config, latents)
    fitting = (latents[0], config.vace_in_channels, *latents[2:])
    if (
        len(shape) != 5
        or shape[:2] != fitting[:2]
        or not most // latents[2] <= _patches(config, shape) <= most
    ):
        raise InputError(
            f"control_hidden_states must have the shape {fitting} to go with these latents, "
            f"not {shape or None}; give conditions of the video's own size and length."
        )


def _check_video(
    arguments: Mapping[str, Any], name: str, channels: int, frames: range, size: list[int]
) -> None:
    shape, batch = _shape_of(arguments.get(name)), len(arguments["hidden_states"])
    batches = (1, batch) if name == "pose_hidden_states" else (batch,)  # Poses are added, so broadcast.
    if list(shape[3:]) != size or shape[0] not in batches or shape[1] != channels or shape[2] not in frames:
        length = f"{frames.start} to {frames.stop - 1}" if len(frames) > 1 else frames.start
        raise InputError(
            f"{name} must have the shape ({batch}, {channels}, {length}, {size[0]}, {size[1]}) to go with "
            f"these latents, not {shape or None}; give conditions of the video's own size and length."
        )
