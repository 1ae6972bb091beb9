"""The lengths and sizes of video that Wan can make.

Its VAE encodes the first frame alone and each later four together, so 4n + 1 frames are n + 1 latent frames.
"""

from wan_sp.sp_backend.errors import InputError


def latent_frames(frames: int) -> int:
    """The number of latent frames that cover `frames`, rounding up."""
    return (frames + 2) // 4 + 1


def whole_latent_frames(frames: int) -> int:
    """The number of latent frames that `frames` fill, rounding down."""
    return (frames - 1) // 4 + 1


def video_frames(latents: int) -> int:
    """The number of frames that this many latent frames decode to."""
    return 4 * latents - 3


def is_valid_length(frames: int) -> bool:
    """Whether `frames` is 4n + 1."""
    return frames % 4 == 1


def nearest_length(frames: int) -> int:
    """The 4n + 1 that is nearest to `frames`."""
    return round((frames - 1) / 4) * 4 + 1


def nearest_side(side: float, multiple: int) -> int:
    """The positive multiple of `multiple` that is nearest to a height or width."""
    return max(1, round(side / multiple)) * multiple


def check_sides(height: int | None, width: int | None, multiple: int) -> None:
    """Refuse a height or width that is given and is not a multiple of `multiple`."""
    for name, side in (("height", height), ("width", width)):
        if side and side % multiple:
            nearest = nearest_side(side, multiple)
            raise InputError(f"The {name} {side} is not a multiple of {multiple}; try {nearest}.")
