"""diffusers' sparse backend, whose result depends on the tokens' order, against the stock model."""

import pytest
import torch
from diffusers.models.attention_dispatch import AttentionBackendName

import wan_sp
from support import models
from support.matrix import exhaustive
from support.models import assert_same, distance
from wan_sp.sp_backend.patching import patch_attr

SOL = "comfy_kitchen_sol"
SIZE = {"num_attention_heads": 5, "attention_head_dim": 128, "num_layers": 1}

pytestmark = pytest.mark.skipif(SOL not in list(AttentionBackendName), reason="This diffusers lacks it.")


@torch.no_grad()
def forward(mesh, kind, layers):
    """There are 429 tokens in 7 blocks. The kernel takes no more queries than keys, so the text is long."""
    model, inputs = models.transformer(kind, **SIZE), models.transformer_inputs(kind, 2, 3, 22, 26)
    width, generator = inputs["encoder_hidden_states"].shape[2], torch.Generator().manual_seed(0)
    inputs["encoder_hidden_states"] = torch.randn(2, 512, width, generator=generator)
    for name, layer in model.named_modules():
        if name.endswith(layers):
            layer.set_attention_backend(SOL)
    if mesh is None:
        return model(**inputs).sample
    wan_sp.parallelize_transformer(model, mesh)
    with patch_attr(mesh.sp.state, "exchange", "input"):  # That would give it the keys in pieces.
        return model(**inputs).sample


@pytest.mark.parametrize(("degree", "kind"), [(3, "t2v"), exhaustive(2, "t2v"), exhaustive(2, "5b")])
def test_every_rank_gets_the_stock_output(ranks, degree, kind):
    expected = forward(None, kind, ("attn1", "attn2"))
    assert min(distance(forward(None, kind, only), expected) for only in ("attn1", "attn2")) > 1e-3
    for output in ranks(degree).run(forward, kind, ("attn1", "attn2")):
        assert_same(output, expected)
