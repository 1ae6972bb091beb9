"""Each collective, and its backward, against the same indexing done in one process."""

import dataclasses

import pytest
import torch

from wan_sp.sp_backend import collectives

SIZES = (3, 0, 2, 1)  # Uneven, and one rank has nothing.


def values(*shape, seed):
    """Strided, as real parts are."""
    return torch.randn(shape[::-1], generator=torch.Generator().manual_seed(seed)).T


def inputs_of(name, rank):
    if name == "all_to_all":
        return [values((rank + peer) % 3, 2, seed=10 * rank + peer) for peer in range(4)]
    return [values(2, SIZES[rank], seed=rank)]


def distributed(name, inputs, group):
    rank, x = group.rank, inputs[0]
    if name == "all_to_all":
        return torch.cat(collectives.all_to_all(inputs, [((rank + peer) % 3, 2) for peer in range(4)], group))
    if name == "neighbours":
        parts = {} if group.next is None else {group.next: x}
        shapes = {} if group.previous is None else {group.previous: (2, SIZES[group.previous])}
        return collectives.neighbour_exchange(parts, shapes, x, group)[max(0, rank - 1)]
    return collectives.all_gather(x, SIZES, 1, group)


def plain(name, inputs, rank):
    return {
        "all_to_all": lambda: torch.cat([parts[rank] for parts in inputs]),
        "neighbours": lambda: inputs[rank - 1][0] if rank else torch.empty(0),
        "gather": lambda: torch.cat([parts[0] for parts in inputs], 1),
    }[name]()


def loss(output, rank):
    return (output * (1 + rank)).sin().sum()


def forward_and_backward(mesh, name, staged):
    group = dataclasses.replace(mesh.sp, staged=staged)
    inputs = [x.requires_grad_() for x in inputs_of(name, group.rank)]
    output = distributed(name, inputs, group)
    loss(output, 0 if name == "gather" else group.rank).backward()
    return output, [x.grad for x in inputs]


@pytest.mark.parametrize("staged", [False, True], ids=["direct", "staged"])
@pytest.mark.parametrize("name", ["all_to_all", "neighbours", "gather"])
def test_values_and_gradients_are_those_of_one_process(ranks, name, staged):
    inputs = [[x.requires_grad_() for x in inputs_of(name, rank)] for rank in range(4)]
    outputs = [plain(name, inputs, rank) for rank in range(4)]
    counted = (
        [0] if name == "gather" else range(4)
    )  # After a gather, the ranks compute one and the same loss.
    sum(loss(outputs[rank], rank) for rank in counted).backward()

    for rank, (output, grads) in enumerate(ranks(4).run(forward_and_backward, name, staged)):
        assert torch.equal(output, outputs[rank])
        expected = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs[rank]]
        torch.testing.assert_close(grads, expected)


def broadcast_from_rank_2(mesh, staged):
    flat = torch.arange(3.0) + 10 * mesh.sp.rank
    dataclasses.replace(mesh.sp, staged=staged).start_broadcast(flat, source=2).wait()
    return flat.tolist()


@pytest.mark.parametrize("staged", [False, True], ids=["direct", "staged"])
def test_a_broadcast_gives_every_rank_the_sources_values(ranks, staged):
    assert ranks(4).run(broadcast_from_rank_2, staged) == [[20, 21, 22]] * 4


def gather_as(mesh, dtype):
    shard = torch.full((SIZES[mesh.sp.rank],), mesh.sp.rank).to(dtype)
    return collectives.all_gather(shard, SIZES, 0, mesh.sp)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64])
def test_any_dtype_travels(ranks, dtype):
    for whole in ranks(4).run(gather_as, dtype):
        assert whole.dtype == dtype
        assert whole.float().tolist() == [0, 0, 0, 2, 2, 3]
