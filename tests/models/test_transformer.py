"""`parallelize_transformer`, against the stock model in this process."""

import copy

import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

import wan_sp
from support import models
from support.flops import count_flops
from support.matrix import matrix
from support.models import assert_same, distance
from support.ranks import DEGREES
from wan_sp.models.transformer.parallelize import restore_transformer
from wan_sp.sp_backend.mesh import Mesh


@torch.no_grad()
def forward(mesh, kind, size, config, dtype=torch.float32):
    model = models.transformer(kind, **config).to(dtype)
    if mesh:
        wan_sp.parallelize_transformer(model, mesh)
    inputs = models.transformer_inputs(kind, *size)
    return model(**{name: x if name == "timestep" else x.to(dtype) for name, x in inputs.items()}).sample


@matrix(kind=["t2v", "i2v", "flf2v", "a14b-i2v", "5b", "vace", "animate"], degree=DEGREES)
def test_every_rank_gets_the_stock_output(ranks, kind, degree):
    case = (kind, (2, 3, 6, 10), {})  # Batch 2, of 45 tokens.
    for output in ranks(degree).run(forward, *case):
        assert_same(output, forward(None, *case))


@pytest.mark.parametrize(
    ("degree", "kind", "size", "heads"),
    [
        pytest.param(8, "t2v", (1, 3, 6, 10), 12, id="12 heads on 8"),
        pytest.param(3, "t2v", (1, 2, 4, 10), 2, id="2 heads on 3"),
        pytest.param(8, "t2v", (1, 2, 4, 10), 1, id="1 head on 8"),
        pytest.param(2, "t2v", (1, 2, 4, 6), 40, id="40 heads on 2"),
        pytest.param(8, "t2v", (1, 1, 2, 6), 2, id="3 tokens on 8"),
        pytest.param(4, "5b", (2, 3, 2, 2), 4, id="one token in a frame"),
        pytest.param(3, "5b", (1, 1, 2, 2), 4, id="one token"),
        pytest.param(4, "t2v", (1, 1, 6, 10), 4, id="a single frame"),
        pytest.param(2, "t2v", (1, 2, 7, 5), 4, id="odd latent size"),
        pytest.param(4, "vace", (1, 2, 3, 7), 3, id="VACE, 3 patches on 4"),
        pytest.param(3, "animate", (2, 2, 2, 5), 4, id="Animate, 1 face and 2 patches on 3"),
    ],
)
def test_sizes_need_not_divide(ranks, degree, kind, size, heads):
    case = (kind, size, {"num_attention_heads": heads})
    for output in ranks(degree).run(forward, *case):
        assert_same(output, forward(None, *case))


@matrix(kind=["t2v", "i2v", "5b", "vace", "animate"], degree=[2, 3, 8])
def test_bf16_is_as_near_to_fp32_as_stock(ranks, kind, degree):
    case = (kind, (1, 3, 6, 10), {})
    exact, stock = forward(None, *case), forward(None, *case, torch.bfloat16)
    ours = ranks(degree).run(forward, *case, torch.bfloat16)[0]
    assert ours.dtype == torch.bfloat16
    assert distance(ours, exact) <= 2 * distance(stock, exact)


def flops(mesh, kind, heads):
    """Under Ulysses. A busy machine measures a slow link, and would take the input exchange."""
    with pytest.MonkeyPatch.context() as patch:
        if mesh:
            patch.setattr(mesh.sp.state, "exchange", "ulysses")
        return count_flops(lambda: forward(mesh, kind, (1, 5, 34, 46), {"num_attention_heads": heads}))


@matrix(kind_and_heads=[("t2v", 2), ("t2v", 5), ("vace", 2), ("animate", 4)], degree=DEGREES[1:])
def test_the_busiest_rank_does_its_share_of_the_work(ranks, kind_and_heads, degree):
    shares, whole = ranks(degree).run(flops, *kind_and_heads), flops(None, *kind_and_heads)
    assert whole <= sum(shares)
    assert max(shares) <= 1.1 * whole / degree


def gradients(mesh, kind, size):
    """Two forwards of different sizes come before the backward, which runs the blocks again."""
    model = models.transformer(
        kind, num_attention_heads=2, attention_head_dim=24 if kind == "animate" else 12
    )
    model.enable_gradient_checkpointing()
    if mesh:
        wan_sp.parallelize_transformer(model, mesh)
    outputs = [model(**models.transformer_inputs(kind, *each)).sample for each in (size, (1, 2, 4, 4))]
    sum(output.square().mean() for output in outputs).backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize(
    "case",
    [("5b", (1, 3, 6, 10)), ("5b", (1, 1, 2, 2)), ("vace", (1, 3, 6, 10)), ("animate", (1, 3, 6, 10))],
    ids=["45 tokens", "one token", "VACE", "Animate"],
)
def test_the_ranks_gradients_add_up_to_the_stock_ones(ranks, case):
    summed = [sum(shares) for shares in zip(*ranks(3).run(gradients, *case), strict=True)]
    torch.testing.assert_close(summed, gradients(None, *case), rtol=1e-4, atol=1e-6)


@torch.no_grad()
def use_it_as_stock(mesh):
    model, inputs = models.transformer(), models.transformer_inputs("t2v", 1, 3, 6, 10)
    keys = list(model.state_dict())
    for _ in range(2):
        wan_sp.parallelize_transformer(model, mesh)
    outputs = [model(*inputs.values(), None, False)[0], copy.deepcopy(model)(**inputs).sample]
    with pytest.raises(RuntimeError):
        model(**{**inputs, "encoder_hidden_states": inputs["encoder_hidden_states"].double()})
    outputs.append(model.forward(**inputs).sample)
    model.set_attn_processor(WanAttnProcessor())
    model.fuse_qkv_projections()
    outputs.append(model(**inputs).sample)
    model.unfuse_qkv_projections()
    restore_transformer(model)
    if mesh.sp.is_leader:  # It needs no other rank now.
        outputs.append(model(**inputs).sample)
    assert list(model.state_dict()) == keys
    return outputs


def test_it_stays_a_stock_model(ranks):
    for output in ranks(2).run(use_it_as_stock)[0]:
        assert_same(output, forward(None, "t2v", (1, 3, 6, 10), {}))


@torch.no_grad()
def keys_seen_by_chosen_backend(mesh):
    backends, seen = attention_dispatch._AttentionBackendRegistry._backends, set()
    name = attention_dispatch.AttentionBackendName._NATIVE_MATH
    kernel = backends[name]
    model = models.transformer()
    model.set_attention_backend(name.value)
    wan_sp.parallelize_transformer(model, mesh)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(backends, name, lambda **kwargs: seen.add(kwargs["key"].shape[1:3]) or kernel(**kwargs))
        model(**models.transformer_inputs("t2v", 1, 3, 6, 10))
    return seen


def test_attention_goes_through_the_chosen_backend(ranks):
    all_tokens_of_one_head, text_of_all_heads = (45, 1), (7, 4)
    assert ranks(2).run(keys_seen_by_chosen_backend)[1] == {all_tokens_of_one_head, text_of_all_heads}


class OwnProcessor(WanAttnProcessor):
    pass


def refusals(mesh):
    model, inputs = models.transformer("5b"), models.transformer_inputs("5b", 1, 3, 6, 10)
    wan_sp.parallelize_transformer(model, mesh)
    with pytest.raises(wan_sp.WanSPError, match=r"timestep has the shape \(1, 3\); .* or \(1, 45\)"):
        model(**{**inputs, "timestep": torch.zeros(1, 3)})
    with pytest.raises(wan_sp.WanSPError, match=r"\(batch, 48, frames"):
        model(**{**inputs, "hidden_states": torch.zeros(1, 16, 3, 6, 10)})
    for kind, name in (("vace", "control_hidden_states"), ("animate", "pose_hidden_states")):
        model, inputs = models.transformer(kind), models.transformer_inputs(kind, 1, 3, 6, 10)
        wan_sp.parallelize_transformer(model, mesh)
        with pytest.raises(wan_sp.WanSPError, match=f"{name} must have the shape"):
            model(**{**inputs, name: inputs[name].repeat(1, 1, 1, 2, 1)})
    model = models.transformer()
    model.set_attn_processor(OwnProcessor())
    with pytest.raises(wan_sp.WanSPError, match="OwnProcessor"):
        wan_sp.parallelize_transformer(model, mesh)
    return "refused"


def test_what_would_go_wrong_over_ranks_is_refused_by_name(ranks):
    assert ranks(2).run(refusals) == ["refused"] * 2
    with pytest.raises(wan_sp.WanSPError, match="Linear cannot be split"):
        wan_sp.parallelize_transformer(torch.nn.Linear(1, 1), Mesh.solo(torch.device("cpu")))
