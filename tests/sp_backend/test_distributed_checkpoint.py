"""Checkpoints that ranks save without pickles between them are torch's own."""

import errno

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from wan_sp.sp_backend.distributed_checkpoint import load_tensors, save_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def whole():
    shapes = {"uneven": (5, 3), "one row": (1, 4), "replicated": (2, 2), "replicated too": (3,)}
    return {name: 1 + torch.arange(torch.Size(x).numel()).view(x).bfloat16() for name, x in shapes.items()}


def sharded(mesh, tensors):
    grid = DeviceMesh.from_group(mesh.sp.cpu_group, "cpu")
    return {
        name: x if "replicated" in name else distribute_tensor(x, grid, [Shard(0)], src_data_rank=None)
        for name, x in tensors.items()
    }


def save_and_load(mesh, ours, theirs):
    expected = sharded(mesh, whole())
    save_tensors(expected, ours, mesh)
    loaded = sharded(mesh, {name: torch.zeros_like(x) for name, x in whole().items()})
    load_tensors(loaded, dcp.FileSystemReader(theirs), mesh)
    for name, x in expected.items():
        assert torch.equal(*(y if "replicated" in name else y.to_local() for y in (x, loaded[name])))


def test_torch_reads_what_ranks_saved_and_they_read_what_it_saved(ranks, tmp_path):
    dcp.save(whole(), checkpoint_id=tmp_path / "theirs", no_dist=True)
    ranks(2).run(save_and_load, tmp_path / "ours", tmp_path / "theirs")
    loaded = {name: torch.zeros_like(x) for name, x in whole().items()}
    dcp.load(loaded, checkpoint_id=tmp_path / "ours", no_dist=True)
    torch.testing.assert_close(loaded, whole(), rtol=0, atol=0)
    assert len(dcp.FileSystemReader(tmp_path / "ours").read_metadata().storage_data) == 6  # Each piece once.


def fail_on_the_second(mesh, folder):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        if mesh.sp.rank == 1:
            patch.setattr(dcp.FileSystemWriter, "write_data", full_disk)
        with pytest.raises(dcp.CheckpointException) as caught:
            save_tensors(whole(), folder, mesh)
    return {rank: error.errno for rank, (error, _) in caught.value.failures.items()}


def test_a_failure_on_one_rank_is_raised_on_all_and_leaves_no_index(ranks, tmp_path):
    assert ranks(2).run(fail_on_the_second, tmp_path) == [{1: errno.ENOSPC}] * 2
    assert not (tmp_path / ".metadata").exists()
