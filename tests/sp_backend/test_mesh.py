import pytest
import torch
import torch.distributed as dist

import wan_sp
from wan_sp.sp_backend.collectives import all_gather, neighbour_exchange
from wan_sp.sp_backend.mesh import build_mesh


def use_interleaved_groups(outer):
    with build_mesh([[0, 2], [1, 3]], outer.device) as mesh:
        me, sp = torch.tensor([dist.get_rank()]), mesh.sp
        peer = sp.next if sp.is_leader else sp.previous
        last = me.clone()
        sp.start_broadcast(last, source=1).wait()
        return {
            "sp": all_gather(me, [1, 1], 0, sp).tolist(),
            "dp": all_gather(me, [1, 1], 0, mesh.dp).tolist(),
            "last": last.item(),
            "neighbour": neighbour_exchange({peer: me}, {peer: (1,)}, me, sp)[peer].item(),
            "leader": sp.broadcast_object(me.item()),
        }


def test_groups_need_not_be_contiguous(ranks):
    seen = ranks(4).run(use_interleaved_groups)
    assert seen[1] == {"sp": [1, 3], "dp": [0, 1], "last": 3, "neighbour": 3, "leader": 1}
    assert seen[2] == {"sp": [0, 2], "dp": [2, 3], "last": 2, "neighbour": 0, "leader": 0}


def adopt_and_close(outer):
    before = len(dist.distributed_c10d._world.pg_map)
    with wan_sp.init_mesh(2, devices="cpu") as mesh:
        groups = mesh.sp.ranks, mesh.dp.ranks
    with pytest.raises(wan_sp.WanSPError, match="closed"):
        mesh.check_open()
    return groups, len(dist.distributed_c10d._world.pg_map) - before


def test_an_initialized_world_is_adopted_and_left_as_it_was(ranks):
    assert ranks(4).run(adopt_and_close)[3] == (((2, 3), (1, 3)), 0)


def fail_within_a_mesh(outer):
    before = len(dist.distributed_c10d._world.pg_map)
    with pytest.raises(MemoryError), wan_sp.init_mesh(devices="cpu"):
        raise MemoryError
    return len(dist.distributed_c10d._world.pg_map) - before


def test_a_failing_rank_does_not_wait_for_its_peers_in_a_teardown(ranks):
    data_and_control = 2
    assert ranks(2).run(fail_within_a_mesh) == [data_and_control] * 2


def refuse_bad_meshes(outer):
    with pytest.raises(wan_sp.WanSPError, match="does not divide the 4"):
        wan_sp.init_mesh(3)
    with pytest.raises(wan_sp.WanSPError, match="each of 4 ranks once"):
        build_mesh([[0, 1], [1, 2]], outer.device)
    with pytest.raises(wan_sp.WanSPError, match="ranks differ in sp_degree"):
        wan_sp.init_mesh(2 if outer.sp.is_leader else 4, devices="cpu")
    return "refused"


def test_a_bad_mesh_is_refused_on_every_rank(ranks):
    assert ranks(4).run(refuse_bad_meshes) == ["refused"] * 4


def test_one_process_needs_no_process_group():
    assert wan_sp.init_mesh().sp.size == 1
    assert not dist.is_initialized()
    with pytest.raises(wan_sp.WanSPError, match="wan-sp run --sp-degree 2"):
        wan_sp.init_mesh(2)
