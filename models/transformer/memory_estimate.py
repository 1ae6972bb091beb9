"""How much memory a forward needs on a rank, and whether that leaves room to run on half of the ranks."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from wan_sp.models.patching import is_offloaded_by_others
from wan_sp.models.transformer.frame_batching import may_fold
from wan_sp.models.transformer.weight_placement import activation_bytes, placement_of
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory.manager import Room
from wan_sp.sp_backend.mesh import Mesh


class Video(NamedTuple):
    """The input of a forward, without its values."""

    shape: torch.Size
    dtype: torch.dtype
    timestep_per_token: bool

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Video":
        return cls(
            arguments["hidden_states"].shape,
            arguments["hidden_states"].dtype,
            arguments["timestep"].ndim == 2,
        )

    def activation_bytes(self, model: Any, share: float) -> int:
        """For a rank with this share of the tokens."""
        tokens = self.shape.numel() // self.shape[1] // math.prod(model.config.patch_size)
        is_unfolded = self.timestep_per_token and not may_fold(model)
        return activation_bytes(model.config, math.ceil(tokens * share), self.dtype, is_unfolded)


def suits_halves(model: Any, video: Video, mesh: Mesh, room: Room) -> bool:
    """Whether this rank can hold a half's tokens, and its weights as it would among all the ranks."""
    assert mesh.half is not None
    among_all, in_half = (video.activation_bytes(model, _share(group)) for group in (mesh.sp, mesh.half))
    if placement := placement_of(model):
        return placement.suits_halves(mesh.sp.size, among_all, in_half)
    elsewhere = sum(x.numel() * x.itemsize for x in model.parameters() if x.device != mesh.device)
    return in_half + elsewhere * (not is_offloaded_by_others(model)) <= room.most()


def _share(group: Group) -> float:
    return group.speeds[group.rank] / sum(group.speeds)
