"""LTX, MiniMax H3 and HunyuanVideo give the stock video and sound. Any other model is split if it can be."""

import re

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from support.matrix import matrix
from testbed.comfyui.families import FORMS, GRAPHS, LTX_25_FORMS, flux, hunyuan, ltx, prompt
from testbed.comfyui.graphs import (
    EASY,
    TOLERANCE,
    Ours,
    Parallelized,
    Stock,
    assert_same,
    distance,
    lora,
    moved_last,
    nudged,
    pack,
    sample,
    t2v,
    text,
)
from testbed.comfyui.server import IS_ON_GPU, Node, NodeError, Server

PLACEMENTS = ["replicate", "shard", "offload"]


def streams(results):
    """The video of each run, and the sound of each if there is any."""
    by_run = [each if isinstance(each, list) else [each] for each in results]
    return [torch.stack(stream) for stream in zip(*by_run, strict=True)]


def differ(one, other):
    """By far more than `assert_same` allows, in the video or in the sound."""
    return max(map(distance, streams([one]), streams([other]))) > 30 * TOLERANCE


def changed(name, change):
    return GRAPHS[name](name, change=change)


def with_lora(name, file=None):
    return GRAPHS[name](file or name, change=lambda model: lora(model, name))


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", FORMS)
def test_ignoring_a_signal_would_be_noticed(stock, stock_twice, form):
    variant = FORMS[form]
    first, _ = stock_twice(variant)
    for signal in variant.signals:
        assert differ(stock(variant.with_other(signal)), first), signal


@matrix(every=2, degree=[2, 3], form=FORMS)
def test_a_form_gives_the_stock_result_and_no_block_gathers(server, stock_twice, degree, form):
    expected, start = stock_twice(FORMS[form]), len(server.log)
    assert_same(server.run_twice(FORMS[form](Parallelized(degree))), expected)
    assert f"wan-sp: {degree} x {'' if IS_ON_GPU else 'CPU'}" in server.log[start:]
    assert "gathers all the tokens" not in server.log[start:]


@matrix(degree=[2, 3], form=LTX_25_FORMS)
def test_ltx_25_gives_the_stock_result_and_no_block_gathers(server, stock, degree, form):
    with safe_open(server.base / "models/diffusion_models/ltx25.safetensors", "pt") as file:
        if "keyframes_abs_pos_embedding" not in file.keys():  # noqa: SIM118
            pytest.skip("this ComfyUI has no LTX-2.5")
    expected, start = stock(LTX_25_FORMS[form]), len(server.log)
    assert_same(server.run(LTX_25_FORMS[form](Parallelized(degree, cfg_parallel="off"))), expected)
    assert "gathers all the tokens" not in server.log[start:]


@pytest.mark.parametrize("name", ["ltxv", "ltx23", "hunyuan"])
def test_the_two_guidance_passes_may_each_have_a_rank(server, stock, name):
    graph = GRAPHS[name](name)
    expected, start = stock(graph), len(server.log)
    assert_same(server.run(graph(Parallelized(2, cfg_parallel="on"))), expected)
    assert "CFG parallel" in server.log[start:]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", GRAPHS)
def test_ignoring_a_lora_would_be_noticed(stock_twice, name):
    assert differ(stock_twice(with_lora(name))[0], stock_twice(GRAPHS[name](name))[0])


@matrix(placement=PLACEMENTS, name=GRAPHS)
def test_a_lora_gives_the_stock_result(assert_parity, placement, name):
    assert_parity(with_lora(name), "node first", weight_placement=placement)


def errors(results, expected):
    """For the video and for the sound, the root of the mean square difference over both runs."""
    pairs = zip(streams(results), streams(expected), strict=True)
    return torch.stack([(x - y).square().mean().sqrt() / y.std() for x, y in pairs])


@matrix(placement=PLACEMENTS, name=GRAPHS)
def test_int8_with_a_lora_is_within_the_noise_of_stock(server, stock_twice, placement, name):
    """In int8 the activations are rounded too, so a difference in the last place can move one by a step."""
    graph = with_lora(name, f"{name} int8")
    expected = stock_twice(graph)
    noise = errors(stock_twice(nudged(graph)), expected)
    assert errors(stock_twice(GRAPHS[name](f"{name} int8")), expected)[0] > 5 * noise[0]
    results = server.run_twice(moved_last(graph(Parallelized(3, weight_placement=placement))))
    assert (errors(results, expected) < 1.5 * noise).all()


@pytest.fixture(scope="module")
def float64_server(base):
    """A server whose kernels, and its workers', round a share as they round the whole.

    It uses torch's attention: ComfyUI's default on a CPU is built from operators that are not replaced.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIMULATE", "rounding")
        patch.setenv("ATEN_CPU_CAPABILITY", "default")  # So that the other kernels are the same on any CPU.
        server = Server(base, "--use-pytorch-cross-attention")
    with server:
        yield server


@matrix(degree=[2, 3], name=GRAPHS)
def test_int8_with_a_lora_gives_the_stock_result_where_kernels_round_alike(float64_server, degree, name):
    graph = with_lora(name, f"{name} int8")
    expected = float64_server.run_twice(graph(Stock()))
    ours = moved_last(graph(Parallelized(degree, cfg_parallel="off")))
    assert_same(float64_server.run_twice(ours), expected)


def by_the_input_exchange(server, graph, dtype=torch.float32, **settings):
    """Return the results of two runs, if both ranks have sent inputs of this dtype, and gathered nothing."""
    server.run(t2v(Parallelized(2), steps=1, seed=len(server.log)))
    server.ask_workers("send_inputs", True)
    try:
        start = len(server.log)
        results = server.run_twice(moved_last(graph(Parallelized(2, cfg_parallel="off", **settings))))
    finally:
        sent = server.ask_workers("send_inputs", False)
    assert sent == [[str(dtype)]] * 2
    assert "gathers all the tokens" not in server.log[start:]
    return results


@matrix(every=2, name=GRAPHS, file=["", " int8"], placement=PLACEMENTS)
def test_a_lora_gives_the_stock_result_by_the_input_exchange(float64_server, name, file, placement):
    graph = with_lora(name, name + file)
    expected = float64_server.run_twice(graph(Stock()))
    dtype = torch.int8 if file else torch.float32
    assert_same(by_the_input_exchange(float64_server, graph, dtype, weight_placement=placement), expected)


@pytest.mark.exhaustive
def test_in_bf16_an_int8_file_still_sends_8_bits_and_is_within_stocks_rounding(base, stock_twice):
    with Server(base, "--bf16-unet", is_exact=False) as server:
        for name in ("h3", "ltx23", "hunyuan"):
            graph = with_lora(name, f"{name} int8")
            expected = server.run_twice(graph(Stock()))
            rounding = errors(stock_twice(graph), expected)
            assert (errors(by_the_input_exchange(server, graph, torch.int8), expected) < rounding).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", FORMS)
def test_so_does_each_form(server, stock_twice, form):
    assert_same(by_the_input_exchange(server, FORMS[form]), stock_twice(FORMS[form]))


@pytest.mark.parametrize("form", ["convrot_w4a4", "asym_w4a8_int8", "w6a8_int8"])
def test_fewer_bits_with_a_lora_give_the_stock_result_where_kernels_round_alike(float64_server, form):
    def one_step(loaders, change=lambda model: lora(model, "distilled wide")):
        return sample(change(loaders.model(form)), positive=text(1, tokens=8), steps=1, cfg=1.0)

    if not (float64_server.base / f"models/diffusion_models/{form}.safetensors").exists():
        pytest.skip(f"this ComfyUI does not read {form}")
    expected = float64_server.run(one_step(Stock()))
    assert differ(float64_server.run(one_step(Stock(), lambda model: model)), expected)
    assert_same(float64_server.run(one_step(Parallelized(3, weight_placement="shard"))), expected)


CHANGES = {
    "an override": lambda model: pack(model, "override"),
    "an override that cares where tokens are": lambda model: pack(model, "override_by_place"),
    "EasyCache": lambda model: Node("EasyCache", model=model, **EASY),
    "compiling": lambda model: Node("ProbeMeddle", model=model, how="trace"),
}


@matrix(name=GRAPHS, change=CHANGES)
def test_a_patch_gives_the_stock_result(assert_parity, stock_twice, name, change):
    graph = GRAPHS[name](name, change=CHANGES[change], steps=4)
    if change == "compiling":  # Stock would compile the whole model, which takes long.
        plain = GRAPHS[name](name, steps=4)
        assert_parity(lambda loaders: (graph if isinstance(loaders, Ours) else plain)(loaders), "node first")
    else:
        assert differ(stock_twice(graph)[0], stock_twice(GRAPHS[name](name, steps=4))[0])
        assert_parity(graph, "node first")


def test_a_monkeypatch_of_a_familys_own_code_reaches_the_workers(assert_parity, stock_twice):
    graph = changed("ltx23", lambda model: pack(model, "monkeypatched_ltx"))
    assert differ(stock_twice(graph)[0], stock_twice(ltx("ltx23"))[0])
    assert_parity(graph, "node first")


@pytest.mark.parametrize(("name", "is_affected"), [("hunyuan", True), ("wan", False)])
def test_a_monkeypatch_of_flux_costs_cfg_parallel_only_where_it_runs(server, stock, name, is_affected):
    def change(model):
        return pack(model, "monkeypatched_flux")

    graph = changed(name, change) if is_affected else lambda loaders: t2v(loaders, change)
    expected, start = stock(graph), len(server.log)
    assert_same(server.run(graph(Parallelized(2))), expected)
    assert ("CFG parallel" in server.log[start:]) != is_affected


def test_an_ltx_file_without_connectors_runs_on_a_prompt_that_needs_none(base, assert_parity):
    folder = base / "models/diffusion_models"
    with safe_open(folder / "ltx23.safetensors", "pt") as file:
        kept = {key: file.get_tensor(key) for key in file.keys() if "connector" not in key}  # noqa: SIM118
        save_file(kept, folder / "ltx23 bare.safetensors", file.metadata())
    processed = prompt(1, 192, tokens=128)
    assert_parity(lambda loaders: ltx("ltx23 bare", cfg=1.0)(loaders, processed), "node first")


def test_comfyuis_own_prefetcher_is_off_in_the_workers(server):
    server.run(ltx("ltx23")(Parallelized(3, weight_placement="offload")))
    assert server.ask_workers("comfyuis_prefetch_queue") == [None] * 3


@pytest.mark.parametrize("placement", ["auto", "shard"])
def test_another_model_whose_work_divides_is_split_and_says_so(server, assert_parity, placement):
    start = len(server.log)
    assert_parity(flux(), "node first", weight_placement=placement)
    assert re.search(r"Flux is of no family that wan-sp knows, but its work is split", server.log[start:])


def test_another_model_whose_work_does_not_divide_runs_on_one_gpu_and_says_so(server, assert_parity):
    def graph(loaders):
        texts = dict.fromkeys(("positive", "negative"), prompt(1, 768))
        picture = Node("ProbeFlatLatent", batch=1, channels=4, height=8, width=8)
        return sample(loaders.model("unet"), **texts, latent_image=picture)

    start = len(server.log)
    assert_parity(graph, "node first")
    assert re.search(r"On one GPU.*The blocks of this \w+ model gather all the tokens", server.log[start:])


REFUSALS = {
    "another text encoder for LTXV": (ltx("ltxv", text_width=48), "48 wide, and LTX's is 32; use the T5"),
    "another text encoder for HunyuanVideo": (
        lambda x: hunyuan("hunyuan", cfg=1.0)(x, prompt(1, 48)),
        "48 wide, and HunyuanVideo's is 32",
    ),
    "our loader, which is Wan's": (
        lambda _: sample(Ours(3).model("h3")),
        "holds MiniMax H3.*followed by Use All GPUs",
    ),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_it_is_refused_by_name_and_the_workers_stay(server, case):
    graph, words = REFUSALS[case]
    server.run(ltx("ltxv", seed=40 + list(REFUSALS).index(case))(Parallelized(3)))
    workers = server.workers
    with pytest.raises(NodeError) as raised:
        server.run(graph(Parallelized(3)))
    assert re.search(words, raised.value.message), raised.value
    assert server.workers == workers
