"""`cfg_parallel`, in a pool and where every rank runs the script."""

import pytest

import wan_sp
from support import caches, models
from support.matrix import matrix
from support.models import assert_same, distance, request
from support.ranks import job
from testbed import faults
from testbed.waiting import eventually
from wan_sp.models.transformer import memory_estimate
from wan_sp.models.transformer.weight_placement import placement_of
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.weights.division import Division
from wan_sp.weights.placement_choice import PlacementChoice

TOKENS = 45
EXECUTORS = ["pool", "own ranks"]
EMBEDDINGS = ["prompt_embeds", "negative_prompt_embeds"]


def watch(model):
    """Grows, at each forward that this rank runs, by how many tokens it has."""
    tokens = []
    model.blocks[0].ffn.net[2].register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[1]))
    return tokens


def watch_worker(worker, key):
    worker.tokens = watch(worker.objects[key])


def seen_by_worker(worker):
    return worker.tokens


def steer(pipe, step, timestep, tensors):
    """New prompts at every step, and no guidance in the third and the fourth."""
    pipe._guidance_scale = 1.0 if step in (1, 2) else 5.0
    return {name: tensors[name] + 0.02 * sign for name, sign in zip(EMBEDDINGS, (1, -1), strict=True)}


STEERED = {
    "num_inference_steps": caches.STEPS,
    "callback_on_step_end": steer,
    "callback_on_step_end_tensor_inputs": EMBEDDINGS,
}


def generate(pipe, kind="t2v", cache=None, is_steered=False, **changes):
    if cache:
        caches.enable(pipe, cache)
    return pipe(**request(kind, output_type="latent", **changes | STEERED if is_steered else changes)).frames


def on_own_ranks(mesh, folder, options, call):
    with models.our_class(call.get("kind", "t2v")).from_pretrained(folder, devices="cpu", **options) as pipe:
        tokens = watch(pipe.transformer)
        return generate(pipe, **call), tokens


@pytest.fixture
def run(executor, ranks, load, folder, stock):
    """Checks the result against stock, and gives the tokens of each rank's forwards."""

    def run(degree, options, **call):
        kind = call.get("kind", "t2v")
        if executor == "pool":
            pipe, pool = load(kind, degree, **options), ranks(degree).pool
            pool.submit(*job(watch_worker), pipe.transformer.handle.key, local=True)
            results = [generate(pipe, **call)]
            tokens = pool.submit(*job(seen_by_worker), local=True).result()
        else:
            results, tokens = zip(*ranks(degree).run(on_own_ranks, folder(kind), options, call), strict=True)
        expected = generate(stock(kind), **call)
        for ours in results:
            assert_same(ours, expected)
        return list(tokens)

    return run


LAYOUTS = {
    "two ranks": (2, {}, [[45, 45]] * 2),
    "four ranks": (4, {}, [[24, 24], [21, 21]] * 2),
    "offload": (2, {"weight_placement": "offload"}, [[45, 45]] * 2),
    "off": (2, {"cfg_parallel": False}, [[24] * 4, [21] * 4]),
    "three ranks": (3, {}, [[15] * 4] * 3),
    "shard": (2, {"weight_placement": "shard"}, [[24] * 4, [21] * 4]),
    "unequal": (2, {"device_speeds": "2,1"}, [[30] * 4, [15] * 4]),
    "unequal, forced": (2, {"device_speeds": "2,1", "cfg_parallel": True}, [[45, 45]] * 2),
    "equal groups": (4, {"device_speeds": "2,1,1,2"}, [[30, 30], [15, 15], [15, 15], [30, 30]]),
}


@matrix(layout=LAYOUTS, executor=EXECUTORS)
def test_each_cfg_group_runs_one_pass_where_that_helps(run, layout):
    degree, options, tokens = LAYOUTS[layout]
    assert run(degree, options) == tokens


@pytest.mark.exhaustive
@pytest.mark.parametrize("executor", EXECUTORS)
def test_eight_ranks_form_two_groups_of_four(run):
    assert run(8, {}) == [[12, 12]] * 3 + [[9, 9]] + [[12, 12]] * 3 + [[9, 9]]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_at_guidance_one_all_ranks_share_the_sequence(run):
    assert run(2, {"cfg_parallel": True}, guidance_scale=1.0) == [[24, 24], [21, 21]]


@matrix(placement=["auto", "shard"], executor=EXECUTORS)
def test_a_callback_changes_the_prompts_and_pauses_guidance(run, placement):
    first, *_ = run(4, {"cfg_parallel": True, "weight_placement": placement}, is_steered=True)
    assert first == [24, 24, 12, 12, 24, 24]


@matrix(cache=caches.CACHES, executor=EXECUTORS)
def test_step_caches_keep_their_state_while_guidance_pauses(run, stock, cache):
    first, second = run(2, {}, cache=cache, is_steered=True)
    assert distance(*(generate(stock(), cache=x, is_steered=True) for x in (cache, None))) > 1e-3
    if cache in ("PyramidAttentionBroadcast", "Faster"):  # One pass reuses what the other computed.
        assert ({*first}, {*second}) == ({24}, {21})
    else:
        assert {*first, *second} == {TOKENS}


def test_cfg_parallel_is_refused_where_it_cannot_work(load):
    for degree in (1, 3):
        with pytest.raises(wan_sp.WanSPError, match=f"even number of ranks, not {degree}"):
            load(degree=degree, cfg_parallel=True)
    with pytest.raises(wan_sp.WanSPError, match="PyramidAttentionBroadcastConfig hands one guidance pass"):
        generate(load(cfg_parallel=True), cache="PyramidAttentionBroadcast")


def meet(model, folder, rank):
    """Its forward cannot end before the other rank's has begun."""

    def wait(*_):
        (folder / str(rank)).touch()
        assert eventually((folder / str(1 - rank)).exists), "The other pass has not begun."

    model.proj_out.register_forward_pre_hook(wait)


def meet_in_worker(worker, key, folder):
    meet(worker.objects[key], folder, worker.mesh.sp.rank)


def meet_on_own_ranks(mesh, model, folder):
    with wan_sp.WanSPPipeline.from_pretrained(model, devices="cpu", cfg_parallel=True) as pipe:
        meet(pipe.transformer, folder, mesh.sp.rank)
        return generate(pipe)


def test_the_passes_run_at_the_same_time(ranks, load, folder, stock, tmp_path_factory):
    pipe, expected = load(), generate(stock())
    place = tmp_path_factory.mktemp("pool")
    ranks(2).pool.submit(*job(meet_in_worker), pipe.transformer.handle.key, place, local=True)
    assert_same(generate(pipe), expected)
    for ours in ranks(2).run(meet_on_own_ranks, folder(), tmp_path_factory.mktemp("own")):
        assert_same(ours, expected)


def test_the_same_workers_serve_both_layouts(ranks, load, stock):
    pipe, pool = load(), ranks(2).pool
    workers = pool.pids
    pool.submit(faults.count_attentions, local=True).result()
    for scale in (5.0, 1.0, 5.0):
        assert_same(generate(pipe, guidance_scale=scale), generate(stock(), guidance_scale=scale))
        assert pool.submit(faults.count_attentions, local=True).result() == [2, 2]
    assert pool.pids == workers


def on_a_small_gpu(mesh, folder, spare_tokens):
    """Only the last rank's GPU is small. A token takes a byte."""
    with (
        wan_sp.WanSPPipeline.from_pretrained(folder, devices="cpu") as pipe,
        pytest.MonkeyPatch.context() as patch,
    ):
        tokens, size = watch(pipe.transformer), placement_of(pipe.transformer).size("replicate")
        patch.setattr(memory_estimate, "activation_bytes", lambda config, tokens, *_: tokens)
        patch.setattr(
            PlacementChoice, "choose", lambda _, x, *__: Division.explicit("replicate", len(x.blocks))
        )
        if mesh.sp.rank:
            patch.setattr(DeviceMemory, "reclaimable_bytes", lambda _: size + spare_tokens)
        generate(pipe)
        return len(tokens)


@pytest.mark.parametrize(("spare_tokens", "forwards"), [(TOKENS, 2), (TOKENS - 1, 4)])
def test_auto_does_not_use_cfg_parallel_at_the_cost_of_a_slower_placement(
    ranks, folder, spare_tokens, forwards
):
    assert ranks(2).run(on_a_small_gpu, folder(), spare_tokens) == [forwards] * 2


def count_placings(mesh, folder):
    options = {"devices": "cpu", "cfg_parallel": True, "weight_placement": "shard"}
    with wan_sp.WanSPPipeline.from_pretrained(folder, **options) as pipe:
        generate(pipe)
        shards = placement_of(pipe.transformer)._placed.stream.shards
        generate(pipe, is_steered=True)
        is_kept = placement_of(pipe.transformer)._placed.stream.shards is shards
        return is_kept, generate(pipe, guidance_scale=1.0)


@pytest.mark.exhaustive
def test_shards_stay_while_guidance_pauses_and_are_resharded_without_it(ranks, folder, stock):
    for is_kept, unguided in ranks(4).run(count_placings, folder()):
        assert is_kept
        assert_same(unguided, generate(stock(), guidance_scale=1.0))


def with_a_hook_on_one_rank(mesh, folder):
    with wan_sp.WanSPPipeline.from_pretrained(folder, devices="cpu") as pipe:
        outputs = []
        if mesh.sp.is_leader:
            pipe.transformer.register_forward_hook(lambda _, args, output: outputs.append(output[0].sum()))
        generate(pipe)
        return len(outputs)


def test_a_scripts_hook_still_sees_both_passes(ranks, folder):
    assert ranks(2).run(with_a_hook_on_one_rank, folder()) == [4, 0]


def one_pass_fails(mesh, folder, name):
    with wan_sp.WanSPPipeline.from_pretrained(folder, devices="cpu") as pipe:
        embeddings = dict(zip(EMBEDDINGS, pipe.encode_prompt("a heron"), strict=True))
        embeddings[name] = embeddings[name][..., 1:]
        with pytest.raises(Exception, match="takes text embeddings of shape"):
            generate(pipe, prompt=None, **embeddings)
        return generate(pipe)


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_an_error_in_one_cfg_group_is_an_error_on_all_ranks_and_they_go_on(ranks, folder, stock, name):
    for ours in ranks(4).run(one_pass_fails, folder(), name):
        assert_same(ours, generate(stock()))
