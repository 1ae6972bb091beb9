"""The shared-memory transport, on small rings with random delays. Its faults are in `tests/faults`."""

import errno
import mmap
import random
import socket
import threading
from datetime import timedelta
from multiprocessing import connection
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import wan_sp
from support import models, windows
from support.models import assert_same
from support.rings import on_rings
from support.streams import Event, Stream, StreamOrder
from wan_sp.sp_backend import transport
from wan_sp.sp_backend.collectives import all_gather
from wan_sp.sp_backend.shm import segment

DEGREES = pytest.mark.parametrize("degree", [2, 3, 4])


def post_at_random(group, chance, seed):
    """Post a transfer of any kind and size. Return it, with its buffers and what they should come to hold."""
    ranks, me = range(group.size), group.rank
    sizes = [[chance.choice([0, 1, 250, 1000, 1001, 5003]) for _ in ranks] for _ in ranks]
    parts = [[models.randn(sizes[a][b], seed=100 * seed + 10 * a + b) for b in ranks] for a in ranks]
    expected, kind, source = [row[me] for row in parts], chance.randrange(3), chance.choice(ranks)
    if kind == 0:
        receive = torch.empty(sum(map(len, expected)))
        transfer = group.start_all_to_all(torch.cat(parts[me]), sizes[me], receive, list(map(len, expected)))
        return transfer, [receive], [torch.cat(expected)]
    if kind == 1:
        receive = {peer: torch.empty_like(expected[peer]) for peer in ranks if peer != me}
        transfer = group.start_send_recv({peer: parts[me][peer] for peer in receive}, receive)
        return transfer, list(receive.values()), [expected[peer] for peer in receive]
    flat = parts[source][0] * (me == source)
    return group.start_broadcast(flat, source), [flat], [parts[source][0]]


@torch.inference_mode()
def exchange_at_random(mesh):
    """Many transfers are in flight, and each rank awaits them in an order of its own."""
    chance, results = random.Random(0), []
    with (
        on_rings(mesh) as own,
        mock.patch.multiple(torch.distributed, all_to_all_single=None, broadcast=None),
    ):
        posted = [post_at_random(own.sp, chance, seed) for seed in range(30)]
        for transfer, buffers, expected in random.Random(mesh.sp.rank).sample(posted, len(posted)):
            transfer.wait()
            results.append(all(map(torch.equal, buffers, expected)))
    return results


@DEGREES
def test_any_transfers_bring_the_right_bytes(ranks, degree):
    assert ranks(degree).run(exchange_at_random) == [[True] * 30] * degree


def output_and_gradients(mesh):
    model, inputs = models.transformer(), models.transformer_inputs("t2v", 2, 3, 6, 10)
    if mesh:
        wan_sp.parallelize_transformer(model, mesh)
    (output := model(**inputs).sample).square().mean().backward()
    if mesh:
        wan_sp.reduce_gradients(model, mesh)
    return output.detach(), {name: x.grad for name, x in model.named_parameters()}


@torch.no_grad()
def decoded(mesh):
    vae = models.vae()
    if mesh:
        wan_sp.parallelize_vae(vae, mesh)
    return vae.decode(models.randn(1, 16, 2, 5, 3)).sample


def models_on_rings(mesh):
    with on_rings(mesh) as own:
        return *output_and_gradients(own), decoded(own)


@DEGREES
def test_outputs_and_gradients_are_stocks(ranks, degree):
    (output, gradients), video = output_and_gradients(None), decoded(None)
    for ours in ranks(degree).run(models_on_rings):
        assert_same(ours[0], output)
        torch.testing.assert_close(ours[1], gradients, rtol=1e-4, atol=1e-6)
        assert_same(ours[2], video)


@torch.no_grad()
def races(mesh, exchange, skipped):
    """Return the races in a forward, and how many streams it used."""
    model, inputs = models.transformer(), models.transformer_inputs("t2v", 1, 2, 6, 10)
    order, group = StreamOrder(), mesh.sp
    with order.watching(), pytest.MonkeyPatch.context() as patch, on_rings(mesh) as own:
        patch.setattr(group.state, "exchange", exchange)
        if skipped:
            patch.setattr({"wait_event": Stream, "synchronize": Event}[skipped], skipped, lambda *_: None)
        wan_sp.parallelize_transformer(model, own)
        output = model(**inputs).sample
    assert_same(output, models.transformer()(**inputs).sample)
    return order.races, len({launch.stream for launch in order.launches})


@pytest.mark.parametrize("exchange", ["ulysses", "input"])
def test_the_copies_run_on_side_streams_in_a_safe_order(ranks, exchange):
    assert ranks(3).run(races, exchange, None) == [([], 1 + 2 * 2)] * 3


@pytest.mark.parametrize("skipped", ["wait_event", "synchronize"])
def test_a_missing_wait_would_be_noticed(ranks, skipped):
    assert all(found for found, _ in ranks(2).run(races, "ulysses", skipped))


def hand_overs_before_their_copies_ended(mesh):
    """The peer is another process, so the order of streams cannot show that it reads or writes too soon."""
    order, early, counts = StreamOrder(), [], {}
    send_bytes = connection.Connection.send_bytes

    def checked(self, data):
        copies = [x for x in order.launches if x.stream is order.current and x.name.startswith("copy_")]
        if threading.current_thread().name == "wan-sp-ring":
            index = counts[order.current] = counts.get(order.current, -1) + 1
            early.append(not copies[index].precedes(order.host))
        send_bytes(self, data)

    with order.watching(), mock.patch.object(connection.Connection, "send_bytes", checked):  # noqa: SIM117
        with on_rings(mesh) as own:
            all_gather(torch.ones(2500), [2500] * 2, 0, own.sp)
    return early


def test_a_slot_is_handed_over_only_once_its_copy_has_ended(ranks):
    assert ranks(2).run(hand_overs_before_their_copies_ended) == [[False] * 20] * 2


def shared_memory_of(process):
    return sum(x.size for x in process.memory_maps() if x.path.startswith("/dev/shm"))


def what_a_large_message_costs(mesh):
    process = psutil.Process()

    def held():
        return shared_memory_of(process), process.num_fds(), threading.active_count()

    before, group = held(), transport.with_rings(mesh.sp)
    whole = all_gather(torch.full((2**24,), float(group.rank)), [2**24] * 2, 0, group)
    during = shared_memory_of(process) - before[0]
    names = [x.path for x in process.memory_maps() if "shm/wan-sp" in x.path and Path(x.path).exists()]
    group.rings.close()
    return whole.view(2, -1).mean(1).tolist(), during, names, held() == before


def test_the_rings_are_bounded_have_no_name_and_go_when_closed(ranks):
    assert ranks(2).run(what_a_large_message_costs) == [([0, 1], 2**25, [], True)] * 2


def mistake(mesh, kind):
    group, peer = transport.with_rings(mesh.sp, timedelta(seconds=0.2 if kind == "silence" else 60)), 1
    try:
        if group.rank == 0:
            group.start_send_recv({}, {peer: torch.empty(3)}).wait()
        elif kind == "size":
            group.start_send_recv({0: torch.ones(4)}, {}).wait()
        elif kind == "hang-up":
            group.rings.close()
    except RuntimeError as error:
        return str(error)
    finally:
        mesh.sp.barrier()
        group.rings.close()


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("size", "Rank 1 sent 16 bytes where 12 were expected."),
        ("hang-up", "The connection to rank 1 was closed."),
        ("silence", "Timed out after 0.2 s of waiting for another rank."),
    ],
)
def test_a_peer_that_is_out_of_step_is_an_error(ranks, kind, said):
    assert ranks(2).run(mistake, kind)[0] == said


def hindered(mesh, obstacle):
    """Only the last rank meets the obstacle."""
    target, name, replacement = {
        "full": (segment.mmap, "mmap", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left"))),
        "apart": (connection, "SocketClient", mock.Mock(side_effect=OSError(errno.ENOENT, "No such file"))),
        "hosts": (socket, "gethostname", lambda: "elsewhere"),
    }[obstacle]
    with pytest.MonkeyPatch.context() as patch, mock.patch.object(transport, "logger") as logger:
        patch.setenv("WAN_SP_TRANSPORT", "shm")
        if mesh.sp.next is None:
            patch.setattr(target, name, replacement)
        group = transport.with_rings_if_possible(mesh.sp, None)
    said = [words % tuple(values) for (words, *values), _ in logger.warning.call_args_list]
    return group.transport, said, all_gather(torch.tensor([group.rank]), [1] * 3, 0, group).tolist()


@pytest.mark.parametrize(
    ("obstacle", "said"),
    [
        ("full", "(No space left); make room in /dev/shm"),
        ("apart", "No such file"),
        ("hosts", "several hosts"),
    ],
)
def test_without_shared_memory_all_ranks_use_gloo_and_one_says_why(ranks, obstacle, said):
    transports, messages, results = zip(*ranks(3).run(hindered, obstacle), strict=True)
    assert (transports, results) == (("gloo",) * 3, ([0, 1, 2],) * 3)
    ((message,), [], []) = messages
    assert message.startswith("Ranks [0, 1, 2] use gloo, which is slower")
    assert said in message


def as_on_windows(mesh):
    """Sections have names and no files, there is no /dev/shm, and no descriptor can be passed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segment, "is_windows", lambda: True)
        patch.setattr(mmap, "mmap", windows.Mapping)
        for name in ("shared_folder", "reduction", "tempfile"):
            patch.delattr(segment, name)
        return exchange_at_random(mesh)


def test_windows_named_sections_serve_as_well(ranks):
    assert ranks(3).run(as_on_windows) == [[True] * 30] * 3


@pytest.mark.parametrize("status", [0, 2])
def test_a_gpus_ring_is_pinned_for_as_long_as_it_is_used(monkeypatch, caplog, status):
    runtime, memory = mock.Mock(**{"cudaHostRegister.return_value": status}), torch.empty(8)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("CUDA error: out of memory")))
    with segment.pinned(memory, torch.device("cuda", 0)):
        assert runtime.mock_calls == [mock.call.cudaHostRegister(memory.data_ptr(), 32, 0)]
    assert runtime.cudaHostUnregister.called != bool(status)
    assert ("could not be pinned" in caplog.text) == bool(status)
