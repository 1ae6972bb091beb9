"""Which model, and which of its experts, a LoRA is for."""

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import save_file

from support import models
from support.models import assert_same, randn
from testbed import files
from wan_sp import WanSPError

EXPERTS = {"high": "transformer", "low": "transformer_2"}


def pairs(*layers):
    factors = {"lora_A": randn(4, 48) / 3, "lora_B": randn(48, 4, seed=1) / 3}
    return {f"{layer}.{name}.weight": x.clone() for layer in layers for name, x in factors.items()}


@pytest.fixture
def trained(tmp_path):
    """`trained(noise)`: a LoRA's file that records its expert, and what it adds."""

    def write(noise):
        up_and_down = pairs("transformer.blocks.0.attn1.to_v")
        save_file(up_and_down, file := tmp_path / f"{noise}.safetensors", {"wan_sp.expert": noise})
        down, up = up_and_down.values()
        return file, {"blocks.0.attn1.to_v.weight": up @ down}

    return write


@pytest.mark.filterwarnings("error:.*LoRA")
@pytest.mark.parametrize("noise", EXPERTS)
def test_it_goes_to_the_expert_that_it_records(load, stock, forward, trained, noise):
    pipe, oracle = load("a14b", 1), stock("a14b")
    file, added = trained(noise)
    with pytest.raises(WanSPError, match=f"trained for the {noise}-noise expert, not"):
        pipe.load_lora_weights(file, "a", load_into_transformer_2=noise == "high")
    assert pipe.get_list_adapters() == {}
    for options in ({}, {"hotswap": True}, {"hotswap": True, "load_into_transformer_2": noise == "low"}):
        pipe.load_lora_weights(file, "a", **options)
        for expert in EXPERTS.values():
            right = files.changed(getattr(oracle, expert), (int(expert == EXPERTS[noise]), added))
            assert_same(forward(getattr(pipe, expert)), forward(right))


def test_beside_pefts_adapters_the_expert_and_the_depth_count_too(load, trained):
    pipe = load("a14b", 1, transformer_2=models.transformer())
    pipe.transformer_2.add_adapter(LoraConfig(r=2, target_modules=["to_q"]), "mine")
    pipe.load_lora_weights(trained("low")[0], "low")
    assert pipe.get_list_adapters() == {"transformer_2": ["mine", "low"]}
    deeper = pairs("transformer.blocks.0.attn1.to_v", "transformer.blocks.2.attn1.to_v")
    with pytest.raises(WanSPError, match="for a deeper model"):
        pipe.load_lora_weights(deeper, load_into_transformer_2=True)


def test_a_missing_expert_is_refused_but_a_model_without_experts_takes_it(load, stock, forward, trained):
    file, added = trained("low")
    with pytest.raises(WanSPError, match="low-noise expert, which this pipeline lacks"):
        load("a14b", 1, transformer_2=None).load_lora_weights(file)
    pipe = load("t2v", 1)
    with pytest.warns(UserWarning, match="at every noise level"):
        pipe.load_lora_weights(file)
    assert_same(forward(pipe.transformer), forward(files.changed(stock().transformer, (1, added))))


def test_a_lora_for_another_model_is_refused_though_some_of_it_fits(load_only):
    pipe = load_only(models.transformer(), 1)
    fused = (f"blocks.0.self_attn.{x}" for x in ("qkv", "gate", "o"))
    for message, lora in [
        ("at least 20 blocks where this one has 2", pairs(*(f"blocks.{n}.attn1.to_q" for n in range(20)))),
        ("at least 3 blocks", files.distillation_lora(models.transformer(num_layers=3))[0]),
        ("at least 3 blocks", pairs(*(f"lora_unet_blocks_{n}_self_attn_q" for n in range(3)))),
        ("another size, as .*ffn", files.distillation_lora(models.transformer(ffn_dim=40))[0]),
        ("4 of its 6 keys have no target", pairs(*fused)),
    ]:
        with pytest.raises(WanSPError, match=message):
            pipe.load_lora_weights(lora)
    assert pipe.get_list_adapters() == {}


@pytest.mark.parametrize("kind", ["i2v", "vace"])
def test_a_lora_for_another_kind_of_wan_is_applied_where_it_fits(load_only, forward, kind):
    theirs = models.transformer(kind)
    lora, added = files.distillation_lora(theirs)
    plain = models.transformer(num_layers=len(theirs.blocks))
    lora |= pairs(*(f"lora_te_encoder_block_{n}_layer_0_SelfAttention_q" for n in range(len(lora))))
    pipe, ours = load_only(files.changed(plain), 1), plain.state_dict()
    with pytest.warns(UserWarning, match="keys with no target"):
        pipe.load_lora_weights(lora)
    fitting = {name: x for name, x in added.items() if name in ours and x.shape == ours[name].shape}
    assert_same(forward(pipe.transformer), forward(files.changed(plain, (1, fitting))))
    assert not torch.allclose(forward(pipe.transformer), forward(plain))
