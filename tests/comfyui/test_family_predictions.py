"""The whole prompts of the other families' templates, as they are predicted for RTX 4090s."""

import pytest
import torch

from support.matrix import exhaustive


def stock_and_ours(mesh, name, attention, slots):
    from family_predictions import TEMPLATES, predict

    return [tuple(predict(TEMPLATES[name], attention, each)) for each in (None, *slots)]


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        ("H3 at 1344x768", "int8"),
        exhaustive("H3 at 1344x768", "sparse"),
        *(exhaustive("H3", attention) for attention in ("native", "int8", "sparse")),
        exhaustive("LTX-2.3", "int8"),
        exhaustive("HunyuanVideo 1.5", "int8"),
    ],
)
def test_no_sampler_loses_to_one_card_on_the_ranks_that_the_nodes_choose(workers, name, attention):
    stock, wide, *narrow = workers(1).run(stock_and_ours, name, attention, ("x16", "x16,x4", "x16,x2"))[0]
    for samplers, _, decode, *_ in (wide, *narrow):
        assert all(0.97 <= one / two <= 2 for one, two in zip(stock[0], samplers, strict=True))
        assert (
            stock[2] == decode if name.startswith("Hunyuan") else 1 < stock[2] / decode <= 2
        )  # It has no tiles.
    assert stock[0][-1] / wide[0][-1] > 1.5


def is_planned_as_sparse(mesh, method):
    from family_predictions import TEMPLATES, FamilyTracer

    from wan_sp.nodes.host.planning import plan_forward
    from wan_sp.nodes.host.settings import Settings
    from wan_sp.nodes.protocol import Call

    template = TEMPLATES["H3"]
    case = FamilyTracer(template.samplers[0][0], template.weights, "int8").case
    options = case.options_for(method)
    call = Call("_forward", [torch.empty(1, 24, 2, 4, 4)], {}, options, {}, {}, {}, None, [])
    return plan_forward(case.model, (), call, Settings(), None, (1.0, 1.0)).load.is_sparse


@pytest.mark.parametrize("method", [None, "sol-attn"])
def test_the_estimate_is_told_of_the_sparse_node(workers, method):
    assert workers(1).run(is_planned_as_sparse, method) == [method is not None]
