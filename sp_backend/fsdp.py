"""Build the device mesh over which FSDP2 shards a model's weights, gradients and optimizer state."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from wan_sp.sp_backend.errors import InputError, UnsupportedError
from wan_sp.sp_backend.health.watchdog import process_group_timeout
from wan_sp.sp_backend.mesh import Mesh

SHARDINGS = ("full", "hybrid", "none")


def sharding_mesh(mesh: Mesh, sharding: str) -> DeviceMesh | None:
    """Return FSDP's mesh: all ranks for "full", and each host's for "hybrid". Every rank must call this.

    The groups are new ones: FSDP runs beside attention on streams of its own, and the world is gloo.
    """
    if sharding == "none" or mesh.size == 1:
        return None
    group = mesh.sp if mesh.sp.size > 1 else mesh.dp
    if group.staged:
        raise UnsupportedError(
            f"sharding={sharding!r} needs NCCL and a GPU for each rank; set sharding to 'none'."
        )
    per_host = mesh.size if sharding == "full" else int(os.environ.get("LOCAL_WORLD_SIZE", mesh.size))
    sizes = set(mesh.all_gather_object(per_host))
    if len(sizes) > 1:
        raise InputError("sharding='hybrid' needs as many ranks on each host; use 'full'.")
    grid, backend = (
        torch.arange(mesh.size, device="cpu").view(-1, *sizes),
        dist.get_backend(group.device_group),
    )

    def own(rows: torch.Tensor) -> dist.ProcessGroup:
        options = {"backend": backend, "timeout": process_group_timeout(), "group_desc": "wan_sp_weights"}
        return dist.new_subgroups_by_enumeration(rows.tolist(), **options)[0]

    if len(grid) == 1:
        return DeviceMesh.from_group(own(grid), mesh.device.type, mesh_dim_names=("shard",))
    names = ("replicate", "shard")
    return DeviceMesh.from_group([own(grid.T), own(grid)], mesh.device.type, grid, mesh_dim_names=names)
