"""What splitting costs, traced at full size on the meta device."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from support.matrix import exhaustive

MODELS = {
    "t2v": {},
    "frame timesteps": {},
    "i2v": {},
    "bernini": {},
    "vace": {"vace_layers": 8},
    "animate": {},
    "scail": {},
    "s2v": {},
}
LATENTS_480P = (21, 60, 104)


def busiest_rank(mesh, kind):
    """With equal speeds, the first rank has the most tokens, and all have as much of attention."""
    from testbed.comfyui.split_cost import FULL_SIZE, on_meta, work_of

    case = on_meta(kind, LATENTS_480P, **FULL_SIZE, **MODELS[kind])
    whole, _ = work_of(case)
    split = {ranks: work_of(case, 0, ranks) for ranks in (4, 8)}
    return {ranks: (work.flops * ranks / whole.flops, gathers) for ranks, (work, gathers) in split.items()}


@pytest.mark.parametrize("kind", MODELS)
def test_at_14b_the_busiest_rank_does_its_share_and_nothing_in_the_blocks_gathers(workers, kind):
    found = workers(1).run(busiest_rank, kind)[0]
    for of_its_share, gathers in found.values():
        assert 1 <= of_its_share <= 1.05
        assert gathers == {}


def busiest_rank_of_a_newer_wan(mesh, kind, is_sparse, ranks):
    from testbed.comfyui.sparse_nodes import OVERRIDE, Sparsity
    from testbed.comfyui.split import KINDS
    from testbed.comfyui.split_cost import FULL_SIZE, on_meta, work_of

    if kind not in KINDS:
        return None
    case = on_meta(kind, LATENTS_480P, **FULL_SIZE)
    options = {OVERRIDE: Sparsity("sol-attn").override()} if is_sparse else {}
    (whole, _), (work, gathers) = (work_of(case, 0, n, **options) for n in (1, ranks))
    return work.flops * ranks / whole.flops, gathers


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize(("kind", "is_sparse"), [("t2v", True), ("animate 2", False)])
def test_so_it_is_with_sparse_attention_and_in_animate_2(workers, kind, is_sparse, ranks):
    found = workers(1).run(busiest_rank_of_a_newer_wan, kind, is_sparse, ranks)[0]
    of_its_share, gathers = found or pytest.skip(f"this ComfyUI has no {kind}")
    assert 1 <= of_its_share <= 1.05
    assert gathers == {}


def animate_2_by_each_exchange(mesh, ranks):
    """Return the bytes that the first rank sends, and its peak over the estimate."""
    from testbed.comfyui.family_cost import peak_over_estimate
    from testbed.comfyui.split import KINDS
    from testbed.comfyui.split_cost import FULL_SIZE, on_meta, work_of
    from wan_sp.nodes.protocol import Load

    if "animate 2" not in KINDS:
        return None
    case, load = (
        on_meta("animate 2", LATENTS_480P, **FULL_SIZE | {"num_layers": 4}),
        Load(32760, torch.bfloat16),
    )
    traces = {x: work_of(case, 0, ranks, x)[0].trace for x in ("ulysses", "input")}
    return [
        (trace.sent, peak_over_estimate(trace, case.model, load, ranks, x)) for x, trace in traces.items()
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [2, 4])
def test_animate_2_sends_half_by_the_input_exchange_on_two_ranks_and_fits_its_estimate(workers, ranks):
    found = workers(1).run(animate_2_by_each_exchange, ranks)[0]
    (by_ulysses, by_input), peaks = zip(*found or pytest.skip("this ComfyUI has no Animate 2"), strict=True)
    assert by_input / by_ulysses == pytest.approx(ranks / 4, abs=0.01)
    assert max(peaks) <= 1


def block_traffic(mesh, kind, size):
    """A model of two blocks, less one of one."""
    from testbed.comfyui.split_cost import on_meta, work_of

    def traffic(layers, ranks):
        case = on_meta(kind, LATENTS_480P, **size, num_layers=layers)
        return sum(work_of(case, rank, ranks)[0].bytes.total() for rank in range(ranks))

    return (traffic(2, ranks=2) - traffic(1, ranks=2)) / (traffic(2, ranks=1) - traffic(1, ranks=1))


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("t2v", {"dim": 1536, "ffn_dim": 8960, "num_heads": 12}),
        ("frame timesteps", {"dim": 3072, "ffn_dim": 14336, "num_heads": 24}),
        ("i2v", {"dim": 5120, "ffn_dim": 13824, "num_heads": 40}),
    ],
    ids=["1.3B", "5B", "14B"],
)
def test_a_block_on_two_ranks_moves_little_more_memory_than_stock(workers, kind, size):
    found = workers(1).run(block_traffic, kind, size)[0]
    assert 1 < found <= 1.25


def cost_of_a_family(mesh, form, ranks=4, *how):
    from testbed.comfyui.family_cost import cost_of

    return cost_of(form, ranks, *how)


@pytest.mark.parametrize(
    "form",
    [
        "LTXV from an image",
        exhaustive("LTX-2.3 from text"),
        "LTX-2.3 from an image",
        "LTX-2.3 with an IC-LoRA's guide",
        exhaustive("LTX-2.5 from an image"),
        exhaustive("H3 from text"),
        "H3 with references",
        "HunyuanVideo 1.5 from an image",
    ],
)
def test_at_its_real_size_another_family_divides_gathers_little_and_fits_its_estimate(workers, form):
    cost = workers(1).run(cost_of_a_family, form)[0]
    assert 1 <= cost["of its share"] <= 1.05
    assert 0 < cost["gathered over exchanged"] < 0.2
    assert cost["gathers"] == {}
    assert 1 / 3 < cost["peak over estimate"] <= 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("method", ["sol-attn", "vsa"])
def test_at_its_real_size_h3_with_sparse_attention_divides_and_fits_its_estimate(workers, method, ranks):
    cost = workers(1).run(cost_of_a_family, "H3 from text", ranks, method)[0]
    assert 1 <= cost["of its share"] <= 1.05
    assert cost["gathers"] == {}
    assert cost["peak over estimate"] <= 1


def cost_with_int8_attention(mesh, form, ranks):
    """torch's kernel stands in for comfy-kitchen's, which needs a GPU."""
    from testbed.comfyui.family_cost import cost_of

    kernel = mock.Mock(side_effect=F.scaled_dot_product_attention)
    functions = {"int8_attention": kernel, "int8_attention_is_available": lambda: True}
    # Newer ComfyUI calls it in two steps for H3.
    functions |= {"prequantize_int8_attention": kernel, "int8_attention_from_prequantized": lambda x: x}
    with mock.patch.multiple("comfy_kitchen", create=True, **functions):
        return cost_of(form, ranks, attention="int8"), kernel.called


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("form", ["H3's template", "LTX-2.3 from an image"])
def test_at_its_real_size_a_model_with_int8_attention_divides(workers, form, ranks):
    cost, has_run = workers(1).run(cost_with_int8_attention, form, ranks)[0]
    assert has_run
    assert 1 <= cost["of its share"] <= 1.05
    assert cost["gathers"] == {}


def direct_kernel(q, k, v):
    """Like one in C++, it cannot take split tensors."""
    assert {type(x).__name__ for x in (q, k, v)} == {"Tensor"}
    return F.scaled_dot_product_attention(q, k, v)


def busiest_rank_with_a_direct_kernel(mesh, family, ranks):
    from testbed.comfyui.family_cost import RealCase
    from testbed.comfyui.split_cost import FULL_SIZE, on_meta, probes_pass, work_of

    pack = SimpleNamespace(kernel=direct_kernel)

    def in_h3(layer, x, **_):
        q, k, v = layer.qkv_proj(x).view(1, len(x), 3, layer.heads, -1).permute(2, 0, 3, 1, 4)
        return layer.out_proj(pack.kernel(layer.q_norm(q), layer.k_norm(k), v)[0].transpose(0, 1).flatten(1))

    def in_wan(layer, x, *_, **__):
        inputs = layer.norm_q(layer.q(x)), layer.norm_k(layer.k(x)), layer.v(x)
        q, k, v = (each.unflatten(2, (layer.num_heads, -1)).transpose(1, 2) for each in inputs)
        return layer.o(pack.kernel(q, k, v).transpose(1, 2).flatten(2))

    is_h3 = family == "H3"
    case = RealCase("H3's template") if is_h3 else on_meta("i2v", LATENTS_480P, **FULL_SIZE)
    for layer in (x.attn if is_h3 else x.self_attn for x in case.model.blocks):
        layer.forward = partial(in_h3 if is_h3 else in_wan, layer)
    with probes_pass():
        work, gathers = work_of(case, 0, ranks, plugins=[pack])
    return work.flops * ranks / work_of(case)[0].flops, gathers


@pytest.mark.parametrize(
    ("family", "ranks"), [("H3", 2), exhaustive("H3", 3), exhaustive("Wan", 2), exhaustive("Wan", 3)]
)
def test_at_its_real_size_a_model_whose_patch_calls_a_kernel_divides(workers, family, ranks):
    of_its_share, gathers = workers(1).run(busiest_rank_with_a_direct_kernel, family, ranks)[0]
    assert 1 <= of_its_share <= 1.05
    assert gathers == {}


def hunyuan_by_each_exchange(mesh):
    from testbed.comfyui.family_cost import cost_of

    return [cost_of("HunyuanVideo 1.5 from an image", 2, exchange=x) for x in ("ulysses", "input")]


@pytest.mark.exhaustive
def test_hunyuan_video_by_the_input_exchange_sends_a_quarter_less_for_the_same_work(workers):
    ulysses, cost = workers(1).run(hunyuan_by_each_exchange)[0]
    assert cost["sent"] <= 0.76 * ulysses["sent"]
    assert 1 <= cost["of its share"] <= 1.05
    assert cost["gathers"] == {}
    assert cost["peak over estimate"] <= 1


@pytest.mark.parametrize(
    ("method", "is_int8", "limit"),
    [(None, True, 0.45), exhaustive(None, False, 0.65), exhaustive("sol-attn", True, 0.45)],
)
def test_h3_by_the_input_exchange_sends_far_less_for_the_same_work(workers, method, is_int8, limit):
    ulysses, cost = (
        workers(1).run(cost_of_a_family, "H3 from text", 2, method, *how)[0]
        for how in ((), ("input", is_int8))
    )
    assert cost["sent"] <= limit * ulysses["sent"]
    assert 1 <= cost["of its share"] <= 1.05
    assert cost["gathers"] == {}
    assert cost["peak over estimate"] <= 1
