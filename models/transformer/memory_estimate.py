"""Estimate a forward's memory on a rank, and whether CFG parallel fits."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from wan_sp.models.patching import is_offloaded_by_others
from wan_sp.models.transformer.activations import activation_bytes
from wan_sp.models.transformer.frame_batching import may_batch_frames
from wan_sp.models.transformer.weight_placement import placement_of
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.mesh import Mesh


class ForwardShape(NamedTuple):
    """The input of a forward, without its values."""

    shape: torch.Size
    dtype: torch.dtype
    timestep_per_token: bool

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "ForwardShape":
        return cls(
            arguments["hidden_states"].shape,
            arguments["hidden_states"].dtype,
            arguments["timestep"].ndim == 2,
        )

    def tokens(self, model: Any, share: float) -> int:
        """Return how many tokens a rank with this share has."""
        return math.ceil(self.shape.numel() // self.shape[1] // math.prod(model.config.patch_size) * share)

    def activation_bytes(self, model: Any, share: float) -> int:
        """Estimate the activation memory of a rank with this share of the tokens."""
        is_unfolded = self.timestep_per_token and not may_batch_frames(model)
        return activation_bytes(model.config, self.tokens(model, share), self.dtype, is_unfolded)


def fits_cfg_parallel(model: Any, video: ForwardShape, mesh: Mesh, memory: DeviceMemory) -> bool:
    """Whether this rank can hold its tokens in a CFG group, with no slower weight placement."""
    assert mesh.cfg_group is not None
    among_all, in_cfg_group = (
        video.activation_bytes(model, _share(group)) for group in (mesh.sp, mesh.cfg_group)
    )
    if placement := placement_of(model):
        demand = placement.demand(among_all, video.tokens(model, _share(mesh.sp)))
        return placement.fits_cfg_parallel(mesh.sp, placement.wanted, demand, in_cfg_group)
    elsewhere = sum(x.numel() * x.itemsize for x in model.parameters() if x.device != mesh.device)
    return in_cfg_group + elsewhere * (not is_offloaded_by_others(model)) <= memory.reclaimable_bytes()


def _share(group: Group) -> float:
    return group.speeds[group.rank] / sum(group.speeds)
