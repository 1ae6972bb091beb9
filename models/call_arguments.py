"""Refuse arguments of a pipeline's call that ask for nothing, or are of the wrong kind.

Stock fails on these deep inside torch. What it takes as meant passes: NumPy and torch integers, and anything
in an argument that it does not read. The names among the arguments show which pipeline is called.
"""

import contextlib
import operator
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from wan_sp.sp_backend.errors import InputError

_SIDES = ("height", "width")
_COUNTS = (
    *("num_frames", "segment_frame_length"),
    *("num_inference_steps", "num_videos_per_prompt", "max_sequence_length"),
)
_NOT_EMPTY = ("prompt", "prompt_embeds", "video", "mask", "pose_video", "face_video", "timesteps")


def check_arguments(arguments: Mapping[str, Any], smallest_side: int) -> dict[str, int]:
    """Check the arguments, and return the sizes and counts that the pipeline will read."""
    for name in _NOT_EMPTY:
        x = arguments.get(name)
        if (isinstance(x, (list, tuple)) and not x) or (isinstance(x, Tensor) and not x.numel()):
            raise InputError(f"{name} is empty, so there is nothing to make; give at least one item in it.")
    prompts = arguments.get("prompt")
    if isinstance(prompts, list) and not all(isinstance(each, str) for each in prompts):
        raise InputError("The list of prompts holds something that is not text; give a list of strings.")
    for name in ("guidance_scale", "strength"):
        if isinstance(x := arguments.get(name, 1), (str, list, tuple)) or x is None:
            raise InputError(f"{name}={x!r} is not valid; give a number.")

    read = arguments.keys() - _unread(arguments)
    counts = {name: _count(name, arguments[name], 1) for name in _COUNTS if name in read}
    takes_floats = not {"image", "strength"} & arguments.keys()  # The others resize to these sides.
    for name in (name for name in _SIDES if name in read):
        x = arguments[name]
        is_whole_float = takes_floats and isinstance(x, Real) and x % 1 == 0
        counts[name] = _count(name, int(x) if is_whole_float else x, smallest_side)

    if "strength" in arguments and arguments.get("latents") is None:
        steps = counts.get("num_inference_steps") or len(arguments["timesteps"])
        if not steps * (strength := arguments["strength"]) >= 1:
            raise InputError(f"strength={strength} leaves none of the {steps} steps; raise either.")
    if isinstance(overlap := arguments.get("prev_segment_conditioning_frames"), int):
        _check_segments(counts["segment_frame_length"], overlap, arguments["pose_video"])
    return counts


def _unread(arguments: Mapping[str, Any]) -> set[str]:
    """Return the names of the counts that have no effect on this call."""
    given, unread = {name for name, x in arguments.items() if x is not None}, set()
    if "timesteps" in given:
        unread.add("num_inference_steps")
    if "strength" in arguments and "num_videos_per_prompt" not in given:
        unread.add("num_videos_per_prompt")
    if "prompt_embeds" in given and ("negative_prompt_embeds" in given or arguments["guidance_scale"] <= 1):
        unread.add("max_sequence_length")
    if "latents" in given and not {"image", "video"} & arguments.keys():
        unread |= {*_SIDES, "num_frames"}
    return unread


def _count(name: str, value: Any, least: int) -> int:
    with contextlib.suppress(TypeError):
        if (count := operator.index(value)) >= least:
            return count
    raise InputError(f"{name}={value!r} is not valid; give an integer, {least} or more.")


def _check_segments(length: int, overlap: int, poses: Any) -> None:
    """Check that each of Animate's segments has frames beyond those that it shares with the one before."""
    if length // 4 * 4 + 1 <= overlap:  # As stock rounds it.
        raise InputError(
            f"segment_frame_length={length} leaves no new frame in a segment; give {overlap + 4} or more."
        )
    if isinstance(poses, list) and len(poses) <= overlap:
        raise InputError(f"pose_video has {len(poses)} frame(s); give {overlap + 1} or more.")
