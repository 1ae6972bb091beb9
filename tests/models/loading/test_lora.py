"""LoRAs, against the stock model with the changes added to its weights."""

import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

import wan_sp
from support import models
from support.models import assert_same, randn, request
from testbed import files
from wan_sp import WanSPError

DOWN, UP = randn(4, 48) / 3, randn(48, 4, seed=1) / 3
_NAMED = "lora_A.style", "lora_B.style"
BOTH_WAYS = pytest.mark.parametrize("degree", [1, 2], ids=["as a rank", "in a pool"])


@pytest.mark.parametrize(
    ("layer", "down", "up", "alpha"),
    [
        ("diffusion_model.blocks.1.self_attn.o", "lora_down", "lora_up", None),
        ("diffusion_model.blocks.1.self_attn.o", "lora_A", "lora_B", 1.0),
        ("lora_unet_blocks_1_self_attn_o", "lora_down", "lora_up", 8.0),
        ("lora_unet__blocks_1_self_attn_o", "lora_down", "lora_up", 2.0),
        ("blocks.1.self_attn.o", "lora_A.default", "lora_B.default", None),
        ("transformer.blocks.1.attn1.to_out.0", "lora_A", "lora_B", None),
        ("pipe.dit.blocks.1.self_attn.o", "lora_A.default", "lora_B.default", None),
        ("base_model.model._orig_mod.blocks.1._checkpoint_wrapped_module.attn1.to_out.0", *_NAMED, 2.0),
    ],
)
def test_every_spelling(load_only, forward, tmp_path, layer, down, up, alpha):
    tensors = {f"{layer}.{down}.weight": DOWN, f"{layer}.{up}.weight": UP}
    save_file(
        tensors | ({f"{layer}.alpha": torch.tensor(alpha)} if alpha else {}), tmp_path / "lora.safetensors"
    )
    pipe = load_only(models.transformer(), 1)
    pipe.load_lora_weights(tmp_path, weight_name="lora.safetensors")
    added = {"blocks.1.attn1.to_out.0.weight": UP @ DOWN * (alpha or 4) / 4}
    assert_same(forward(pipe.transformer), forward(files.changed(models.transformer(), (1, added))))


def test_a_lora_that_diffusers_saved_keeps_its_alpha(load, stock, forward, tmp_path):
    layers = {
        f"blocks.0.attn1.{to}.lora_{x}.weight": w.clone()
        for to in ("to_k", "to_v")
        for x, w in zip("AB", (DOWN, UP), strict=True)
    }
    config = {"r": 4, "lora_alpha": 2, "alpha_pattern": {"to_v": 6}, "target_modules": ["to_k", "to_v"]}
    config["rank_pattern"] = {}  # diffusers 0.36 cannot load it without.
    WanPipeline.save_lora_weights(tmp_path, layers, transformer_lora_adapter_metadata=config)
    pipes = load(), stock()
    for pipe in pipes:
        pipe.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    assert_same(*(forward(pipe.transformer) for pipe in pipes))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        (None, {}),
        ("adapter_model.safetensors", {"use_rslora": True, "lora_bias": True}),
        ("adapter_model.bin", {"alpha_pattern": {r"blocks\.1\..*to_v": 3}, "rank_pattern": {"to_k": 2}}),
    ],
)
def test_a_folder_that_peft_saved_gives_pefts_result(load, forward, tmp_path, name, config):
    config = LoraConfig(r=4, lora_alpha=8, target_modules=["to_k", "to_v"], init_lora_weights=False, **config)
    theirs = get_peft_model(models.transformer(), config)
    theirs.save_pretrained(tmp_path, safe_serialization=name != "adapter_model.bin")
    pipe = load()
    pipe.load_lora_weights(tmp_path / name if name else tmp_path)
    assert_same(forward(pipe.transformer), forward(theirs))


def test_a_peft_folder_that_also_changes_the_base_is_refused(load_only, tmp_path):
    config = LoraConfig(r=4, target_modules=["to_k"], modules_to_save=["proj_out"])
    get_peft_model(models.transformer(), config).save_pretrained(tmp_path)
    with pytest.raises(WanSPError, match=r"modules_to_save=\['proj_out'\]"):
        load_only(models.transformer(), 1).load_lora_weights(tmp_path)


@pytest.mark.filterwarnings("error:.*LoRA")
@pytest.mark.parametrize("calls", [[None], [False, True], [None, True]], ids=str)
def test_a_file_for_both_experts_gives_each_its_own(load, stock, forward, calls):
    pipe, oracle = load("a14b"), stock("a14b")
    signs = {"transformer_2": -1, "transformer": 1}
    lora = {
        f"{expert}.blocks.0.attn1.to_v.lora_{part}.weight": x
        for expert, sign in signs.items()
        for part, x in (("A", DOWN), ("B", sign * UP))
    }
    for choice in calls:
        pipe.load_lora_weights(
            lora, "both", **({} if choice is None else {"load_into_transformer_2": choice})
        )
    assert pipe.get_list_adapters() == {"transformer": ["both"], "transformer_2": ["both"]}
    for expert, sign in signs.items():
        right = files.changed(getattr(oracle, expert), (sign, {"blocks.0.attn1.to_v.weight": UP @ DOWN}))
        assert_same(forward(getattr(pipe, expert)), forward(right))


@BOTH_WAYS
def test_a_transformers_own_methods_take_what_stock_takes(
    load, stock, forward, tmp_path, monkeypatch, degree
):
    ours, theirs = load(degree=degree).transformer, stock().transformer
    monkeypatch.chdir(tmp_path)  # The workers started elsewhere.
    pair = {"unet.blocks.0.attn1.to_v.lora_A.weight": DOWN, "unet.blocks.0.attn1.to_v.lora_B.weight": UP}
    save_file(pair, "mine.safetensors")
    alphas = {"unet.blocks.0.attn1.to_v.alpha": 2}
    for model in (ours, theirs):
        model.load_lora_adapter(".", "unet", weight_name="mine.safetensors", network_alphas=alphas)
        model.set_adapters("default_0", np.float32(0.7))
    assert_same(forward(ours), forward(theirs))

    ours.save_lora_adapter("saved", "default_0")
    again = models.transformer()
    again.load_lora_adapter("saved", prefix=None, weight_name="pytorch_lora_weights.safetensors")
    again.set_adapters("default_0", 0.7)
    assert_same(forward(again), forward(theirs))


@pytest.mark.filterwarnings("ignore:As in diffusers")
@BOTH_WAYS
def test_each_expert_has_its_own(ranks, load, stock, degree):
    pipe, oracle = load("a14b", degree, weight_placement="offload"), stock("a14b")
    (high, first), (low, second), (style, third) = (
        files.distillation_lora(oracle.transformer, n) for n in range(3)
    )
    pids = ranks(2).pool.pids
    pipe.load_lora_weights(high, "high")
    pipe.load_lora_weights(low, "low", load_into_transformer_2=True)
    for expert in (False, True):
        pipe.load_lora_weights(style, "style", load_into_transformer_2=expert)
    pipe.set_adapters(["high", "low", "style"], [0.9, 0.6, {"transformer": 0.1, "transformer_2": -0.3}])
    assert pipe.get_list_adapters() == {"transformer": ["high", "style"], "transformer_2": ["low", "style"]}
    oracle.transformer = files.changed(oracle.transformer, (0.9, first), (0.1, third))
    oracle.transformer_2 = files.changed(oracle.transformer_2, (0.6, second), (-0.3, third))
    assert_same(*(each(**request("a14b", output_type="latent")).frames for each in (pipe, oracle)))
    assert ranks(2).pool.pids == pids


@BOTH_WAYS
def test_switching_fusing_and_swapping_act_as_in_stock(load, stock, forward, tmp_path, degree):
    def lora(sign):
        return {
            "transformer.blocks.0.attn1.to_v.lora_A.weight": DOWN,
            "transformer.blocks.0.attn1.to_v.lora_B.weight": sign * UP,
        }

    def steps(pipe, folder):
        pipe.load_lora_weights(lora(1), "a")
        yield pipe.disable_lora()
        yield pipe.enable_lora()
        yield pipe.load_lora_weights(lora(-1), "a", hotswap=True)
        yield pipe.fuse_lora(lora_scale=0.5)
        yield pipe.unfuse_lora()
        pipe.set_adapters("a", 0.8)
        yield pipe.fuse_lora()
        yield pipe.unload_lora_weights()
        pipe.transformer.save_pretrained(folder)
        pipe.transformer = type(models.transformer()).from_pretrained(folder)
        yield None

    ours, theirs = load(degree=degree), stock()
    for _ in zip(steps(ours, tmp_path / "a"), steps(theirs, tmp_path / "b"), strict=True):
        assert_same(forward(ours.transformer), forward(theirs.transformer))


def test_compiled_blocks_notice_a_later_lora(load_only, single_file, forward):
    path, stock = single_file("scaled fp8")
    pipe = load_only(path, 1, weight_placement="shard")
    pipe.transformer.compile_repeated_blocks(backend="eager")
    assert_same(forward(pipe.transformer), forward(stock))
    lora, added = files.distillation_lora(stock)
    pipe.load_lora_weights(lora)
    assert_same(forward(pipe.transformer), forward(files.changed(stock, (1, added))))


@torch.no_grad()
def on_every_rank(mesh, folder, path, lora, placement):
    options = {"transformer": path, "devices": "cpu", "weight_placement": placement}
    with wan_sp.WanSPPipeline.from_pretrained(folder, **options) as pipe:
        pipe.load_lora_weights(lora)
        return pipe.transformer(**models.transformer_inputs("t2v", 1, 3, 6, 10)).sample


@pytest.mark.parametrize("placement", ["auto", "shard", "offload"])
def test_ranks_that_run_the_script(ranks, folder, single_file, forward, placement):
    path, stock = single_file("comfy fp8")
    lora, added = files.distillation_lora(stock)
    for ours in ranks(3).run(on_every_rank, folder(), path, lora, placement):
        assert_same(ours, forward(files.changed(stock, (1, added))))


@BOTH_WAYS
def test_keys_with_no_target_are_counted_once_and_the_rest_applied(load, forward, degree):
    lora, added = files.distillation_lora(models.transformer())
    for name in ("k_img.lora_down.weight", "k_img.lora_up.weight", "norm_k_img.diff"):
        lora[f"diffusion_model.blocks.0.cross_attn.{name}"] = DOWN
    pipe = load(degree=degree)
    with pytest.warns(UserWarning, match="has 3 keys with no target") as caught:
        pipe.load_lora_weights(lora)
    assert len(caught) == 1
    assert_same(forward(pipe.transformer), forward(files.changed(models.transformer(), (1, added))))


def test_a_bad_lora_changes_nothing(ranks, load, forward, tmp_path):
    pipe, pids = load(), ranks(2).pool.pids
    good, added = files.distillation_lora(models.transformer())
    pipe.load_lora_weights(good, "good")
    save_file(good, tmp_path / "bad.safetensors", {"lora_adapter_metadata": "{"})
    for message, bad in {
        "name no layer": {"lora_unet_double_blocks_0_img_attn_qkv.diff": UP},
        "a model of another size": files.distillation_lora(models.transformer(num_attention_heads=6))[0],
        "holds no LoRA": models.transformer().state_dict(),
        "is a DoRA": good | {"diffusion_model.blocks.0.ffn.0.dora_scale": UP},
        "half of the pair": {"diffusion_model.blocks.0.ffn.0.lora_up.weight": UP},
        "does not exist": "missing.safetensors",
        "has rank 0": {
            "blocks.0.attn1.to_q.lora_A.weight": DOWN[:0],
            "blocks.0.attn1.to_q.lora_B.weight": UP[:, :0],
        },
        "holds several LoRAs": good | {f"model.{key}": x for key, x in good.items()},
        "in the header of .* is damaged": tmp_path / "bad.safetensors",
    }.items():
        with pytest.raises(WanSPError, match=message) as raised:
            pipe.load_lora_weights(bad)
        assert "\n" not in str(raised.value)
    for message, mistake in {
        "already loaded": lambda: pipe.load_lora_weights(good, "good"),
        "has no transformer_2": lambda: pipe.load_lora_weights(good, load_into_transformer_2=True),
        "No LoRA named 'god'": lambda: pipe.set_adapters("god"),
        "did you mean 'weight_name'": lambda: pipe.load_lora_weights(good, weights_name="a"),
        "are not strengths": lambda: pipe.set_adapters("good", float("nan")),
    }.items():
        with pytest.raises(WanSPError, match=message):
            mistake()
    assert_same(forward(pipe.transformer), forward(files.changed(models.transformer(), (1, added))))
    assert (pipe.get_active_adapters(), ranks(2).pool.pids) == (["good"], pids)
