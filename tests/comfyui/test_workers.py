"""How the workers live beside ComfyUI: when they start, what they keep, and when they go."""

import os
import re
import shutil
import uuid
from functools import partial

import psutil
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support.matrix import exhaustive
from support.processes import is_alive, listening, python
from testbed.comfyui.graphs import (
    Ours,
    Stock,
    assert_same,
    decode,
    latent,
    lora,
    patched,
    sample,
    t2v,
    two_experts,
)
from testbed.comfyui.server import Node, NodeError, Server
from testbed.waiting import eventually

OURS = Ours(2)


def decoded(loaders, frames=3):
    return decode(loaders.vae(), latent(frames))


def with_lora(loaders, seed=7):
    return t2v(loaders, lora, seed=seed)


def survey(server):
    first, second = server.ask_workers("survey")
    assert first == second
    return first


def frees(server, flag, kind):
    """Whether the workers then hold none of a kind. ComfyUI misses the request while it collects garbage."""
    for _ in range(6):
        server.post("/free", {flag: True})
        if eventually(lambda: survey(server)[kind] == 0, 20):
            return True
    return False


def test_two_experts_stay_warm_and_nothing_is_loaded_twice(server, stock):
    changes = [{}, {"seed": 8}, {"seed": 8, "prompt": 3}, {"strength": 0.5}]
    graphs = [partial(two_experts, **change) for change in changes]
    expected = [stock(graph) for graph in graphs]
    assert_same(server.run(graphs[0](OURS)), expected[0])
    workers, held = server.workers, survey(server)
    assert held["weights"] == held["new weights"] > 0
    assert held["loras"] == held["new loras"] > 0
    for change, graph, video in zip(changes[1:], graphs[1:], expected[1:], strict=True):
        assert_same(server.run(graph(OURS)), video)
        now = survey(server)
        assert now["models"] <= held["models"]  # An earlier test's go whenever ComfyUI collects garbage.
        assert (now["weights"], now["loras"], now["sessions"]) == (held["weights"], held["loras"], 0)
        assert now["new models"] == now["new loras"] == 0
        assert bool(now["new weights"]) == ("strength" in change)  # Those are merged again, as in stock.
    assert server.workers == workers


def test_two_models_share_a_card_by_blocks_and_give_comfyui_only_what_it_asks_for(server, stock):
    folder = server.base / "models/diffusion_models"
    tensors = load_file(folder / "deep.safetensors")
    for name, x in list(tensors.items()):
        tensors[re.sub(r"blocks\.(\d)", lambda found: f"blocks.{int(found[1]) + 6}", name)] = x.clone()
    with safe_open(folder / "deep.safetensors", "pt") as file:
        for name in ("twelve", "twelve more"):
            save_file(tensors, folder / f"{name}.safetensors", file.metadata())

    def graph(loaders, seed=7):
        samples = latent()
        for name in ("twelve", "twelve more"):
            model = lora(loaders.model(name), "distilled deep")
            samples = sample(model, latent_image=samples, seed=seed, steps=2, cfg=1.0, denoise=0.8)
        return samples

    def traffic():
        return [[x["blocks"], x["merges"], x["resident"]] for x in server.ask_workers("count_traffic")]

    expected, kept = stock(graph), [0, 4]
    block = sum(x.nbytes for name, x in tensors.items() if "blocks.0." in name and x.ndim == 2)
    asked = 2 * 3 * block  # Of two ranks on one device: the slots and a block from each.
    server.run(graph(OURS, 1))
    server.ask_workers("limit_room", 0.7)
    try:
        server.run(graph(OURS, 2))
        assert [uploaded for uploaded, *_ in traffic()] == [24, 24]
        assert_same(server.run(Node("ProbeAskForRoom", latent=graph(OURS), size=asked)), expected)
        assert traffic() == [[0, 0, [kept, [0]]]] * 2
        server.run(graph(OURS, 3))
        assert traffic() == [[1, 10, [kept, kept]]] * 2
    finally:
        server.ask_workers("limit_room", 0)


def test_clones_with_and_without_a_lora_take_turns(server, stock):
    def graph(loaders):
        model = loaders.model("t2v")
        first = sample(lora(model))
        return sample(
            lora(model, "style"), latent_image=sample(model, latent_image=first, denoise=0.7), denoise=0.5
        )

    assert_same(server.run(graph(OURS)), stock(graph))


def test_changed_settings_replace_the_pool(server):
    server.run(two_experts(OURS))
    before = server.workers
    server.run(two_experts(Ours(1)))
    assert len(server.workers) == 1
    assert not any(map(is_alive, before))


@pytest.mark.parametrize(("graph", "place"), [(with_lora, "first block"), (decoded, "vae")])
def test_cancel_ends_the_work_and_the_next_prompt_is_right(server, stock, graph, place, tmp_path):
    expected = stock(lambda loaders: graph(loaders, 2))
    server.run(graph(OURS, 1))
    workers, busy = server.workers, tmp_path / "busy"
    server.ask_workers("plant", ["dawdle", 0, place, str(busy)])
    server.ask_workers("count_attentions")
    prompt = server.queue(Node("ProbeSave", value=graph(OURS, 4), name=uuid.uuid4().hex).prompt())
    try:
        assert eventually(busy.exists)
        server.post("/interrupt", {})
        assert server.wait(prompt, 60)["status"]["messages"][-1][0] == "execution_interrupted"
    finally:
        busy.unlink()
    held_up, other = server.ask_workers("count_attentions")
    assert held_up == 0
    assert other <= 1  # The other CFG group may have got through its own pass.
    assert_same(server.run(graph(OURS, 2)), expected)
    assert server.workers == workers
    assert survey(server)["sessions"] == 0


def test_cancel_while_the_workers_start(server, stock):
    expected, before = stock(with_lora), server.workers
    prompt = server.queue(Node("ProbeSave", value=with_lora(Ours(1)), name=uuid.uuid4().hex).prompt())
    assert eventually(lambda: server.workers - before)
    server.post("/interrupt", {})
    assert server.wait(prompt)["status"]["messages"][-1][0] == "execution_interrupted"
    assert_same(server.run(with_lora(Ours(1))), expected)


def test_unload_models_frees_the_weights_and_they_come_back(server, stock):
    expected = stock(lambda loaders: with_lora(loaders, 2))
    server.run(with_lora(OURS, 1))
    assert survey(server)["weights"] > 0
    server.post("/interrupt", {})  # With nothing running, this stays set, and must not reach the unloading.
    assert frees(server, "unload_models", "weights")
    assert_same(server.run(with_lora(OURS, 2)), expected)


def test_cancel_while_comfyui_unloads_leaves_its_list_whole(server, stock):
    expected = stock(t2v)
    output = Node("ProbeCancelAndUnload", latent=t2v(OURS, seed=1))
    prompt = server.queue(Node("ProbeSave", value=output, name=uuid.uuid4().hex).prompt())
    kind, report = server.wait(prompt)["status"]["messages"][-1]
    assert (kind, report["node_type"]) == ("execution_interrupted", "ProbeSave")
    assert server.ask_workers("loaded in comfyui") == []
    assert survey(server)["weights"] == 0
    assert_same(server.run(t2v(OURS)), expected)


def test_a_model_that_is_asked_to_leave_while_sampling_does_so_afterwards(server, stock):
    expected = stock(t2v)
    server.run(t2v(OURS, seed=1))
    server.ask_workers("count_loads")
    assert_same(server.run(patched("ProbeMeddle", how="crowd")(OURS)), expected)
    assert server.ask_workers("count_loads") == [0, 0]
    assert survey(server)["weights"] == 0


def test_a_model_that_a_node_moves_leaves_the_workers(server, stock):
    graph = patched("ProbeMeddle", how="move")
    expected = stock(graph)
    server.run(t2v(OURS, seed=2))
    assert_same(server.run(graph(OURS)), expected)
    assert survey(server)["weights"] == 0


def test_dropped_models_leave_the_workers(server):
    server.run(two_experts(OURS))
    assert survey(server)["models"] >= 3
    assert frees(server, "free_memory", "models")


@pytest.mark.parametrize(("free", "stays"), [(2**40, True), (0, False)])
def test_comfyuis_own_models_leave_only_if_the_workers_lack_memory(server, free, stays):
    server.run(t2v(OURS, seed=1))
    server.ask_workers("set_free", free)
    try:
        pixels = decode(Stock().vae(), latent(1 + stays))
        server.run(t2v(OURS, latent_image=Node("VAEEncode", vae=Stock().vae(), pixels=pixels)))
    finally:
        server.ask_workers("set_free", -1)
    assert ("WanVAE" in server.ask_workers("loaded in comfyui")) == stays


def test_a_workers_lack_of_memory_is_torchs_own_error_and_the_next_prompt_is_right(server, stock, tmp_path):
    expected = stock(with_lora)
    server.run(with_lora(OURS, 1))
    server.ask_workers("plant", ["exhaust", 1, "attention", str(tmp_path / "mark")])
    with pytest.raises(NodeError) as raised:
        server.run(with_lora(OURS))
    assert "Rank 1 ran out of GPU memory; try weight_placement" in raised.value.message
    assert "This error means you ran out of memory" in raised.value.message  # ComfyUI knew it for one.
    assert_same(server.run(with_lora(OURS)), expected)


def test_a_worker_that_died_between_prompts_is_replaced_with_its_loras(server, stock):
    expected = stock(with_lora)
    server.run(with_lora(OURS, 1))
    psutil.Process(min(server.workers)).kill()
    assert_same(server.run(with_lora(OURS)), expected)


@pytest.mark.parametrize(
    ("graph", "fault", "place", "said"),
    [
        (with_lora, "kill", "attention", "rank 1 was killed by SIGKILL"),
        exhaustive(decoded, "kill", "vae", "rank 1 was killed by SIGKILL"),
        exhaustive(with_lora, "stop", "attention", "Rank 0 was last seen waiting for other ranks"),
        exhaustive(with_lora, "raise", "attention", "rank 1 raised ValueError: the first cause"),
    ],
)
def test_a_fault_fails_its_prompt_alone(server, stock, tmp_path, graph, fault, place, said):
    expected = stock(lambda loaders: graph(loaders, 2))
    ours = (
        Ours(2, cfg_parallel="off") if fault == "stop" else OURS
    )  # The other CFG group would wait for nobody.
    server.run(graph(ours, 1))
    server.ask_workers("plant", [fault, 1, place, str(tmp_path / "mark")])
    with pytest.raises(NodeError, match=said):
        server.run(graph(ours, 2))
    assert not server.workers
    assert_same(server.run(graph(ours, 2)), expected)
    assert listening(server.workers) == {"127.0.0.1"}


@pytest.mark.exhaustive
def test_a_death_before_the_workers_are_needed_costs_no_prompt(server, stock, tmp_path):
    expected = stock(with_lora)
    server.run(with_lora(Ours(1), 1))
    before = server.workers
    graph, name = with_lora(OURS), uuid.uuid4().hex
    graph.inputs["positive"] = Node("ProbeWait", value=graph.inputs["positive"], until=str(tmp_path / "go"))
    prompt = server.queue(Node("ProbeSave", value=graph, name=name).prompt())
    assert eventually(lambda: len(server.workers - before) == 2)
    psutil.Process(max(server.workers - before)).kill()
    assert eventually(lambda: not server.workers - before)
    (tmp_path / "go").touch()
    server.wait(prompt)
    assert_same(load_file(server.base / "output" / name)["value"], expected)


def test_the_doctor_runs_from_the_clone(base):
    assert "No check failed." in python("custom_nodes/wan-sp", "doctor", cwd=base).stdout


@pytest.mark.exhaustive
def test_the_selftest_checks_the_nodes_of_the_comfyui_that_it_is_run_in(base):
    report = python(
        base / "custom_nodes/wan-sp", "selftest", cwd=os.environ["COMFYUI_DIR"], timeout=480
    ).stdout
    results = dict(re.findall(r"^\| (?!Check)(.+?) \| (.+?) \|", report, re.MULTILINE))
    assert set(results.values()) == {"ok"}
    assert sum(name.startswith("ComfyUI") for name in results) == 9


def test_a_file_that_was_replaced_is_loaded_again(server, stock):
    folder = server.base / "models/diffusion_models"
    expected = {name: stock(lambda x, name=name: sample(x.model(name))) for name in ("t2v", "plain fp8")}
    for name, result in expected.items():
        shutil.copy(folder / f"{name}.safetensors", folder / "mine.safetensors")
        assert_same(server.run(sample(OURS.model("mine"))), result)


def test_workers_import_neither_comfyuis_server_nor_other_plugins(server):
    server.run(two_experts(OURS))
    for modules in server.ask_workers("modules"):
        assert "comfy" in modules
        assert not {"server", "execution", "nodes"} & set(modules)
        assert not any("custom_nodes" in name for name in modules)


def test_a_model_and_a_vae_with_different_settings_both_stay_warm(server):
    def graph(seed):
        return decode(Ours(1).vae(), t2v(OURS, seed=seed))

    server.run(graph(1))
    workers = server.workers
    server.run(graph(2))
    assert len(workers) == 3
    assert server.workers == workers


SAGE = """
import os, pathlib, torch

def __getattr__(name):
    if not name.startswith("sageattn"):
        raise AttributeError(name)

    def attend(q, k, v, **options):
        pathlib.Path(__file__).with_name(f"used by {os.getpid()}").touch()
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*by_head).transpose(1, 2)

    return attend
"""


@pytest.fixture(scope="module")
def sage(tmp_path_factory):
    """The real library needs a GPU."""
    folder = tmp_path_factory.mktemp("libraries")
    (folder / "sageattention.py").write_text(SAGE)
    (folder / "sageattention-2.2.0.dist-info").mkdir()
    (folder / "sageattention-2.2.0.dist-info/METADATA").write_text("Name: sageattention\nVersion: 2.2.0\n")
    return folder


def test_workers_follow_comfyuis_flags_unless_settings_differ_and_end_with_the_server(base, sage):
    flags = ("--bf16-unet", "--supports-fp8-compute", "--use-sage-attention")
    with Server(base, *flags, libraries=sage) as server:
        assert not server.workers

        def watched(model):
            server.run(sample(model, seed=1))
            server.ask_workers("watch")
            server.run(sample(model, seed=2))
            return list(server.ask_workers("watch")[1].values())

        def users_of_sage():
            return {int(file.name.split()[-1]) for file in sage.glob("used by *")} - {server.process.pid}

        assert watched(OURS.model("t2v")) == ["torch.float32", "torch.bfloat16", False, "replicate"]
        assert watched(OURS.model("high"))[2]
        assert not watched(Node("ModelComputeDtype", model=OURS.model("high"), dtype="fp32"))[2]
        assert not watched(OURS.model("t2v", "fp8_e4m3fn"))[2]
        assert watched(OURS.model("t2v", "fp8_e4m3fn_fast"))[2]
        assert users_of_sage() == (workers := server.workers)
        for mark in sage.glob("used by *"):
            mark.unlink()
        chosen = {"fp8_matmul": "off", "weight_placement": "shard", "attention_backend": "native"}
        model = Ours(2, compute_dtype="fp16", **chosen).model("high")
        assert watched(model) == ["torch.float16", "torch.float8_e4m3fn", False, "shard"]
        assert not users_of_sage()

        assert list(server.scratch.glob("wan-sp-*"))
        server.process.kill()
        assert eventually(lambda: not any(map(is_alive, workers)))
        assert not list(server.scratch.glob("wan-sp-*"))


def test_weights_are_rounded_and_memory_is_reserved_as_comfyuis_flags_say(base, stock):
    with Server(base, "--bf16-unet", "--reserve-vram", "100000") as server:
        expected = server.run(t2v(Stock()))
        assert (expected - stock(t2v)).abs().max() > 0.01
        assert_same(server.run(t2v(Ours(1))), expected)
        assert server.ask_workers("survey")[0]["weights"] == 0  # They were streamed.
