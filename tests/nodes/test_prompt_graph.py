import pytest

from wan_sp.nodes.host import prompt_graph


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


@pytest.mark.parametrize(
    ("settings", "linked", "expected"),
    [([], None, None), (["a"], None, ["a", 0]), (["a", "b"], ["b", 0], ["b", 0])],
    ids=["none", "one that is not connected", "the one in use"],
)
def test_a_node_without_settings_gets_the_workflows(settings, linked, expected):
    prompt = {key: node("WanSPSettings") for key in settings}
    prompt |= {"vae": node("WanSPVAELoader"), "stock": node("VAELoader")}
    prompt["model"] = node("WanSPParallelize", **{"settings": linked} if linked else {})
    prompt_graph.share_settings(prompt)
    found = [prompt[key]["inputs"].get("settings") for key in ("vae", "model", "stock")]
    assert found == [expected, expected, None]


def test_a_signature_follows_what_feeds_a_node_and_not_its_id():
    prompt = {key: node("Load", name=name) for key, name in zip("abc", ("x", "x", "y"), strict=True)}
    prompt |= {key.upper(): node("Use", model=[key, 0]) for key in "abc"}
    a, b, c = map(prompt_graph.signatures(prompt), "ABC")
    assert a == b != c


def test_only_what_both_sides_of_a_switch_need_is_sure_to_run():
    prompt = {"load": node("Load"), "lora": node("Lora", model=["load", 0]), "unused": node("Load")}
    prompt["switch"] = node("Switch", on_true=["lora", 0], on_false=["load", 0])
    prompt["maybe"] = node("Switch", on_true=["unused", 0])
    needed = prompt_graph.sure_to_run(prompt, ["switch", "maybe"], lambda kind, _: kind == "Switch")
    assert needed == {"load", "switch", "maybe"}


@pytest.mark.parametrize(("running", "expected"), [("first", "low"), ("second", "refiner"), ("third", None)])
def test_the_next_model_is_that_of_the_nearest_later_sampler(running, expected):
    prompt = {key: node("WanSPParallelize") for key in ("refiner", "elsewhere", "bypassed", "low", "high")}
    prompt["guider"] = node("Guider", model=["low", 0])
    prompt["first"] = node("Sample", model=["high", 0])
    prompt["second"] = node("Sample", guider=["guider", 0], latent=["first", 0])
    prompt["third"] = node("Sample", model=["refiner", 0], latent=["second", 0])
    prompt["unused"] = node("Sample", model=["bypassed", 0], latent=["first", 0])
    prompt["other"] = node("Sample", model=["elsewhere", 0])
    needed = prompt_graph.sure_to_run(prompt, ["third", "other"], lambda *_: False)
    assert prompt_graph.next_model(prompt, running, needed) == expected


def test_the_models_that_a_decoder_may_serve_are_found_through_guiders_and_switches():
    prompt = {key: node("UNETLoader", unet_name=key) for key in ("a", "b", "earlier")}
    prompt["lora"] = node("Lora", model=["b", 0], model_name="not the model's file")
    prompt["switch"] = node("Switch", on_true=["a", 0], on_false=["lora", 0])
    prompt["guider"] = node("Guider", model=["switch", 0])
    prompt["first"] = node("Sample", model=["earlier", 0])
    prompt["second"] = node("Sample", guider=["guider", 0], latent_image=["first", 0])
    for kind in ("TrimVideoLatent", "ConvertLatents"):
        prompt[kind] = node(kind, samples=["second", 0])
        prompt[f"after {kind}"] = node("VAEDecode", samples=[kind, 0])
    files = {("diffusion_models", name) for name in "ab"}
    assert prompt_graph.models_decoded_by(prompt, "after TrimVideoLatent") == files
    assert prompt_graph.models_decoded_by(prompt, "after ConvertLatents") == {None}
