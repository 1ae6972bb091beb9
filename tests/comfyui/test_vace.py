"""VACE, on the stock loaders and on ours. The model has four blocks, of which two take a control's hints."""

import pytest

from support.matrix import exhaustive, matrix
from testbed.comfyui.graphs import (
    EASY,
    ROPE,
    ROUTES,
    SLG,
    Ours,
    assert_differ,
    assert_same,
    controlled,
    decode,
    lora,
    picture,
    sample,
    t2v,
    text,
)
from testbed.comfyui.server import Node

POSE = {"control_video": picture(1, 9)}
INPAINT = {"control_video": picture(2, 9), "control_masks": Node("ProbeMask", seed=3, frames=9)}
CHAIN = POSE, INPAINT | {"strength": 0.6}, {"control_video": picture(4, 5), "strength": 1.7}


def vace(loaders, controls=(POSE,), change=lambda model: model, model=None, **inputs):
    return sample(change(model or loaders.model("vace")), **controlled(loaders, *controls, **inputs))


def patched(kind, **inputs):
    return lambda x: vace(x, change=lambda model: Node(kind, model=model, **inputs))


def with_reference(loaders):
    inputs = controlled(loaders, INPAINT | {"reference_image": picture(5)})
    node, samples = inputs["positive"][0], sample(loaders.model("vace"), **inputs)
    return decode(loaders.vae(), Node("TrimVideoLatent", samples=samples, trim_amount=node[3]))


def guided_only(loaders):
    return sample(loaders.model("vace"), **controlled(loaders, POSE) | {"negative": text(2)})


CHANGES = {
    "a strength": lambda x: vace(x, [POSE | {"strength": 0.4}]),
    "no strength": lambda x: vace(x, [POSE | {"strength": 0.0}]),
    "masks": lambda x: vace(x, [INPAINT | POSE]),
    "two controls": lambda x: vace(x, CHAIN[:2]),
    "three controls": lambda x: vace(x, CHAIN),
    "no control video": lambda x: vace(x, [{}]),
    "no control node": lambda x: sample(x.model("vace"), latent_image=controlled(x, {})["latent_image"]),
    "a control on the guided pass only": guided_only,
    "a LoRA": lambda x: vace(x, change=lambda model: lora(model, "distilled vace")),
    "a text-to-video LoRA": lambda x: vace(x, change=lora),
    "SkipLayerGuidanceDiT": patched("SkipLayerGuidanceDiT", **SLG, scale=3.0, rescaling_scale=0.0),
    "SkipLayerGuidanceDiTSimple": patched("SkipLayerGuidanceDiTSimple", **SLG),
    "ScaleROPE": patched("ScaleROPE", **ROPE),
    "EasyCache": patched("EasyCache", **EASY),
    "weight_dtype e4m3": lambda x: vace(x, model=x.model("vace", "fp8_e4m3fn")),
}
CASES = {
    "one control": vace,
    **CHANGES,
    "a reference image, trimmed": with_reference,
    **{
        f"a chain, skipping block {n}": lambda x, n=n: vace(
            x, CHAIN, lambda m: Node("SkipLayerGuidanceDiTSimple", model=m, **SLG | {"double_layers": n})
        )
        for n in "02"
    },
    "a batch": lambda x: vace(x, CHAIN[:2], batch_size=2),
    "fewer patches than ranks": lambda x: vace(x, [each | {"width": 16, "height": 16} for each in CHAIN]),
    "scaled fp8": lambda x: vace(x, CHAIN[:2], model=x.model("vace fp8")),
    "scaled fp8 with a LoRA": lambda x: vace(x, CHAIN[:2], model=lora(x.model("vace fp8"), "distilled vace")),
    "a control on a model without VACE": lambda x: t2v(x, **controlled(x, POSE)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CHANGES)
def test_ignoring_a_change_would_be_noticed(stock_twice, case):
    assert_differ(stock_twice(CASES[case])[0], stock_twice(vace)[0])


@matrix(every=3, case=CASES, route=ROUTES)
def test_three_ranks_give_the_stock_result(assert_parity, case, route):
    assert_parity(CASES[case], route)


def test_our_loader_opens_gguf(assert_parity):
    assert_parity(lambda x: vace(x, CHAIN[:2], model=x.model("vace q8.gguf", dequantized=True)), "our loader")


def test_with_no_control_node_the_control_blocks_still_act(stock):
    assert_differ(stock(CASES["no control node"]), stock(CASES["no strength"]))


@pytest.mark.parametrize(
    ("ranks", "placement"), [(3, "shard"), exhaustive(3, "offload"), exhaustive(1, "auto")]
)
def test_any_placement_serves_a_chain_with_a_lora_and_skipped_blocks(server, stock, ranks, placement):
    def graph(loaders):
        model = Node("SkipLayerGuidanceDiTSimple", model=loaders.model("vace"), **SLG)
        return vace(loaders, CHAIN, model=lora(model, "distilled vace"))

    assert_same(server.run(graph(Ours(ranks, weight_placement=placement))), stock(graph))


def test_in_bf16_we_are_as_near_to_fp32_as_stock_is(server, stock):
    def in_bf16(loaders):
        return vace(loaders, CHAIN, lambda model: Node("ModelComputeDtype", model=model, dtype="bf16"))

    exact = stock(CASES["three controls"])
    assert (
        1e-3 < (server.run(in_bf16(Ours(3))) - exact).abs().mean() < 2 * (stock(in_bf16) - exact).abs().mean()
    )
