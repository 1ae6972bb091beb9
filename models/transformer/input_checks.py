"""Check a transformer's inputs against its config alone, so that a caller can do so for its workers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from wan_sp.models.limits import check_latents
from wan_sp.models.video_size import video_frames
from wan_sp.sp_backend.errors import InputError


def channels_of(config: Any) -> tuple[int, int]:
    """Return the input and output channels. Animate's config may give either as `latent_channels`."""
    given = config.in_channels or 2 * config.latent_channels + 4
    latent = (given - 4) // 2 if "latent_channels" in config else given
    return given, config.out_channels or latent


def output_shape(config: Any, latents: Tensor) -> tuple[int, ...]:
    sizes = (size - size % side for size, side in zip(latents.shape[2:], config.patch_size, strict=True))
    return len(latents), channels_of(config)[1], *sizes


def check_inputs(config: Any, arguments: Mapping[str, Any]) -> None:
    shape, (channels, _) = tuple(arguments["hidden_states"].shape), channels_of(config)
    if len(shape) != 5 or shape[1] != channels:
        raise InputError(
            f"This transformer takes latents of shape (batch, {channels}, frames, height, width), "
            f"not {shape}; check that the pipeline suits the model (text- or image-to-video)."
        )
    if not shape[0] or any(size < side for size, side in zip(shape[2:], config.patch_size, strict=True)):
        raise InputError(f"Latents of shape {shape} hold no whole patch; ask for a larger video.")
    check_latents(config, shape[2:])

    _check_embeddings(config, arguments, shape[0])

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


def _check_embeddings(config: Any, arguments: Mapping[str, Any], batch: int) -> None:
    text, image = arguments.get("encoder_hidden_states"), arguments.get("encoder_hidden_states_image")
    shape = tuple(text.shape) if isinstance(text, Tensor) else ()
    if (
        len(shape) != 3
        or shape[2] != config.text_dim
        or not all(shape)
        or (shape[0] > 1 and shape[0] % batch)
    ):
        raise InputError(
            f"This transformer takes text embeddings of shape ({batch}, tokens, {config.text_dim}), not "
            f"{shape or None}; make them with the model's own text encoder."
        )
    if image is not None and config.image_dim is None:
        raise InputError("This transformer takes no image embeddings; leave image_embeds out.")
    if image is not None and (image.ndim != 3 or image.shape[2] != config.image_dim):
        raise InputError(
            f"This transformer takes image embeddings of shape ({batch}, tokens, {config.image_dim}), not "
            f"{tuple(image.shape)}; make image_embeds with the model's own image encoder."
        )


def _check_control(config: Any, control: Tensor | None, latents: tuple[int, ...]) -> None:
    """Check VACE's control. It may be smaller than the latents: stock pads its tokens with zeros."""

    def patches(shape: Sequence[int]) -> int:
        return math.prod(size // side for size, side in zip(shape[2:], config.patch_size, strict=True))

    shape, fitting = () if control is None else tuple(control.shape), (config.vace_in_channels, *latents[2:])
    most = patches(latents)
    if len(shape) != 5 or shape[1] != fitting[0] or not most // latents[2] <= patches(shape) <= most:
        raise InputError(
            f"control_hidden_states must have the shape {(latents[0], *fitting)} to go with these latents, "
            f"not {shape or None}; give conditions of the video's own size and length."
        )


def _check_video(
    arguments: Mapping[str, Any], name: str, channels: int, frames: range, size: list[int]
) -> None:
    video = arguments.get(name)
    shape = tuple(video.shape) if isinstance(video, Tensor) else ()
    if len(shape) != 5 or shape[1] != channels or shape[2] not in frames or list(shape[3:]) != size:
        length = f"{frames.start} to {frames.stop - 1}" if len(frames) > 1 else frames.start
        raise InputError(
            f"{name} must have the shape (batch, {channels}, {length}, {size[0]}, {size[1]}) to go with "
            f"these latents, not {shape or None}; give conditions of the video's own size and length."
        )
