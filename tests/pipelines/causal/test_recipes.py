"""Files laid out as Self-Forcing and LongLive save theirs, and the recipes that come with weights."""

from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file

from support import models
from testbed import files
from wan_sp import WanSPCausalPipeline, WanSPError
from wan_sp.pipelines.causal.recipes import METADATA, RECIPES, Recipe, recipe_of
from wan_sp.pipelines.causal.sampler import BlockSampler

REQUEST = {"prompt": {0: "a", 1: "b"}, "height": 32, "width": 32, "num_frames": 13, "output_type": "latent"}
FORMAT_1 = """{"format": 1, "block_frames": 2, "window_frames": 4, "sink_frames": 2, "num_inference_steps": 2,
"guidance_scale": 5.0, "shift": null, "is_distilled": false, "recaches": false}"""

pytestmark = pytest.mark.filterwarnings("error:This checkpoint was not trained")


def as_published(model, wrapper=""):
    names = (files.original(name).replace("blocks.0.", f"blocks.0.{wrapper}") for name in model.state_dict())
    return {f"model.{wrapper}{name}": x for name, x in zip(names, model.state_dict().values(), strict=True)}


def video(folder, lora=None, degree=1, given=None, **parts):
    with WanSPCausalPipeline.from_pretrained(folder, sp_degree=degree, devices="cpu", **parts) as pipe:
        if lora:
            pipe.load_lora_weights(lora)
        length = {"num_frames": 33 if pipe.config.expand_timesteps else 13}
        return pipe(**REQUEST | length | (given or {}), generator=torch.Generator().manual_seed(0)).frames


SELF_FORCING_TRAINER = ("generator", "critic", "generator_ema")
LONGLIVE_TRAINER = (*SELF_FORCING_TRAINER, "generator_optimizer", "critic_optimizer", "step")
LONGLIVE_2_TRAINER = ("generator", "generator_ema", "generator_optimizer", "step")


def save_as_trainer(path, kind, keys):
    """Save a checkpoint with these keys, and return the different model that is under each."""
    held = {key: models.transformer(kind, seed=3 + n) for n, key in enumerate(SELF_FORCING_TRAINER)}
    content = {
        key: as_published(model, "_fsdp_wrapped_module." if key == "generator_ema" else "")
        for key, model in held.items()
    }
    optimizer = {"state": {"w": {"exp_avg": torch.zeros(2)}}, "param_groups": [{"betas": (0.0, 0.999)}]}
    content |= {"generator_optimizer": optimizer, "critic_optimizer": optimizer, "step": 7}
    torch.save({key: content[key] for key in keys}, path)
    return held


@pytest.mark.parametrize(
    ("kind", "keys", "choice", "taken", "recipe", "degree"),
    [
        ("t2v", ("generator_ema",), "", "generator_ema", "self-forcing", 2),
        ("t2v", SELF_FORCING_TRAINER, "", "generator", "longlive", 1),
        ("t2v", SELF_FORCING_TRAINER, ":generator_ema", "generator_ema", "self-forcing", 1),
        ("t2v", ("generator",), "", "generator", "longlive", 1),
        ("t2v", LONGLIVE_TRAINER, "", "generator", "longlive", 1),
        ("t2v", LONGLIVE_TRAINER, ":generator_ema", "generator_ema", "longlive", 2),
        ("5b", LONGLIVE_2_TRAINER, "", "generator", "longlive-2", 2),
    ],
)
def test_published_weights_load_with_their_schedule(
    ranks, folder, tmp_path, kind, keys, choice, taken, recipe, degree
):
    ranks(2)
    model, path = save_as_trainer(tmp_path / "a.pt", kind, keys)[taken], tmp_path / f"a.pt{choice}"
    is_ambiguous = (keys, choice) == (SELF_FORCING_TRAINER, "")
    with pytest.warns(UserWarning, match="taken for LongLive's") if is_ambiguous else nullcontext():
        assert recipe_of(path, model.config) == RECIPES[recipe]
    expected = video(folder(kind), given={"recipe": recipe}, transformer=model)
    models.assert_same(video(folder(kind), degree=degree, transformer=path), expected)


def test_a_choice_that_the_file_lacks_is_refused_with_those_that_it_has(folder, tmp_path):
    save_as_trainer(tmp_path / "a.pt", "t2v", ("generator", "critic", "generator_optimizer", "step"))
    with pytest.raises(WanSPError, match=r"key 'generator_ema'; name one of \['generator', 'critic'\]"):
        video(folder(), transformer=tmp_path / "a.pt:generator_ema")


def test_longlive_2_denoises_at_its_published_timesteps_and_sigmas():
    timesteps, sigmas, noise = (
        [999, 937, 833, 624],
        [0.99980, 0.93727, 0.83306, 0.62469],
        models.randn(1, 2, 8, 2, 2),
    )
    seen = []

    def expert(hidden_states, timestep, **_):
        seen.append((timestep.item(), hidden_states))
        return (torch.ones_like(hidden_states),)

    expert.dtype = torch.float32
    sampler = BlockSampler(
        RECIPES["longlive-2"], None, [expert], None, {0: torch.zeros(1, 1, 1)}, lambda: noise
    )
    (clean,) = sampler.blocks(8)
    assert [timestep for timestep, _ in seen] == timesteps
    # At a constant velocity of 1, the latents fall by just as much as sigma does.
    for x, sigma in zip([*(x for _, x in seen), clean], [*sigmas, 0], strict=True):
        models.assert_same(x, noise - (sigmas[0] - sigma), 2e-5)


def test_longlives_lora_loads_over_its_base(folder, tmp_path):
    model, down, up = models.transformer(), models.randn(4, 48), models.randn(48, 4, seed=1) / 8
    key = "base_model.model.blocks.1.self_attn.v.lora_{}.weight".format
    lora = {key("A"): down, key("B"): up}
    torch.save(
        {"generator_lora": lora, "critic_lora": dict.fromkeys(lora, up), "step": 3}, tmp_path / "lora.pt"
    )
    torch.save({"generator": as_published(model)}, tmp_path / "base.pt")
    merged = files.changed(model, (1, {"blocks.1.attn1.to_v.weight": up @ down}))
    expected = video(folder(), given={"recipe": "longlive"}, transformer=merged)
    models.assert_same(video(folder(), tmp_path / "lora.pt", transformer=tmp_path / "base.pt"), expected)


def test_a_saved_pipeline_keeps_its_recipe(folder, tmp_path):
    torch.save({"generator": as_published(models.transformer(seed=3))}, tmp_path / "a.pt")
    with WanSPCausalPipeline.from_pretrained(folder(), transformer=tmp_path / "a.pt") as pipe:
        pipe.save_pretrained(tmp_path / "saved")
    models.assert_same(video(tmp_path / "saved"), video(folder(), transformer=tmp_path / "a.pt"))


def test_a_save_that_fails_at_the_recipe_changes_no_file(folder, tmp_path):
    torch.save({"generator": as_published(models.transformer())}, tmp_path / "a.pt")
    (tmp_path / "saved/transformer/causal.json").mkdir(parents=True)
    pipe = WanSPCausalPipeline.from_pretrained(folder(), transformer=tmp_path / "a.pt")
    with pipe, pytest.raises(WanSPError, match="in the way"):
        pipe.save_pretrained(tmp_path / "saved")
    assert not [path for path in (tmp_path / "saved").rglob("*") if path.is_file()]


def test_the_recipe_stays_that_of_the_weights_when_their_file_is_replaced(folder, tmp_path):
    torch.save({"generator": as_published(models.transformer())}, tmp_path / "a.pt")
    torch.save({"generator_ema": as_published(models.transformer())}, tmp_path / "b.pt")
    expected = video(folder(), transformer=tmp_path / "a.pt")
    with WanSPCausalPipeline.from_pretrained(folder(), transformer=tmp_path / "a.pt") as pipe:
        (tmp_path / "b.pt").replace(tmp_path / "a.pt")
        models.assert_same(pipe(**REQUEST, generator=torch.Generator().manual_seed(0)).frames, expected)


def test_a_damaged_recipe_matters_only_if_none_is_named(folder, tmp_path):
    models.transformer().save_pretrained(tmp_path)
    (tmp_path / "causal.json").write_text(FORMAT_1[:20])
    with WanSPCausalPipeline.from_pretrained(folder(), transformer=tmp_path) as pipe:
        with pytest.raises(WanSPError, match="or name a recipe"):
            pipe.stream(**REQUEST)
        assert len(list(pipe.stream(**REQUEST, recipe="longlive"))) == 2


def test_a_loras_recipe_holds_while_it_is_loaded(folder, tmp_path):
    save_file(
        files.distillation_lora(models.transformer())[0], tmp_path / "a.safetensors", {METADATA: FORMAT_1}
    )
    with WanSPCausalPipeline.from_pretrained(folder()) as pipe:
        pipe.load_lora_weights(tmp_path / "a.safetensors")
        assert [block.shape[2] for block in pipe.stream(**REQUEST)] == [2, 2]
        pipe.unload_lora_weights()
        with pytest.warns(UserWarning, match="not trained"):
            pipe.stream(**REQUEST)


def test_format_1_is_read_and_a_later_or_damaged_one_is_named(tmp_path):
    (tmp_path / "causal.json").write_text(FORMAT_1)
    assert recipe_of(tmp_path, {}) == Recipe(2, 4, 2, 2)
    for text, words in [(FORMAT_1.replace(": 1,", ": 2,"), "upgrade"), (FORMAT_1[:20], "cannot be read")]:
        (tmp_path / "causal.json").write_text(text)
        with pytest.raises(WanSPError, match=words):
            recipe_of(tmp_path, {})
