"""What the nodes say: their status, their logs, and what they refuse before anything samples."""

import os
import re
from pathlib import Path

import pytest

from support.comfyui.status import texts_of
from testbed.comfyui.graphs import Ours, Parallelized, Stock, decode, pack, sample, t2v
from testbed.comfyui.server import Node, NodeError

FIGURES = r"Rank \d: (\d+)% busy, (\d+)% waiting, peak \d+\.\d GiB"
ADVANCED_NODES = Path(os.environ["COMFYUI_DIR"], "comfy_extras", "nodes_model_advanced.py")


def test_a_node_shows_the_start_the_loading_what_is_in_use_and_then_how_it_went(server):
    server.run(t2v(Ours(1)))
    ours, logged = Parallelized(2), len(server.log)
    texts = texts_of(server, decode(ours.vae(), t2v(ours, cfg=1.0, seed=31)))
    starting, loading, _, first_step, sampling, *_, report = texts["WanSPParallelize"]
    assert (starting, loading) == ("Starting a worker on each of 2 x CPU...", "Loading the model...")
    in_use, *ranks = first_step.splitlines()
    assert ranks == [f"Rank {rank}: running its first step..." for rank in (0, 1)]
    assert re.fullmatch(rf"{in_use}\n({FIGURES}\n){{2}}Sampling\.\.\.", sampling)
    assert re.fullmatch(r"2 x CPU, replicate, \w+", in_use)
    assert report.startswith(in_use)
    assert [int(busy) + int(waiting) for busy, waiting in re.findall(FIGURES, report)] == [100, 100]
    assert texts["WanSPParallelizeVAE"][-1] == "2 x CPU"
    log = server.log[logged:]
    assert f"wan-sp: {report}\nt2v.safetensors".replace("\n", " | ") in log
    assert log.count("weight_placement='replicate', the fastest that fits") == 1
    assert "0.00 MB loaded" not in log

    again = texts_of(server, t2v(ours, cfg=1.0, seed=32), first_id=100)["WanSPParallelize"]
    assert "Starting" not in again[0]
    assert re.search(FIGURES, again[-1]), "The node is cached, and has another id."


def test_what_slows_a_run_is_named(server):
    ours = Parallelized(2, weight_placement="offload")
    graph = t2v(ours, lambda model: pack(model, "block_replacement"), seed=33)
    report = texts_of(server, graph)["WanSPParallelize"][-1]
    assert re.search(r"twice \(Patch-Pack/layers.py\) gathers all the tokens", report)
    assert "With offload" in report


def test_a_node_that_selects_a_kernel_is_named_and_keeps_cfg_parallel(server):
    if "class ModelAttentionBackend" not in ADVANCED_NODES.read_text("utf-8"):
        pytest.skip("this ComfyUI has no ModelAttentionBackend")

    def select(model):
        return Node("ModelAttentionBackend", model=model, attention="pytorch attention")

    report = texts_of(server, t2v(Parallelized(2), select, cfg=3.0, seed=34))["WanSPParallelize"][-1]
    assert report.startswith("2 x CPU, replicate, native, CFG parallel")


def test_a_loader_with_no_settings_uses_the_workflows_workers(server):
    server.run(decode(Ours().vae(), t2v(Parallelized(2), seed=35)))
    assert len(server.workers) == 2


def two_stages(first, second):
    return sample(second, latent_image=sample(first, seed=36), denoise=0.5)


def test_the_second_experts_mistakes_are_refused_together_before_the_first_samples(server):
    ours = Parallelized(2)
    server.run(t2v(ours, seed=37))
    server.ask_workers("count_attentions")
    second = Node(
        "TorchCompileModel", model=Ours(2, attention_backend="sage").model("a lora"), backend="cudagraphs"
    )
    with pytest.raises(NodeError) as raised:
        server.run(decode(Ours(2).vae("a model"), two_stages(ours.model("t2v"), second)))
    heading, *problems = raised.value.message.split("\n- ")
    assert heading == "4 things stop this workflow:"
    for words in ("sageattention", "holds a LoRA", "'cudagraphs'", "not a VAE"):
        assert sum(words in problem for problem in problems) == 1
    assert server.ask_workers("count_attentions") == [0, 0]


@pytest.mark.parametrize(
    ("first", "second", "vae", "words"),
    [
        ("cut short", "t2v", "wan_2.1_vae", "is cut short"),
        ("t2v", "a vae", "wan_2.1_vae", "holds a Wan VAE, not a Wan transformer"),
        ("t2v", "a lora", "wan_2.1_vae", "holds a LoRA, not a Wan transformer; load it as a LoRA, on top of"),
        ("t2v", "t2v", "wan2.2_vae", "those of 't2v.safetensors' have 16; use wan_2.1_vae.safetensors"),
        ("5b", "5b", "wan_2.1_vae", "those of '5b.safetensors' have 48; use wan2.2_vae.safetensors"),
    ],
)
def test_a_wrong_file_in_a_stock_loader_is_refused_before_any_sampling(server, first, second, vae, words):
    ours, logged = Parallelized(2), len(server.log)
    with pytest.raises(NodeError) as raised:
        server.run(decode(ours.vae(vae), two_stages(ours.model(first), ours.model(second))))
    assert raised.value.kind.startswith("wan_sp.")
    assert words in raised.value.message
    assert not re.search(FIGURES, server.log[logged:])


def test_a_branch_that_is_switched_off_is_not_refused(server):
    model = Parallelized(2).model("t2v")
    refused = Node("TorchCompileModel", model=model, backend="cudagraphs")
    switched = Node("ComfySwitchNode", switch=False, on_true=refused, on_false=model)
    assert server.run(two_stages(Stock().model("t2v"), switched)).isfinite().all()
