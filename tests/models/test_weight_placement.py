"""Where weights are kept, on a make-believe GPU whose size the test chooses."""

import logging

import pytest
import torch

import wan_sp
from support import models, uploads
from support.matrix import exhaustive
from support.models import assert_same, request
from support.ranks import job
from testbed.room import limit
from wan_sp.models.loading import checkpoint as checkpoints
from wan_sp.models.transformer import weight_placement as placing
from wan_sp.models.transformer.weight_placement import placement_of
from wan_sp.models.transformer.weights import WeightOptions
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.pool.future import polling
from wan_sp.sp_backend.rates import GroupRates
from wan_sp.vae.network import Network
from wan_sp.weights import placement_choice

LAYERS = 12
INPUTS = models.transformer_inputs("t2v", 1, 3, 6, 10)


def shrink(patch, size):
    """From now on the GPU has `size` bytes for weights, and activations take none."""
    limit(patch, HEADROOM_BYTES + size)
    patch.setattr(placing, "activation_bytes", lambda *_: HEADROOM_BYTES)
    patch.setattr(Network, "activation_bytes", lambda *_: HEADROOM_BYTES)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    model, path = models.transformer(num_layers=LAYERS), tmp_path_factory.mktemp("deep")
    model.save_pretrained(path)
    with torch.no_grad():
        return path, sum(x.nbytes for x in model.blocks.parameters()), model(**INPUTS).sample


@torch.no_grad()
def choose(mesh, folder, path, sizes, link=None, is_timed=False, ram=True):
    lines = []
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, sizes[mesh.sp.rank])
        patch.setattr(placement_choice.logger, "info", lambda text, *args: lines.append(text % args))
        with wan_sp.WanSPPipeline.from_pretrained(folder, transformer=path, devices="cpu") as pipe:
            rates = link and GroupRates(link, 12e9, 1e14, 1e14)
            patch.setattr(placement_of(pipe.transformer).group.state, "rates", rates)
            patch.setattr(placement_choice, "can_cache", lambda _: ram)
            if is_timed:
                patch.setattr(placement_choice, "_TIMED_DEVICES", ("cpu",))
            outputs = [pipe.transformer(**INPUTS).sample for _ in range(2)]
            return placement_of(pipe.transformer).division[:2], lines, outputs


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ((1, 1, 1), [("replicate", 12)] * 3),
        ((1, 0.9, 1), [("shard", 7)] * 3),
        ((1, 0.9, 0.3), [("replicate", 12), ("offload", 8), ("offload", 1)]),
    ],
)
def test_auto_keeps_what_fits_shards_on_every_rank_or_none_and_says_why(
    ranks, folder, deep, shares, expected
):
    path, size, stock = deep
    results = ranks(3).run(choose, folder(), path, [share * size for share in shares])
    for (division, _, outputs), own in zip(results, expected, strict=True):
        assert division == own
        assert_same(torch.stack(outputs), torch.stack([stock] * 2))
    (line,) = results[0][1]
    assert f"weight_placement={expected[0][0]!r}, the fastest that fits" in line


@pytest.mark.parametrize(
    ("link", "is_timed", "ram", "expected"),
    [
        (1e9, True, True, "offload"),
        (1e9, True, False, "shard"),
        (1e9, False, True, "shard"),
        (12e9, True, True, "shard"),
    ],
    ids=["slow link", "too little RAM", "CPU ranks", "fast link"],
)
def test_auto_weighs_shard_against_offload_by_the_link(ranks, folder, deep, link, is_timed, ram, expected):
    path, size, stock = deep
    results = ranks(2).run(choose, folder(), path, [0.9 * size] * 2, link, is_timed, ram)
    for (placement, _), _, outputs in results:
        assert placement == expected
        assert_same(torch.stack(outputs), torch.stack([stock] * 2))


@torch.no_grad()
def test_auto_chooses_again_for_another_video(load, deep, monkeypatch, caplog):
    path, size, _ = deep
    model = load(degree=1, transformer=path).transformer
    limit(monkeypatch, HEADROOM_BYTES + 2 * size)
    with caplog.at_level(logging.INFO, "wan_sp"):
        for rows in (2, 80, 2):
            model(**models.transformer_inputs("t2v", 1, 3, rows, 20))
    ours = [record for record in caplog.records if record.name.startswith("wan_sp")]
    assert [record.args[0] for record in ours] == ["replicate", "offload", "replicate"]


def bytes_on_device(worker, key):
    placement = placement_of(worker.objects[key])
    stream = placement._placed.stream
    shards = stream.shards._own.values() if stream.shards else ()
    tensors = [*worker.objects[key].blocks.parameters(), *stream._slots, *shards]
    return sum(x.untyped_storage().nbytes() for x in tensors if not x.is_meta)


@pytest.mark.parametrize(("placement", "share"), [("shard", 1 / 3), ("offload", 0)])
def test_a_rank_keeps_its_share_and_under_three_blocks(ranks, load, deep, placement, share):
    path, size, stock = deep
    model = load(degree=3, transformer=path, weight_placement=placement).transformer
    assert_same(model(**INPUTS).sample + 0, stock)
    for held in ranks(3).pool.submit(*job(bytes_on_device), model.handle.key).result():
        assert share * size <= held <= (share + 3 / LAYERS) * size


def prompts(mesh, folder, path, room, steps):
    """Return a warm prompt's latents, what it has uploaded, and the resident blocks of each expert."""
    experts = {"transformer": path, "transformer_2": path, "cfg_parallel": False}
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, room)
        with wan_sp.WanSPPipeline.from_pretrained(folder, devices="cpu", **experts) as pipe:
            patch.delattr(checkpoints, "open_weights")  # Blocks come back without it.
            for _ in range(2):
                gate = uploads.Gate(patch)
                latents = pipe(**request("a14b", **steps)).frames
            placements = (placement_of(x) for x in (pipe.transformer, pipe.transformer_2))
            return latents, gate.bytes, [list(x._placed.resident.indices) for x in placements]


@pytest.fixture(scope="module")
def deep_expert(tmp_path_factory):
    model, path = models.transformer("a14b", num_layers=LAYERS), tmp_path_factory.mktemp("expert")
    model.save_pretrained(path)
    return model, path, sum(x.nbytes for x in model.blocks[0].parameters())


@pytest.mark.parametrize(
    ("degree", "share", "steps", "uploaded"),
    [(2, 0.7, 4, 0), (2, 1, 2, 0), (1, 0.7, 2, 10), exhaustive(1, 0.7, 12, 16)],
    ids=["70%", "both", "70% on one rank", "long runs swap"],
)
def test_a_warm_prompt_uploads_little_and_no_first_block(
    ranks, folder, stock, deep_expert, degree, share, steps, uploaded
):
    """Of two experts of 12 blocks, 70% leaves one rank alone 14 blocks and two slots."""
    (model, path, block), call = deep_expert, {"num_inference_steps": steps, "guidance_scale": 1.0}
    call |= {"output_type": "latent"}
    expected = stock("a14b", transformer=model, transformer_2=model)(**request("a14b", **call)).frames
    for latents, size, resident in ranks(degree).run(
        prompts, folder("a14b"), path, share * 2 * LAYERS * block, call
    ):
        assert_same(latents, expected)
        assert size == uploaded * block
        assert all(0 in each for each in resident)


def test_the_transformer_is_evicted_for_the_vae(load, video, monkeypatch):
    pipe = load(degree=1)
    shrink(monkeypatch, size := placement_of(pipe.transformer).resident_bytes)
    monkeypatch.setattr(Network, "activation_bytes", lambda *_: HEADROOM_BYTES + size)
    assert_same(pipe(**request()).frames, video())
    assert placement_of(pipe.transformer).resident_bytes == 0


class Encoder:
    resident_bytes = 1

    def evict(self):
        self.resident_bytes = 0


def set_free(worker, size):
    if size is None:
        del worker.memory.free_bytes
    else:
        worker.memory.free_bytes = lambda: size


def resident_bytes(worker, key):
    return placement_of(worker.objects[key]).resident_bytes


@pytest.mark.parametrize(("free", "stays"), [(2 * HEADROOM_BYTES, 1), (0, 0)])
def test_the_callers_encoder_and_the_workers_free_memory_for_each_other(ranks, load, video, free, stays):
    pipe, encoder, pool = load(), Encoder(), ranks(2).pool
    pipe._executor.memory.evictables.add(encoder)
    pool.submit(*job(set_free), free)
    try:
        assert_same(pipe(**request(output_type="latent")).frames, video(output_type="latent"))
        assert encoder.resident_bytes == stays
        pipe._executor.free_memory(HEADROOM_BYTES)
        assert bool(pool.submit(*job(resident_bytes), pipe.transformer.handle.key).result()[0]) == stays
    finally:
        pool.submit(*job(set_free), None)


@torch.no_grad()
def test_what_a_script_changed_survives_stepping_aside(load):
    ours, stock = load(degree=1).transformer, models.transformer()
    for model in (ours, stock):
        model.blocks[0].attn1.to_v.weight.mul_(3)
        model.fuse_qkv_projections()
    placement_of(ours).give_up(1)
    assert placement_of(ours).resident_bytes == 0
    assert_same(ours(**INPUTS).sample, stock(**INPUTS).sample)


@torch.no_grad()
def test_a_cast_does_not_copy_the_file_into_host_memory(load):
    placement = placement_of(load(degree=1).to(torch.bfloat16).transformer)
    placement.give_up(1)
    assert placement.resident_bytes == 0  # Its blocks would have come back in their old dtype.
    assert {x.dtype for x in placement._sources.values()} == {torch.float32}


@torch.no_grad()
def test_auto_counts_the_loras(load, deep, monkeypatch):
    path, size, _ = deep
    shrink(monkeypatch, size)
    pipe, seen = load(degree=1, transformer=path), []
    lora = {"blocks.0.self_attn.q.diff": torch.zeros(48, 48)}
    for change in (lambda: pipe.load_lora_weights(lora), pipe.unload_lora_weights):
        change()
        pipe.transformer(**INPUTS)
        seen.append(placement_of(pipe.transformer).current)
    assert seen == ["offload", "replicate"]


@torch.no_grad()
@pytest.mark.parametrize("degree", [1, 2])
def test_a_model_that_the_script_loaded_can_be_streamed_and_still_works_afterwards(load, degree):
    model, expected = models.transformer(), models.transformer()(**INPUTS).sample
    with load(degree=degree, transformer=model, weight_placement="shard") as pipe:
        assert_same(pipe.transformer(**INPUTS).sample + 0, expected)
    assert_same(model(**INPUTS).sample, expected)


@torch.no_grad()
def test_layerwise_casting_works_on_streamed_weights(load):
    ours, stock = load(weight_placement="offload").transformer, models.transformer()
    for model in (ours, stock):
        model(**INPUTS)
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    assert_same(ours(**INPUTS).sample + 0, stock(**INPUTS).sample)


def current(worker, key):
    return placement_of(worker.objects[key]).current


def test_group_offloading_means_offload(ranks, load):
    pipe = load()
    pipe.transformer.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    pipe(**request(num_inference_steps=1, output_type="latent"))
    assert ranks(2).pool.submit(*job(current), pipe.transformer.handle.key).result() == ["offload"] * 2


def test_options_that_were_cancelled_on_their_way_are_taken_back(ranks, load):
    def cancel():
        raise KeyboardInterrupt

    model = load(weight_placement="shard").transformer
    with polling(cancel), pytest.raises(KeyboardInterrupt):
        model.set_up(WeightOptions("offload"))
    model.set_up(WeightOptions("shard"))
    model(**INPUTS).sample.resolve()
    assert ranks(2).pool.submit(*job(current), model.handle.key).result() == ["shard"] * 2


def test_running_out_of_memory_says_what_to_try(load):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    pipe = load(degree=1)
    pipe.transformer.blocks[1].register_forward_pre_hook(exhaust)
    with pytest.raises(wan_sp.WanSPError, match="try weight_placement='offload'") as raised:
        pipe(**request())
    assert isinstance(raised.value, torch.OutOfMemoryError)
