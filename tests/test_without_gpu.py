"""What only a GPU would show, as far as it can be had without one: devices, streams, and memory traffic."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import wan_sp
from support import models, streams
from support.matrix import exhaustive
from support.processes import PROGRAMS, python
from testbed import traffic
from wan_sp.models.transformer.weight_placement import placement_of
from wan_sp.models.transformer.weights import WeightOptions, set_up_weights
from wan_sp.sp_backend.attention import ulysses
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.weights.division import Division
from wan_sp.weights.placement_choice import PlacementChoice
from wan_sp.weights.sources import MergeSchedule
from wan_sp.weights.upload import Uploader

IN_PART = {"some shards": Division("shard", 1, 3), "merged copies": Division("offload", 1, 3)}
FAULTS = {
    "a collective is not awaited": (streams.Work, "wait", lambda work: [each.wait() for each in work.works]),
    "a block's weights are not awaited": (Uploader, "wait", lambda _, upload: upload.result()),
    "a piece of the ring is filled too soon": (streams.Event, "synchronize", lambda _: None),
}


def test_no_tensor_is_left_on_the_cpu_of_a_fake_device(tmp_path):
    assert python(PROGRAMS / "on_fake_device.py", cwd=tmp_path).stdout.split()[-1] == "passed"


def races(mesh, work, fault=None):
    model, inputs = (
        models.transformer(num_attention_heads=5, num_layers=3),
        models.transformer_inputs("t2v", 2, 3, 6, 10),
    )
    wan_sp.parallelize_transformer(model, mesh, fp8_exchange=work == "shard")
    with pytest.MonkeyPatch.context() as patch, streams.StreamOrder().watching() as order:
        patch.setattr(ulysses, "PIECE_TOKENS", 5)
        if fault:
            patch.setattr(*FAULTS[fault])
        if work == "training":
            model(**inputs).sample.sum().backward()
            wan_sp.reduce_gradients(model, mesh)
        elif work == "vae":
            wan_sp.parallelize_vae(vae := models.vae(), mesh, "rows")
            vae.encode(vae.decode(models.randn(1, 16, 2, 3, 1)).sample)
        else:
            set_up_weights(model, WeightOptions("shard"), mesh.sp, DeviceMemory(mesh.device))
            placement_of(model).evict()  # So that the first forward loads the weights.
            placement_of(model).wanted = "auto" if work in IN_PART else work
            if work in IN_PART:
                patch.setattr(PlacementChoice, "choose", lambda *_: IN_PART[work])
                keys = placement_of(model)._sources.keys()
                placement_of(model)._merge = lambda _, x: x * 1
                placement_of(model)._merge_schedule = lambda: MergeSchedule(early=keys, costly=keys)
            with torch.no_grad():
                for _ in range(3 if work == "merged copies" else 2):
                    model(**inputs)
    return order.races


@pytest.mark.parametrize(
    "work", [exhaustive("replicate"), "shard", exhaustive("offload"), *IN_PART, "training", "vae"]
)
def test_no_two_streams_touch_a_buffer_in_no_fixed_order(ranks, work):
    assert ranks(2).run(races, work) == [[], []]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_missing_wait_would_be_found(ranks, fault):
    assert all(ranks(2).run(races, "offload", fault))


@pytest.mark.parametrize("wait", ["synchronize", "query"])
def test_a_thread_that_refills_a_buffer_too_soon_would_be_found(wait):
    def refill(host, device):
        with torch.cpu.stream(torch.cpu.Stream()):
            device.copy_(host[:2])
            (copied := torch.cpu.Event()).record()
        host[2:].zero_()
        getattr(copied, wait)()
        host[:2].fill_(1)

    with streams.StreamOrder().watching() as order, ThreadPoolExecutor(1) as thread:
        thread.submit(refill, torch.empty(4), torch.empty(2)).result()
    assert order.races == ([] if wait == "synchronize" else [("copy_.default", "fill_.Scalar")])


@pytest.mark.parametrize(
    ("case", "most"),
    [
        ("bf16", 80),
        ("scaled fp8, two LoRAs", 105),
        ("the same with fp8_matmul", 115),
        ("bf16, fp8_exchange", 95),
    ],
)
def test_a_block_moves_few_bytes(ranks, tmp_path, case, most):
    """No block can do with less than 50, so that much shows that the count sees it."""
    assert 50 < sum(traffic.of_forward(ranks(2).pool, tmp_path, traffic.CASES[case]).values()) <= most


@pytest.mark.exhaustive
def test_splitting_adds_little_to_the_bytes_of_a_backward(ranks):
    whole, split = (sum(traffic.of_backward(ranks(degree).pool).values()) for degree in (1, 2))
    assert 100 < whole < split <= 1.25 * whole
