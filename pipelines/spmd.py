"""Keep ranks that each run the user's script on one video: the one that rank 0, the leader, would make.

Settings must be equal, since a difference is a mistake. Inputs and randomness are the leader's,
since they differ whenever a script sets no seed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor

from wan_sp.models.patching import CALLBACK_SETTINGS
from wan_sp.pipelines.options import OPTION_NAMES
from wan_sp.sp_backend.consistency import abort_on_error, check_same
from wan_sp.sp_backend.errors import WanSPError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.torch_internals import tree_map

T = TypeVar("T")

_INPUTS = ("prompt", "negative_prompt", "latents", "generator", "image", "last_image", "reference_images")
_VIDEOS = ("video", "mask", "pose_video", "face_video", "background_video", "mask_video")
_EMBEDDINGS = ("prompt_embeds", "negative_prompt_embeds", "image_embeds")
_CALLBACK, _CALLBACK_INPUTS = "callback_on_step_end", "callback_on_step_end_tensor_inputs"
_MODEL_SETTINGS = ("boundary_ratio", "expand_timesteps")


@contextmanager
def synchronized_call(
    pipe: DiffusionPipeline, arguments: dict[str, Any], group: Group
) -> Iterator[dict[str, Any]]:
    """Wrap one call of `pipe` on every rank, and yield the arguments that all make it with."""
    if group.size == 1:
        yield arguments
        return
    inputs = {name: arguments[name] for name in (*_INPUTS, *_VIDEOS, *_EMBEDDINGS) if name in arguments}
    settings = {
        name: x for name, x in arguments.items() if name not in (*inputs, _CALLBACK, _CALLBACK_INPUTS)
    }
    settings |= {name: x.tolist() for name, x in settings.items() if hasattr(x, "tolist")}
    settings["scheduler"] = type(pipe.scheduler).__name__
    settings |= {f"the scheduler's {name}": x for name, x in pipe.scheduler.config.items() if name[0] != "_"}
    own = ("devices", "sp_degree")  # Each host names its devices, and the mesh has checked the degree.
    settings |= {name: pipe.config.get(name) for name in (*OPTION_NAMES, *_MODEL_SETTINGS) if name not in own}
    with abort_on_error(group):
        check_same(type(pipe).__name__, settings, group)
        agreed = {**arguments, **_broadcast(inputs, group)}
        if group.any((callback := arguments[_CALLBACK]) is not None):
            agreed[_CALLBACK] = _synchronized_callback(callback, group)
            agreed[_CALLBACK_INPUTS] = getattr(callback, "tensor_inputs", arguments[_CALLBACK_INPUTS])
        gpus = [group.device] if group.device.type == "cuda" else []
        with torch.random.fork_rng(gpus, enabled=not group.is_leader):  # The others only borrow its state.
            _broadcast_random_state(group)
            yield agreed


def broadcast_result(compute: Callable[[], T], group: Group) -> T:
    """Compute on the leader alone, and give every rank the result, or an error."""
    if not group.is_leader:
        result, failure = _broadcast(None, group)
        if failure:
            raise WanSPError(f"Rank {group.ranks[0]}, working for all, raised {failure}")
        return result
    try:
        result = compute()
    except Exception as error:
        _broadcast((None, f"{type(error).__name__}: {error}"), group)
        raise
    return _broadcast((result, None), group)[0]


def _synchronized_callback(callback: Callable[..., Any] | None, group: Group) -> Callable[..., Any]:
    """Wrap a step callback: each rank runs its own, if any, and all continue with the leader's result."""

    def on_step_end(pipe: DiffusionPipeline, step: int, timestep: Tensor, tensors: dict[str, Any]) -> Any:
        try:
            changed = callback(pipe, step, timestep, tensors) if callback else {}
        except Exception as error:
            group.all_gather_object(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in zip(group.ranks, group.all_gather_object(""), strict=True):
            if failure:
                raise WanSPError(f"The callback of rank {rank} raised {failure}")
        steering = {name: getattr(pipe, name) for name in CALLBACK_SETTINGS}
        changed, steering = _broadcast((_tensors_in(changed), steering), group)
        vars(pipe).update(steering)
        _broadcast_random_state(group)
        return changed

    return on_step_end


def _tensors_in(changed: Any) -> Any:
    """Return what a pipeline reads of a callback's result. Other entries may be any of a script's objects."""
    if not isinstance(changed, dict):
        return changed
    return {name: x for name, x in changed.items() if x is None or isinstance(x, Tensor)}


def _broadcast_random_state(group: Group) -> None:
    generators = [torch.default_generator]
    if group.device.type == "cuda":
        generators.append(torch.cuda.default_generators[group.device.index])
    for generator, state in zip(
        generators, group.broadcast_object([g.get_state() for g in generators]), strict=True
    ):
        generator.set_state(state)


class _Portable(NamedTuple):
    """A tensor or a generator's state, apart from the GPU that it was on."""

    data: Tensor
    on_cpu: bool
    is_generator: bool


class _Picture(NamedTuple):
    """A PIL image's pixels. No image format is involved, so none is decoded from a peer's bytes."""

    mode: str
    size: tuple[int, int]
    pixels: bytes
    palette: tuple[list[int] | None, str] | None
    info: dict[str, Any]

    @classmethod
    def of(cls, image: Image.Image) -> "_Picture":
        pixels = image.tobytes()  # It loads the palette too.
        palette = (image.getpalette(None), image.palette.mode) if image.palette else None
        info = {name: x for name, x in image.info.items() if name == "transparency"}
        return cls(image.mode, image.size, pixels, palette, info)

    def image(self) -> Image.Image:
        image = Image.frombytes(self.mode, self.size, self.pixels)
        if self.palette and image.mode in ("P", "PA"):
            image.putpalette(self.palette[0] or [], self.palette[1])
        image.info.update(self.info.items())
        return image


def _broadcast(value: Any, group: Group) -> Any:
    """Broadcast the leader's value. Its GPU tensors and generators arrive on this rank's GPU."""

    def detach(x: Any) -> Any:
        if isinstance(x, torch.Generator):
            return _Portable(x.get_state(), x.device.type == "cpu", is_generator=True)
        if isinstance(x, Tensor):
            return _Portable(x, x.device.type == "cpu", is_generator=False)
        return _Picture.of(x) if isinstance(x, Image.Image) else x

    def attach(x: Any) -> Any:
        if not isinstance(x, _Portable):
            return x.image() if isinstance(x, _Picture) else x
        device = torch.device("cpu") if x.on_cpu else group.device
        return torch.Generator(device).set_state(x.data) if x.is_generator else x.data.to(device)

    if group.size == 1:
        return value
    shared = group.broadcast_object(tree_map(detach, value) if group.is_leader else None)
    if group.is_leader:
        return value
    return tree_map(attach, shared, is_leaf=lambda x: isinstance(x, (_Portable, _Picture)))
