"""Nodes for the tests alone: seeded inputs, a way to read results, and what other plugins do to a model.

The text encoder and the 2.2 VAE have one size in ComfyUI, so the one is replaced and the other shrunk.
"""

import zlib
from pathlib import Path
from types import SimpleNamespace

import comfy.ldm.wan.uni3c
import comfy.ldm.wan.vae2_2
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import folder_paths
import torch
from aiohttp import web
from comfy_api.torch_helpers import set_torch_compile_wrapper
from safetensors.torch import save_file
from server import PromptServer

NODE_CLASS_MAPPINGS = {}
NUMBER, WORDS = ("INT", {"min": -1, "max": 2**62}), ("STRING", {})


def node(*outputs, **inputs):
    def register(function):
        members = {"RETURN_TYPES": outputs, "OUTPUT_NODE": not outputs, "FUNCTION": "run"}
        members |= {
            "INPUT_TYPES": classmethod(lambda cls: {"required": inputs}),
            "run": staticmethod(function),
        }
        name = function.__name__.title().replace("_", "")
        NODE_CLASS_MAPPINGS[name] = type(name, (), members)

    return register


def randn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Encoder:
    def tokenize(self, text):
        return zlib.crc32(text.encode())

    def encode_from_tokens_scheduled(self, seed):
        return [[randn(1, 512, 4096, seed=seed), {}]]


def small_vae(stock=comfy.ldm.wan.vae2_2.WanVAE, **config):
    return stock(**{**config, "dim": 8, "dec_dim": 8})


comfy.sd.load_clip = lambda *_, **__: Encoder()
comfy.ldm.wan.vae2_2.WanVAE = small_vae


@node("CONDITIONING", seed=NUMBER, tokens=NUMBER, width=NUMBER)
def probe_text(seed, tokens, width):
    return ([[randn(1, tokens, width, seed=seed), {}]],)


@node("CLIP")
def probe_no_clip():
    return (None,)


@node("CLIP_VISION_OUTPUT", seed=NUMBER)
def probe_vision(seed):
    return (SimpleNamespace(penultimate_hidden_states=randn(1, 257, 1280, seed=seed)),)


@node("IMAGE", seed=NUMBER, frames=NUMBER, height=NUMBER, width=NUMBER)
def probe_picture(seed, frames, height, width):
    return (randn(frames, height, width, 3, seed=seed).sigmoid(),)


@node("MASK", seed=NUMBER, frames=NUMBER)
def probe_mask(seed, frames):
    return ((randn(frames, 6, 10, seed=seed) > 0).float(),)


def as_patch(net):
    return comfy.model_patcher.ModelPatcher(net, torch.device("cpu"), torch.device("cpu"))


@node("MODEL_PATCH")
def probe_camera_patch():
    sizes = dict.fromkeys(("conv_out_dim", "dim", "ffn_dim", "time_embed_dim", "out_proj_dim"), 96)
    net = comfy.ldm.wan.uni3c.WanUni3CControlnet(
        **sizes, num_heads=4, num_layers=1, operations=comfy.ops.manual_cast
    )
    return (as_patch(net),)


@node("MODEL_PATCH", "AUDIO_ENCODER_OUTPUT")
def probe_speech():
    def project(first, later):
        return torch.zeros(1, 3, 32, 768)

    net = torch.nn.Module()
    net.audio_proj, project.seq_len = project, 5
    return as_patch(net), {"encoded_audio_all_layers": [randn(1, 40, 8, seed=0)] * 3}


@node("LATENT", batch=NUMBER, channels=NUMBER, frames=NUMBER, height=NUMBER, width=NUMBER)
def probe_latent(batch, channels, frames, height, width):
    return ({"samples": randn(batch, channels, frames, height, width, seed=0)},)


@node(value=("*", {}), name=WORDS)
def probe_save(value, name):
    tensor = value["samples"] if isinstance(value, dict) else value
    save_file({"value": tensor.contiguous()}, Path(folder_paths.get_output_directory(), name))
    return ()


@PromptServer.instance.routes.post("/probe")
async def probe(request):
    """Not a node: a prompt without our loaders would make ComfyUI drop their models."""
    from support.comfyui import in_workers
    from wan_sp.sp_backend.pool.pool import Pool

    job, argument = await request.json()
    if job == "loaded in comfyui":
        loaded = comfy.model_management.loaded_models()
        return web.json_response([type(patcher.model).__name__ for patcher in loaded])
    if job == "swap torch version":
        before, torch.__version__ = torch.__version__, type(torch.__version__)(argument)
        return web.json_response(before)
    (pool,) = (pool for pool in Pool._shared.values() if pool.pids)
    if job == "replay_log":
        return web.json_response([len(each.log) for each in pool._objects.values()])
    return web.json_response(pool.submit(getattr(in_workers, job), argument, local=True).result())


class Guide:
    def __call__(self, inputs, extras=None):
        return {"img": extras["original_block"](inputs)["img"] * 2}


def halved(executor, *inputs, **extras):
    return executor(*inputs, **extras) / 2


def crowded(executor, *inputs, **extras):
    """As a preview's decoder does between steps, on a full GPU."""
    output = executor(*inputs, **extras)
    comfy.model_management.free_memory(1e30, output.device)
    return output


@node("LATENT", latent=("LATENT",))
def probe_cancel_and_unload(latent):
    """Cancel is pressed just as another model asks for room."""
    comfy.model_management.interrupt_current_processing()
    comfy.model_management.free_memory(1e30, torch.device("cpu"))
    return (latent,)


MEDDLING = {
    "crowd": lambda m: m.add_wrapper_with_key("diffusion_model", "crowded", crowded),
    "wrapper": lambda m: m.add_wrapper_with_key("diffusion_model", "halved", halved),
    "patch": lambda m: m.set_model_patch(Guide(), "attn2_patch"),
    "block": lambda m: m.set_model_patch_replace(Guide(), "dit", "double_block", 1),
    "option": lambda m: m.model_options["transformer_options"].update(enable_teacache=True),
    "attention": lambda m: m.model_options["transformer_options"].update(optimized_attention_override=halved),
    "object": lambda m: m.add_object_patch("diffusion_model.blocks.0.self_attn.forward", halved),
    "layer": lambda m: m.get_model_object("diffusion_model").blocks,
    "method": lambda m: setattr(m.model.diffusion_model, "forward_orig", halved),
    "weight": lambda m: m.add_weight_wrapper("diffusion_model.head.head.weight", halved),
    "trace": lambda m: set_torch_compile_wrapper(m, "eager"),
    "fullgraph": lambda m: set_torch_compile_wrapper(m, "inductor", fullgraph=True),
    "injection": lambda m: m.set_injections("theirs", []),
}


@node("MODEL", model=("MODEL",), how=WORDS)
def probe_meddle(model, how):
    model = model.clone()
    MEDDLING[how](model)
    return (model,)
