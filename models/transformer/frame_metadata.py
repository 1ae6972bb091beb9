"""Per-frame metadata for a forward: positions, attention mask, prompts and KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from wan_sp.sp_backend.attention.kv_cache import KeyValueCache
from wan_sp.sp_backend.attention.masks import FrameMask

_KEY = "wan_sp_frame_metadata"


@dataclass(frozen=True)
class FrameMetadata:
    """Per-frame metadata, passed to a parallelized model in `attention_kwargs`.

    The default changes nothing.
    """

    times: tuple[int, ...] = ()
    """Each latent frame's rotary position. They may repeat, and lie past the end of the stock table."""
    mask: FrameMask = ()
    prompts: tuple[int, ...] = ()
    """Which of its video's n prompts each frame follows. The text is then (batch x n, tokens, width)."""
    cache: KeyValueCache | None = None
    """The frames are stored there under their `times`, and see all that it holds."""

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> "FrameMetadata | None":
        return (arguments.get("attention_kwargs") or {}).get(_KEY)

    def as_kwargs(self) -> dict[str, "FrameMetadata"]:
        return {_KEY: self}


def with_session_cache(arguments: dict[str, Any], state: dict[Any, Any]) -> dict[str, Any]:
    """In a worker, replace the caller's empty KV cache with the one that the session keeps in `state`."""
    if (frame_metadata := FrameMetadata.of(arguments)) and frame_metadata.cache:
        of_session = replace(frame_metadata, cache=state.setdefault(KeyValueCache, frame_metadata.cache))
        return arguments | {"attention_kwargs": arguments["attention_kwargs"] | of_session.as_kwargs()}
    return arguments


def frame_timesteps(by_frame: Tensor, latents: Tensor, patch: tuple[int, int, int]) -> Tensor:
    """Expand (batch, frames) timesteps to one for each token, which is how the stock model takes them."""
    return by_frame.repeat_interleave((latents.shape[3] // patch[1]) * (latents.shape[4] // patch[2]), dim=1)
