"""Each way to change or walk a model takes effect or is refused by name, and the remedies work."""

import copy
import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
from diffusers import FirstBlockCacheConfig, WanPipeline, WanTransformer3DModel
from diffusers.hooks import apply_first_block_cache, apply_layerwise_casting
from diffusers.models.transformers import transformer_wan
from peft import LoraConfig

import wan_sp
from support import models
from support.models import assert_same, distance, randn, request
from testbed import files
from wan_sp import WanSPError
from wan_sp.models.patching import has_accelerate_hook
from wan_sp.models.transformer.lora_methods import METHODS

INPUTS = models.transformer_inputs("t2v", 1, 3, 6, 10)
ALONE = dict.fromkeys(("vae", "text_encoder", "tokenizer"))


@torch.no_grad()
def forward(model):
    return model(**INPUTS).sample + 0


def replace_rope(model):
    model.rope = transformer_wan.WanRotaryPosEmbed(model.config.attention_head_dim, (1, 2, 2), 64, theta=3.0)


def edit_weights(model):
    for _, parameter in model.named_parameters():
        parameter.data.mul_(0.8)


def edit_unnamed_weights(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.8


def edit_buffers(model):
    for buffer in model.buffers():
        buffer.data.mul_(0.5)


def edit_layers(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.RMSNorm):
            layer.eps = 1.0


def replace_children(model):
    """As torchao's `quantize_` walks."""
    for name, child in list(model.named_children()):
        if isinstance(child, torch.nn.Linear):
            child.weight = torch.nn.Parameter(child.weight.detach().round(decimals=1))
        replace_children(child)
        setattr(model, name, child)


CHANGES = {
    replace_rope: "Setting 'rope'",
    edit_weights: "named_parameters",
    edit_unnamed_weights: "parameters",
    edit_buffers: "buffers",
    edit_layers: "modules",
    replace_children: "named_children",
}


def test_what_cannot_reach_the_workers_is_refused_by_name(ranks, load, stock, video):
    pipe, pids = load(), ranks(2).pool.pids
    uses = CHANGES | {
        lambda model: list(model.children()): "children",
        lambda model: sum(x.numel() for x in model.parameters()): "parameters",
        lambda model: [x.dtype for x in model.parameters()]: "parameters",
        lambda model: model.get_submodule("blocks.0"): "get_submodule",
        lambda model: model.register_buffer("extra", torch.ones(1)): "register_buffer",
        lambda model: model.register_full_backward_hook(print): "register_full_backward_hook",
        lambda model: model.requires_grad_(): "requires_grad_",
        lambda model: model.set_attn_processor(object()): "set_attn_processor",
        lambda model: model.state_dict(): "state_dict",
        lambda model: model.add_adapter(LoraConfig(target_modules=["to_q"])): "add_adapter",
        lambda model: model.to("meta"): "'meta'",
        lambda model: model.blocks: "'blocks'",
        lambda model: setattr(model, "extra", torch.nn.Identity()): "'extra'",
        lambda model: setattr(model, "gradient_checkpointing", True): "'gradient_checkpointing'",
        lambda model: delattr(model, "norm_out"): "Deleting 'norm_out'",
        lambda model: apply_layerwise_casting(model, torch.float16, torch.float32): "named_children",
        copy.deepcopy: "cannot be copied",
        lambda _: pipe.vae.apply(print): "apply",
        lambda _: pipe.vae.decoder: "'decoder'",
        lambda _: setattr(pipe.vae, "decoder", None): "Setting 'decoder'",
        lambda _: pipe.vae.decode(randn(1, 16, 1, 2, 2).requires_grad_()): "Gradients",
        lambda _: pipe(
            **request(prompt=None, prompt_embeds=randn(1, 7, 5), guidance_scale=1)
        ): "text embeddings",
        lambda model: model(**INPUTS, encoder_hidden_states_image=randn(1, 2, 3)): "no image embeddings",
    }
    for use, named in uses.items():
        with pytest.raises(WanSPError, match=named):
            use(pipe.transformer)
    assert_same(pipe(**request()).frames, video())
    assert ranks(2).pool.pids == pids


BAD_INPUTS = {
    "t2v": [
        ("timestep", lambda x: x[0], r"timestep has the shape \(\); give one of shape \(2,\) or \(2, 45\)"),
        ("timestep", lambda x: 500, "timestep is not a tensor"),
        ("timestep", lambda x: x.repeat(2), "timestep has the shape"),
        ("timestep", lambda x: x.repeat(45, 1).T[:, 1:], "timestep has the shape"),
        ("hidden_states", lambda x: x.numpy(), "takes latents of shape"),
        ("hidden_states", lambda x: x.half(), "is torch.float32 but hidden_states is torch.float16"),
        ("encoder_hidden_states", lambda x: x.double(), "encoder_hidden_states is torch.float64"),
        ("encoder_hidden_states", lambda x: x.repeat(2, 1, 1), "takes text embeddings"),
    ],
    "flf2v": [
        ("encoder_hidden_states_image", lambda x: x[:2], "a first and a last image"),
        ("encoder_hidden_states_image", lambda x: x[:, 1:], r"shape \(4, 5, 16\)"),
    ],
    "vace": [
        ("timestep", lambda x: x.repeat(45, 1).T, r"give one of shape \(2,\) to"),
        ("control_hidden_states", lambda x: x[:1], "control_hidden_states must have the shape"),
        ("control_hidden_states", lambda x: x.half(), "control_hidden_states is torch.float16"),
    ],
    "animate": [
        ("encoder_hidden_states_image", lambda x: x[:1], r"shape \(2, tokens, 16\)"),
        ("encoder_hidden_states_image", lambda x: x.half(), "encoder_hidden_states_image is torch.float16"),
        ("face_pixel_values", lambda x: x[:1], "face_pixel_values must have the shape"),
        ("pose_hidden_states", lambda x: x.repeat(2, 1, 1, 1, 1), "pose_hidden_states must have the shape"),
    ],
}


@pytest.mark.parametrize("kind", BAD_INPUTS)
@torch.no_grad()
def test_inputs_that_stock_fails_on_reach_no_worker(ranks, load, kind):
    model, stock = load(kind, **ALONE).transformer, models.transformer(kind)
    inputs, pids = models.transformer_inputs(kind, 2, 3, 6, 10), ranks(2).pool.pids
    for name, spoil, message in BAD_INPUTS[kind]:
        spoiled = inputs | {name: spoil(inputs[name])}
        with pytest.raises((RuntimeError, AssertionError, AttributeError, TypeError)):
            stock(**spoiled)
        with pytest.raises(WanSPError, match=message):
            model(**spoiled)
    broadcast = {name: inputs[name][:1] for name in inputs.keys() & {"timestep", "pose_hidden_states"}}
    assert_same(model(**inputs | broadcast).sample, stock(**inputs | broadcast).sample)
    assert ranks(2).pool.pids == pids


def test_a_stock_pipeline_can_hold_proxies_and_hook_them_for_offloading(load, video):
    ours = load()
    holder = WanPipeline(**ours.components)
    holder.enable_model_cpu_offload(device="cpu")  # Ours passes this over on CPU ranks.
    for _ in range(2):  # A generation ends by putting the hooks on again.
        assert has_accelerate_hook(ours.transformer)
        assert_same(holder(**request()).frames, video())
    holder.remove_all_hooks()
    assert_same(ours(**request()).frames, video())


def test_what_a_proxy_can_serve_takes_effect(load, stock, tmp_path):
    ours, theirs = load(), stock()
    for pipe in (ours, theirs):
        pipe.transformer.note = "a script's own"
        pipe.transformer.requires_grad_(False).register_forward_hook(lambda _, args, out: (out[0] * 0.9,))
        pipe.vae.register_to_config(latents_mean=[0.3] * 16)
        pipe.vae.config.latents_std = [0.7] * 16
        torch.nn.ModuleList([pipe.transformer, pipe.vae]).double()
    first = next(ours.transformer.parameters())
    assert (first.device.type, first.dtype, ours.vae.dtype) == ("cpu", torch.float64, torch.float64)
    assert_same(ours(**request()).frames, theirs(**request()).frames)
    ours.vae.save_pretrained(tmp_path)
    assert type(theirs.vae).load_config(tmp_path)["latents_mean"] == [0.3] * 16


def test_patches_to_code_that_the_workers_run_are_not_swallowed(load, monkeypatch):
    model = load(**ALONE).transformer
    for owner, name in ((WanTransformer3DModel, "forward"), (transformer_wan.WanAttnProcessor, "__call__")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda self, hidden_states, **kwargs: None)
            with pytest.raises(WanSPError, match=f"{owner.__name__}.{name} of diffusers was replaced"):
                forward(model)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args: None)
    with pytest.warns(UserWarning, match="set_attention_backend"):
        forward(model)


@pytest.mark.parametrize("degree", [1, 2])
@torch.no_grad()
def test_compiling_a_vaes_method_says_that_it_has_no_effect(load, degree):
    vae, latents = load(degree=degree).vae, randn(1, 16, 2, 2, 2)
    with pytest.warns(UserWarning, match="no effect on a VAE"):
        video = torch.compile(vae.decode, backend="eager")(latents).sample
    assert_same(video, models.vae().decode(latents).sample)


def test_compiling_a_proxys_forward_names_the_way_that_works(load):
    model = load(**ALONE).transformer
    model.forward = torch.compile(model.forward, backend="eager")
    with pytest.warns(UserWarning, match="call compile_repeated_blocks"):
        assert_same(forward(model), forward(models.transformer()))


def with_real_models(mesh, folder):
    """Each change holds, also once the weights have left the device and come back."""
    for change in CHANGES:
        stock = models.transformer()
        before = forward(stock)
        with wan_sp.WanSPPipeline.from_pretrained(
            folder, devices="cpu", **ALONE, **mesh_options(mesh)
        ) as pipe:
            forward(pipe.transformer)
            for model in (pipe.transformer, stock):
                change(model)
            assert distance(forward(stock), before) > 100 * models.TOLERANCE, change
            pipe._prepare_models()  # As each generation does.
            assert_same(forward(pipe.transformer), forward(stock))
            pipe.transformer.enable_group_offload(torch.device("cpu"))
            assert_same(forward(pipe.transformer), forward(stock))


def mesh_options(mesh):
    return {} if mesh else {"sp_degree": 1}


def test_the_remedy_of_real_models_works(ranks, folder):
    with_real_models(None, folder())
    ranks(2).run(with_real_models, folder())


@pytest.mark.parametrize("change", [edit_weights, edit_unnamed_weights, replace_children])
def test_a_weight_that_is_not_on_the_device_refuses_edits_and_the_remedy_works(load, change):
    with pytest.raises(WanSPError, match="change a transformer that you loaded yourself"):
        change(load(degree=1, weight_placement="offload", **ALONE).transformer)
    change(own := models.transformer())
    right = forward(own)
    assert_same(forward(load(transformer=own, **ALONE).transformer), right)
    assert_same(
        forward(load(degree=1, transformer=own, weight_placement="offload", **ALONE).transformer), right
    )


def test_an_object_that_would_lose_something_on_the_way_is_refused(load):
    lora = files.distillation_lora(models.transformer())[0]
    changes = {
        lambda model: model.blocks[0].register_forward_hook(print): "a forward hook at 'blocks.0'",
        lambda model: model.add_adapter(LoraConfig(target_modules=["to_q"])): "LoRA",
        lambda model: load(degree=1, transformer=model, **ALONE).load_lora_weights(lora): "a forward hook",
        lambda model: apply_first_block_cache(model, FirstBlockCacheConfig()): "the hook",
        lambda model: model.to("meta"): "never loaded",
        lambda model: model.blocks.pop(1): "no layer 'blocks.1'",
        lambda model: setattr(model.proj_out, "bias", None): "a bias of another kind",
        edit_layers: "a changed 'eps' at 'blocks.0.attn1.norm_q'",
    }
    for change, named in changes.items():
        change(model := models.transformer())
        with pytest.raises(WanSPError, match=named):
            load(transformer=model, **ALONE)


@pytest.mark.parametrize(("degree", "is_closed"), [(1, True), (2, True), (2, False)])
def test_from_pipe_leaves_the_stock_pipeline_as_it_was(ranks, stock, video, degree, is_closed):
    def traces(pipe):
        layers = [x for model in (pipe.text_encoder, pipe.transformer, pipe.vae) for x in model.modules()]
        return [
            (
                len(x._forward_pre_hooks),
                len(x._forward_hooks),
                [key for key in vars(x) if "wan_sp" in key or key in METHODS],
            )
            for x in layers
        ]

    theirs, _ = stock(), ranks(2)
    theirs(**request())
    before = traces(theirs)
    ours = wan_sp.WanSPPipeline.from_pipe(theirs, sp_degree=degree, devices="cpu")
    pickle.dumps(theirs.text_encoder._forward_pre_hooks)
    assert_same(copy.deepcopy(theirs)(**request()).frames, video())
    assert_same(ours(**request()).frames, video())
    if is_closed:
        ours.close()
    else:
        del ours
        gc.collect()
    assert traces(theirs) == before
    assert type(theirs) is WanPipeline


@pytest.mark.parametrize(("placement", "is_given"), [("auto", False), ("offload", False), ("offload", True)])
def test_loading_inside_inference_mode(load, stock, video, placement, is_given):
    lora, added = files.distillation_lora(models.transformer())
    with torch.inference_mode():
        given = {"transformer": models.transformer()} if is_given else {}
        pipe = load(degree=1, weight_placement=placement, **given)
        pipe.to(torch.float64).to(torch.float32)
        assert_same(pipe(**request()).frames, video())
        pipe.load_lora_weights(lora)
    assert_same(forward(pipe.transformer), forward(files.changed(models.transformer(), (1, added))))
