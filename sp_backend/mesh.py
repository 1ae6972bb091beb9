"""The ranks and their groups: built once, validated, and passed around as a value."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from wan_sp.sp_backend.attention.choice import read_exchange
from wan_sp.sp_backend.calibration import calibrate
from wan_sp.sp_backend.device_speeds import SpeedsOption, find_speeds, read_speeds
from wan_sp.sp_backend.devices import Devices, resolve_devices
from wan_sp.sp_backend.errors import InputError, WanSPError, check_count
from wan_sp.sp_backend.gpu_visibility import device_of_rank
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.health.parent import LAUNCHER_VARIABLE
from wan_sp.sp_backend.health.watchdog import process_group_timeout
from wan_sp.sp_backend.launch.addresses import LOOPBACK, interface_variables
from wan_sp.sp_backend.launch.world import IF_LEFT_OVER, enter_world, read_variable
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.recording.recorder import Recorder
from wan_sp.sp_backend.torch_build import check_distributed, is_world_initialized
from wan_sp.sp_backend.transport import (
    nccl_gpu_id,
    nccl_options,
    prepare_nccl,
    read_transport,
    with_rings_if_possible,
)

T = TypeVar("T")
RankLayout = Sequence[Sequence[int]]

DEVICES_VARIABLE = "WAN_SP_DEVICES"
"""How `wan-sp run --devices` reaches the ranks."""


@dataclass(eq=False)
class Mesh:
    """This rank's place in a grid of replicas x sequence shards."""

    sp: Group
    """The ranks that share one video with this one."""
    dp: Group
    """The ranks that hold this rank's shard in each replica."""
    cfg_group: Group | None = None
    """For CFG parallel: the half of `sp` that holds this rank."""
    closed: bool = False

    @classmethod
    def solo(cls, device: torch.device) -> "Mesh":
        """Return a mesh of one rank, which needs no process group."""
        return cls(Group(device), Group(device))

    @property
    def device(self) -> torch.device:
        return self.sp.device

    @property
    def size(self) -> int:
        return self.sp.size * self.dp.size

    @property
    def is_leader(self) -> bool:
        return self.sp.is_leader and self.dp.is_leader

    def all_gather_object(self, value: T) -> list[T]:
        """Return the value of every rank of every replica, the leader's first. It is a barrier too."""
        return [
            each
            for replica in self.dp.all_gather_object(self.sp.all_gather_object(value))
            for each in replica
        ]

    @property
    def groups(self) -> tuple[Group, ...]:
        return (self.sp, self.dp, self.cfg_group) if self.cfg_group else (self.sp, self.dp)

    @property
    def cfg_rank(self) -> int:
        """The index of this rank's CFG group: 0 or 1."""
        return 2 * self.sp.rank // self.sp.size

    def cfg_mesh(self) -> "Mesh":
        """Return the mesh in which this rank's CFG group works alone.

        It borrows our groups, and needs no closing.
        """
        assert self.cfg_group is not None
        return Mesh(self.cfg_group, Group(self.device))

    def at_speeds(self, speeds: Speeds) -> "Mesh":
        """Return the same groups, with shares of work that follow these speeds of the ranks of `sp`."""
        size = self.sp.size // 2
        cfg_group = self.cfg_group and replace(
            self.cfg_group, known_speeds=speeds[self.cfg_rank * size :][:size]
        )
        return replace(self, sp=replace(self.sp, known_speeds=speeds), cfg_group=cfg_group)

    def calibrate(self) -> None:
        """Measure the groups that share a video. Every rank must call this."""
        for group in filter(None, (self.sp, self.cfg_group)):
            calibrate(group)

    def record_with(self, recorder: Recorder | None) -> None:
        """Have `recorder` time this mesh's collectives from now on."""
        for group in self.groups:
            group.state.recorder = recorder

    def check_open(self) -> None:
        if self.closed:
            raise WanSPError("This mesh was closed; parallelize the model again with one from init_mesh().")

    def close(self) -> None:
        """Destroy this mesh's groups. The world stays, for other meshes and for its owner.

        A rank that is failing leaves them be: NCCL's teardown waits for the peers, and they may be
        waiting for this rank's data.
        """
        was_open, self.closed = not self.closed, True
        for group in self.groups:
            if group.rings:
                group.rings.close()
        if was_open and sys.exc_info()[0] is None and not any(x.state.failure for x in self.groups):
            for process_group in (x for group in self.groups for x in (group.device_group, group.cpu_group)):
                if process_group is not None and dist.is_initialized():
                    dist.destroy_process_group(process_group)

    def __enter__(self) -> "Mesh":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def launched_world_size() -> int | None:
    """Return how many ranks run this program, or None if it was not started as a rank."""
    if is_world_initialized():
        return dist.get_world_size()
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        size = read_variable("WORLD_SIZE", range(1, 2**20))
        if size > 1:
            check_distributed(f"WORLD_SIZE={size}", IF_LEFT_OVER)
        return size
    return None


def check_not_launched(command: str) -> None:
    """Refuse to run a command that starts its own ranks as one of several ranks."""
    if (launched_world_size() or 1) > 1:
        raise InputError(f"{command} starts its own ranks; run it without torchrun, or {IF_LEFT_OVER}.")


def loopback_variables() -> dict[str, str]:
    """Return the variables that keep gloo and NCCL on the loopback interface, where its name is known."""
    name = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    if sys.platform == "win32":
        name = interface_variables(LOOPBACK).get("GLOO_SOCKET_IFNAME")
    interfaces = {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name} if name else {}
    return {**interfaces, "NCCL_RAS_ENABLE": "0"}  # Its diagnostic service listens on a fixed port.


def init_mesh(
    sp_degree: int | None = None, *, devices: Devices | None = None, device_speeds: SpeedsOption = "auto"
) -> Mesh:
    """Join torchrun's world, or adopt an initialized one. Every rank must call this.

    Args:
        sp_degree: How many ranks share one video; by default, all. Each run of that many ranks is
            one data-parallel replica.
        devices: One device for each rank of this machine; by default, its GPUs in order.
        device_speeds: A number for each of the `sp_degree` ranks, which their shares of the work
            follow; "measure"; or "auto", which measures if the GPUs are of different models.
    """
    return join_mesh(sp_degree, devices, device_speeds, cfg_groups=False)


def join_mesh(
    sp_degree: int | None, devices: Devices | None, device_speeds: SpeedsOption, cfg_groups: bool
) -> Mesh:
    world = launched_world_size() or 1
    degree = world if sp_degree is None else sp_degree
    check_count("sp_degree", degree, 1)
    if world % degree:
        is_in_doubt = world > 1 and not (dist.is_initialized() or dist.is_torchelastic_launched())
        raise InputError(
            f"sp_degree={degree} does not divide the {world} rank(s) that run this program; "
            f"start it with `wan-sp run --sp-degree {degree} SCRIPT`, or leave sp_degree out"
            + (f", or {IF_LEFT_OVER}." if is_in_doubt else ".")
        )
    read_speeds(device_speeds, degree)
    device = own_device(devices)
    if world == 1:
        return Mesh.solo(device)
    if not dist.is_initialized():
        enter_world(world)
    layout = [range(first, first + degree) for first in range(0, world, degree)]
    mesh = build_mesh(layout, device, cfg_groups=cfg_groups)
    return mesh.at_speeds(find_speeds(device_speeds, mesh.sp))


def build_mesh(
    layout: RankLayout, device: torch.device, is_supervised: bool = False, cfg_groups: bool = False
) -> Mesh:
    """Make the mesh whose sequence groups are the rows of `layout`. Every rank must call this.

    A group need not be contiguous ranks. Its members are numbered in rising order, as torch does.
    With `cfg_groups`, an even group is also cut in two.
    """
    rows = [tuple(sorted(row)) for row in layout]
    world = dist.get_world_size()
    if len({len(row) for row in rows}) != 1 or sorted(r for row in rows for r in row) != list(range(world)):
        raise InputError(f"The layout {rows} is not valid; name each of {world} ranks once, in equal groups.")
    if device.type == "cuda":
        torch.cuda.set_device(device)

    middle, is_odd = divmod(len(rows[0]), 2)
    cfg_layout = (
        [cfg_group for row in rows for cfg_group in (row[:middle], row[middle:])]
        if cfg_groups and not is_odd
        else []
    )
    transport, exchange = read_transport(device), read_exchange()
    own = _RankInfo((rows + cfg_layout, device.type, transport, exchange), nccl_gpu_id(device))
    infos = _gather_rank_infos(own)
    if any(info.settings != own.settings for info in infos):
        raise InputError(
            "The ranks differ in sp_degree, cfg_parallel, transport, exchange or kind of device; "
            "give all the same options."
        )
    if prepare_nccl([info.gpu for info in infos], dist.get_rank(), transport):
        transport = "nccl"
    elif _host_backend() == "fake":
        transport = "gloo"
    elif transport == "auto":
        transport = "shm" if device.type == "cuda" else "gloo"
    columns = [tuple(sorted(column)) for column in zip(*rows, strict=True)]
    join = partial(_join, device=device, transport=transport, is_supervised=is_supervised)
    mesh = Mesh(join(rows), join(columns), join(cfg_layout) if cfg_layout else None)
    for group in mesh.groups:
        group.state.exchange = exchange
    if not is_supervised and _host_backend() != "fake":  # A pool does so after its link check.
        mesh.calibrate()
    return mesh


class _RankInfo(NamedTuple):
    settings: tuple[object, ...]
    """What all ranks must agree on."""
    gpu: str | None


def _host_backend() -> str:
    """Return "gloo", except under torch's fake backend, in which one process traces what a rank would do."""
    return "fake" if dist.get_backend() == "fake" else "gloo"


def _gather_rank_infos(own: _RankInfo) -> list[_RankInfo]:
    size = dist.get_world_size()
    if _host_backend() == "fake":
        return [own] * size
    process_group = dist.new_group(backend="gloo")  # An adopted world may have only NCCL.
    world = Group(torch.device("cpu"), tuple(range(size)), dist.get_rank(), cpu_group=process_group)
    infos = world.all_gather_object(own)
    world.barrier()
    dist.destroy_process_group(process_group)
    return infos


def _join(groups: list[tuple[int, ...]], device: torch.device, transport: str, is_supervised: bool) -> Group:
    """Make every group, as torch requires of every rank, and return the one that holds this rank."""
    me, nccl = dist.get_rank(), transport == "nccl"
    mine = next(ranks for ranks in groups if me in ranks)
    if len(mine) == 1:
        return Group(device, mine)
    # Where nobody watches for deadlocks, torch's own timeouts must end them.
    timeout = process_group_timeout() if is_supervised or LAUNCHER_VARIABLE in os.environ else None
    new_group = partial(dist.new_group, timeout=timeout)
    on_host: dict[str, Any] = {"backend": _host_backend()}
    process_groups = {
        ranks: (
            new_group(
                list(ranks), **(nccl_options(device, timeout) if nccl else on_host), group_desc="wan_sp_data"
            ),
            new_group(list(ranks), **on_host, group_desc="wan_sp_control"),
        )
        for ranks in groups
    }
    staged = device.type != "cpu" and not nccl
    group = Group(device, mine, mine.index(me), *process_groups[mine], staged, is_supervised)
    if transport == "shm":
        group = with_rings_if_possible(group, timeout)

    # NCCL needs every rank in a group's first call, and later calls may be between two of them.
    # A pool makes that call in its link check, which has a time limit of its own.
    if not is_supervised:
        ones = [1] * group.size
        send, receive = torch.zeros(2, group.size, device=device)
        group.start_all_to_all(send, ones, receive, ones).wait()
    return group


def own_device(devices: Devices | None = None) -> torch.device:
    """Return this rank's device, among those of this machine."""
    world = launched_world_size() or 1
    devices = os.environ.get(DEVICES_VARIABLE) if devices is None else devices
    if "LOCAL_RANK" in os.environ and "LOCAL_WORLD_SIZE" in os.environ:
        return device_of_rank(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]), devices)
    # Other launchers do not say how many ranks are on this machine: assign its devices round robin.
    choices = resolve_devices(None, devices)
    is_by_variables = world > 1 and not dist.is_initialized()
    rank = read_variable("RANK", range(world)) if is_by_variables else dist.get_rank() if world > 1 else 0
    return choices[int(os.environ.get("LOCAL_RANK", rank)) % len(choices)]
