"""What runs in stock runs with us: in the workers if it can, and otherwise on one GPU, with the reason."""

import itertools
import random
import shutil
import uuid

import pytest

from support.comfyui.changes import FORMATS, hooked, with_patch
from support.matrix import exhaustive, matrix
from testbed.comfyui.families import GRAPHS
from testbed.comfyui.graphs import (
    Node,
    Ours,
    Parallelized,
    Stock,
    assert_differ,
    assert_same,
    lora,
    moved_last,
    pack,
    sample,
    t2v,
)
from testbed.comfyui.server import Server

ALONE, SPLIT, GATHERS = "On one GPU, as in stock ComfyUI", "wan-sp: 3 x CPU", "gathers all the tokens"
PACK = "Patch-Pack"

CARRIED = [
    "batch_on_a_large_card",
    "batch_on_a_small_card",
    "inside_an_object",
    "table_by_id",
    "weak_table",
    "environment_variable",
    "flag",
    "attribute_of_a_module",
    "registered_attention",
    "reaches_triton",
    "reaches_an_event",
    "reads_the_base_model",
    "cached_function",
    "slots",
    "slots_made_in_the_forward",
    "weak_reference",
    "submodule",
    "alias_of_its_state",
    "chunks_as_its_state",
    "replaces_what_no_forward_calls",
    "override_that_counts",
    "replaced_attention_that_keeps_state",
    "guards_the_device_of_kernels",
]
NOT_CARRIED = {
    "override_that_keeps_state": "blend_with_last",
    "lock_in_the_model": "under_lock",
    "socket_in_the_model": "ask_socket",
    "lock_from_the_third_step": PACK,
    "weight_edited_by_the_node": "blocks.1.ffn.0.weight",
    "one_value_edited_by_the_node": "blocks.1.ffn.0.weight",
    "weight_written_in_the_forward": PACK,
    "view_of_its_state": "a view",
    "view_of_its_nodes_tensor": "a view",
    "view_of_its_tokens": "a view",
    "writes_to_its_state_and_then_locks": "add_up",
    "replaces_a_function_of_a_library": "einops.reduce",
    "replaces_a_method_of_a_library": "Flatten.forward",
    "self_attention_fails_on_one_rank": "FloatingPointError",
    "cross_attention_fails_on_one_rank": "FloatingPointError",
    "block_run_by_a_wrapper": "run_a_block",
    "looks_in_sys_modules": "sys.modules",
    "fails_in_a_worker": "AttributeError",
    "makes_what_cannot_return": "cannot be sent back",
    "replaces_a_helper": "comfy.model_management.cast_to",
    "hook_on_all_modules": "a hook",
    "changes_an_object_in_the_forward": PACK,
    "subclass_of_the_patcher": "patch_weight_to_device",
    "replaces_the_model": "the whole model",
}
"""Each with words of its reason."""
EITHER = ["override_that_mixes_heads", "raw_kernel_in_the_feed_forward"]
SPOILERS = {"weight_edited_by_the_node", "one_value_edited_by_the_node", "weight_written_in_the_forward"}
SEEDS = itertools.count(200)
"""A new seed makes ComfyUI run the sampler again."""


def new_file(server):
    original = server.base / "models/diffusion_models/t2v.safetensors"
    shutil.copy(original, original.with_stem(name := uuid.uuid4().hex))
    return name


def graph_of(server, how):
    """A patch that spoils the weights which ComfyUI has loaded gets a new file each time."""

    return lambda loaders: with_patch(how, new_file(server) if how in SPOILERS else "t2v")(loaders)


def log_between_plain_prompts(server, how, route):
    """Check a patch's result in two runs, and a plain prompt's after it. Return what the patch has logged."""
    graph, seed, ours = graph_of(server, how), next(SEEDS), Parallelized(3)
    plain, expected = server.run(t2v(Stock(), seed=seed)), server.run_twice(graph(Stock()))
    assert_differ(expected[0], server.run(t2v(Stock())))
    server.run(t2v(ours, seed=next(SEEDS)))
    workers, start = server.workers, len(server.log)
    assert_same(server.run_twice(moved_last(graph(ours)) if route == "node last" else graph(ours)), expected)
    end = len(server.log)
    assert_same(server.run(t2v(ours, seed=seed)), plain)
    assert SPLIT in server.log[end:]
    assert server.workers == workers
    return server.log[start:end]


@matrix(how=CARRIED, route=["node first", "node last"])
def test_a_patch_is_carried_over_and_split(server, how, route):
    log = log_between_plain_prompts(server, how, route)
    assert ALONE not in log
    assert (log.count(SPLIT), GATHERS in log) == (2, False)


@matrix(how=NOT_CARRIED, route=["node first", "node last"])
def test_a_patch_that_cannot_be_split_runs_on_one_gpu_and_is_named(server, how, route):
    said = [line for line in log_between_plain_prompts(server, how, route).splitlines() if "wan-sp: " in line]
    assert [ALONE in line and NOT_CARRIED[how] in line for line in said] == [True, True]
    assert not any(str(server.base) in line for line in said)


@pytest.mark.parametrize("how", EITHER)
def test_a_patch_is_right_either_way(server, how):
    log_between_plain_prompts(server, how, "node first")


@pytest.mark.parametrize(("name", "how"), [("ltxv", "inside_ltxs_patchifier"), ("h3", "h3s_buffer_in_place")])
def test_a_change_inside_what_an_earlier_prompt_saw_unchanged_is_carried_over(server, stock, name, how):
    """One prompt has both, so that they share the loader's model."""

    def graph(loaders, how=how):
        plain = GRAPHS[name](name)(loaders)
        patched = GRAPHS[name](name, change=lambda model: pack(model, how) if how else model)(loaders)
        patched.inputs |= {"latent_image": plain, "denoise": 0.7}
        return patched

    expected, start = stock(graph), len(server.log)
    assert_same(server.run(graph(Parallelized(3))), expected)
    assert server.log[start:].count(SPLIT) == 2
    unpatched = stock(lambda loaders: graph(loaders, None))
    assert_differ(*(x[0] if isinstance(x, list) else x for x in (expected, unpatched)))


@matrix(how=["one_value_edited_by_the_node", "weight_replaced_by_the_node"], loras=[0, 1])
def test_a_node_may_edit_a_weight_that_the_workers_have_loaded(server, how, loras):
    """One prompt has all three samplers, so that they share the model. The last has one more LoRA."""

    def graph(loaders, how=how):
        model = loaders.model(new_file(server))
        model = lora(model) if loras else model
        first = sample(model)
        edited = pack(Node("ProbeAfter", value=model, after=first), how) if how else model
        second = sample(edited, latent_image=first, denoise=0.7)
        return sample(lora(edited, "style"), latent_image=second, denoise=0.5)

    expected, start = server.run(graph(Stock())), len(server.log)
    assert_differ(expected, server.run(graph(Stock(), None)))
    assert_same(server.run(graph(Parallelized(3))), expected)
    assert (server.log[start:].count(SPLIT), server.log[start:].count(ALONE)) == (1 + loras, 2 - loras)


@matrix(how=["ends_one_ranks_process", "raises_on_one_rank"])
def test_a_patch_that_stops_one_rank_costs_only_the_workers_start(server, stock, how):
    graph, seed = with_patch(how), next(SEEDS)
    expected, plain, start = stock(graph), server.run(t2v(Stock(), seed=seed)), len(server.log)
    assert_same(server.run(graph(Parallelized(3))), expected)
    assert [line for line in server.log[start:].splitlines() if ALONE in line and PACK in line]
    start = len(server.log)
    assert_same(server.run(t2v(Parallelized(3), seed=seed)), plain)
    assert SPLIT in server.log[start:]


def late(model):
    return pack(model, "lock_from_the_third_step")


IN_MID_RUN = {
    "a LoRA on fp8": lambda loaders: sample(late(lora(loaders.model("t2v fp8")))),
    "GGUF with a LoRA": lambda loaders: sample(
        late(lora(loaders.model("q8.gguf", dequantized=True), "distilled q8"))
    ),
    "a hook LoRA": lambda loaders: with_model(hooked()(loaders), late),
    "a bypass LoRA": lambda loaders: with_model(FORMATS["a bypass LoRA"][0](loaders), late),
}


def with_model(sampler, change):
    sampler.inputs["model"] = change(sampler.inputs["model"])
    return sampler


@pytest.mark.parametrize("case", IN_MID_RUN)
def test_a_run_goes_on_with_its_weights_patches(server, stock_twice, case):
    expected, start = stock_twice(IN_MID_RUN[case]), len(server.log)
    assert_same(server.run_twice(IN_MID_RUN[case](Ours(3))), expected)
    assert ALONE in server.log[start:]


def test_a_model_whose_file_is_not_known_stays_in_comfyui(server, stock):
    expected, start = stock(t2v), len(server.log)
    assert_same(
        server.run(sample(Parallelized(3).parallelize(pack(Stock().model("t2v"), "forget_the_file")))),
        expected,
    )
    assert f"{ALONE}. | This model's loader does not say which file" in server.log[start:]


def test_a_function_that_a_pack_replaces_on_import_merges_in_the_workers(base, stock, monkeypatch):
    graph = FORMATS["DoRA"][0]
    monkeypatch.setenv("PACK_REPLACES_ON_IMPORT", "1")
    with Server(base) as server:
        expected = server.run(graph(Stock()))
        assert_same(server.run(graph(Parallelized(3))), expected)
        assert (SPLIT in server.log, ALONE in server.log) == (True, False)
    assert_differ(expected, stock(graph))


@pytest.mark.parametrize("seed", [0, *map(exhaustive, range(1, 6))])
def test_patches_compose_over_several_prompts(server, seed):
    """Of two that set the same thing, the later wins, in stock as with us."""
    chance, unsplit = random.Random(seed), ["lock_in_the_model", "looks_in_sys_modules", "fails_in_a_worker"]
    prompts = [
        chance.sample([*CARRIED[2:], "counter", "step_cache", *unsplit], chance.randint(0, 3))
        for _ in range(5)
    ]

    def results(loaders, name):
        for turn, hows in enumerate(prompts):
            model = loaders.model("t2v")
            for how in hows:
                model = pack(model, how)
                model.inputs["session"] = f"{name} {seed} {turn}"
            yield server.run(sample(model, seed=turn))

    expected = list(results(Stock(), "stock"))
    assert_same(list(results(Parallelized(3), "ours")), expected)
