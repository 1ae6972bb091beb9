"""When weights travel: beside a forward, clear of its exchanges, and block by block."""

import pytest
import torch

import wan_sp
from support import models, streams, uploads
from support.models import assert_same
from support.placement_suite import PlacementSuite, Subject, after_block
from wan_sp.models.transformer import weight_placement as placing
from wan_sp.models.transformer.weight_placement import placement_of
from wan_sp.models.transformer.weights import WeightOptions, set_up_weights
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.weights import upload

LAYERS = 4
PLACEMENTS = ["replicate", "shard", "offload"]
INPUTS = models.transformer_inputs("t2v", 1, 3, 6, 10)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def expected():
    return models.transformer(num_layers=LAYERS)(**INPUTS).sample.detach()


def cold(placement, mesh=None, memory=None):
    """A transformer whose blocks are in host memory."""
    model, mesh = models.transformer(num_layers=LAYERS), mesh or Mesh.solo(torch.device("cpu"))
    wan_sp.parallelize_transformer(model, mesh)
    set_up_weights(model, WeightOptions("offload"), mesh.sp, memory or DeviceMemory(mesh.device))
    placement_of(model).evict()
    placement_of(model).wanted = placement
    return model


class TestDiffusers(PlacementSuite):
    @pytest.fixture
    def build(self, expected, monkeypatch):
        monkeypatch.setattr(placing, "activation_bytes", lambda *_: 0)

        def build(placement, memory=None, is_plain=False):
            model = cold(placement, memory=memory)

            def run(may_overlap=True):  # It finds a script's hooks by itself.
                return model(**INPUTS).sample

            def share_on_device():
                parameters = list(model.blocks.parameters())
                return sum(not x.is_meta for x in parameters) / len(parameters)

            return Subject(
                placement_of(model),
                model.blocks,
                run,
                lambda result: assert_same(result, expected),
                lambda: models.transformer(num_layers=LAYERS).blocks,
                share_on_device,
            )

        return build


@torch.inference_mode()
def with_delays(mesh, placement):
    with pytest.MonkeyPatch.context() as patch:
        uploads.delay(patch, seed=mesh.sp.rank)
        model = cold(placement, mesh)
        outputs = [model(**INPUTS).sample for _ in range(2)]
        if mesh.sp.rank == 1:
            placement_of(model).evict()
        return torch.stack([*outputs, model(**INPUTS).sample]), len(uploads.threads())


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_cold_warm_and_one_cold_rank_give_the_stock_result_with_delays(ranks, expected, placement):
    for outputs, threads in ranks(2).run(with_delays, placement):
        assert_same(outputs, torch.stack([expected] * 3))
        assert threads == 0


@torch.no_grad()
def overlaps(mesh):
    """For each block but the first, how many exchanges and matmuls may run beside its copies."""
    with streams.StreamOrder().watching() as order, pytest.MonkeyPatch.context() as patch:
        blocks, read = [], upload._Ring.upload

        def noted(ring, *args):
            start, done = len(order.launches), read(ring, *args)
            blocks.append([x for x in order.launches[start:] if x.stream is ring._stream])
            return done

        patch.setattr(upload._Ring, "upload", noted)
        cold("offload", mesh)(**INPUTS)

    def beside(copies, name):
        others = (x for x in order.launches if name in x.name)
        return sum(not (x.precedes(copies[0]) or copies[-1].precedes(x)) for x in others)

    return [(beside(x, "collective"), beside(x, "mm")) for x in blocks[1:]]


def test_offloads_copies_run_beside_matmuls_and_never_beside_an_exchange(ranks):
    for blocks in ranks(2).run(overlaps):
        assert [(exchanges, matmuls > 0) for exchanges, matmuls in blocks] == [(0, True)] * (LAYERS - 1)


def test_a_half_loaded_model_can_be_edited_saved_and_cast(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        stops = iter([interrupt, int])
        after_block(patch, 0, lambda: next(stops)())
        ours, stock = cold("replicate"), models.transformer(num_layers=LAYERS)
    with pytest.raises(KeyboardInterrupt):
        ours(**INPUTS)
    assert [x.scale_shift_table.is_meta for x in ours.blocks] == [False, True, True, True]
    for model in (ours, stock):
        model.blocks[0].attn1.to_v.weight.data.mul_(3)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    for model in (ours, stock):
        model.blocks.double()
    assert uploads.threads() == []
    for model in (ours, stock):
        model.blocks.float()
    assert_same(ours(**INPUTS).sample, stock(**INPUTS).sample)
