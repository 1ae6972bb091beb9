"""Nodes for tests and benchmarks: seeded inputs, a way to read results, and a few changes to a model.

The text encoder has one size in ComfyUI, so it is replaced.
"""

import json
import os
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import comfy.model_management
import comfy.sd
import folder_paths
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from safetensors.torch import save_file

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


def load_clip(stock=comfy.sd.load_clip, *, ckpt_paths, **options):
    is_real = Path(ckpt_paths[0]).stat().st_size > 2**30
    return stock(ckpt_paths, **options) if is_real else Encoder()


os.environ.update(json.loads(os.environ.get("FOR_WORKERS", "{}")))  # This process has its GPU by now.
comfy.sd.load_clip = load_clip


@node("CONDITIONING", seed=NUMBER, tokens=NUMBER, width=NUMBER)
def probe_text(seed, tokens, width):
    return ([[randn(1, tokens, width, seed=seed), {}]],)


@node("CONDITIONING", value=("CONDITIONING",), until=WORDS)
def probe_wait(value, until):
    """A text encoder that takes until a file exists."""
    while not Path(until).exists():
        time.sleep(0.1)
    return (value,)


@node("MODEL", value=("MODEL",), after=("LATENT",))
def probe_after(value, after):
    """Pass a model on once a sampler has run."""
    return (value,)


@node("CLIP")
def probe_no_clip():
    return (None,)


@node("CLIP_VISION_OUTPUT", seed=NUMBER)
def probe_vision(seed):
    for_wan, for_hunyuan = randn(1, 257, 1280, seed=seed), randn(1, 5, 1152, seed=seed)
    return (SimpleNamespace(penultimate_hidden_states=for_wan, last_hidden_state=for_hunyuan),)


@node("IMAGE", seed=NUMBER, frames=NUMBER, height=NUMBER, width=NUMBER)
def probe_picture(seed, frames, height, width):
    return (randn(frames, height, width, 3, seed=seed).sigmoid(),)


@node("IMAGE", seed=NUMBER, frames=NUMBER)
def probe_colours(seed, frames):
    """Blocks of pure colours, by which SCAIL-2 tells people apart."""
    blocks = (randn(frames, 3, 5, 3, seed=seed) > 0).float()
    return (blocks.repeat_interleave(32, 1).repeat_interleave(32, 2),)


@node("MASK", seed=NUMBER, frames=NUMBER)
def probe_mask(seed, frames):
    return ((randn(frames, 6, 10, seed=seed) > 0).float(),)


@node("AUDIO_ENCODER_OUTPUT", seed=NUMBER, layers=NUMBER, width=NUMBER, steps=NUMBER)
def probe_speech(seed, layers, width, steps):
    """As wav2vec2 and Whisper encode it, in 50 steps a second."""
    states = randn(layers, 1, steps, width, seed=seed).unbind()
    return ({"encoded_audio_all_layers": states, "audio_samples": 320 * steps},)


@node("AUDIO_ENCODER_OUTPUT", seed=NUMBER, fps=NUMBER)
def probe_music(seed, fps):
    return ({"audio_feature": randn(1, 9, 35, seed=seed), "fps": float(fps), "audio_inject_scale": 1.0},)


@node("LATENT", batch=NUMBER, channels=NUMBER, frames=NUMBER, height=NUMBER, width=NUMBER)
def probe_latent(batch, channels, frames, height, width):
    return ({"samples": randn(batch, channels, frames, height, width, seed=0)},)


@node("LATENT", batch=NUMBER, channels=NUMBER, height=NUMBER, width=NUMBER)
def probe_flat_latent(batch, channels, height, width):
    """Of a picture, or of LTX's sound."""
    return ({"samples": randn(batch, channels, height, width, seed=1)},)


# In place of the other families' encoders, which each have one size.


@node("CONDITIONING", seed=NUMBER, tokens=NUMBER, width=NUMBER, padding=NUMBER, glyphs=NUMBER)
def probe_prompt(seed, tokens, width, padding, glyphs):
    """A long one stands for a prompt that LTX-2's text encoder has put through its own connectors."""
    extras = {"pooled_output": randn(1, 768, seed=seed), "unprocessed_ltxav_embeds": tokens < 128}
    extras |= {"attention_mask": (torch.arange(tokens) < tokens - padding).long()[None]} if padding else {}
    extras |= {"conditioning_byt5small": randn(1, glyphs, 1472, seed=seed)} if glyphs else {}
    return ([[randn(1, tokens, width, seed=seed), extras]],)


@node("CLIP", seed=NUMBER, width=NUMBER)
def probe_tagging_clip(seed, width):
    """H3's tells its words from the tokens of pictures among them."""
    text = [[randn(1, 7, width, seed=seed), {"minimax_token_tags": torch.tensor([1, 0, 0, 0, 1, 0, 1])}]]
    return (SimpleNamespace(tokenize=lambda *_, **__: None, encode_from_tokens_scheduled=lambda _: text),)


def digest(x):
    return zlib.crc32(x.contiguous().numpy().tobytes())


@node("VAE", channels=NUMBER, space=NUMBER, time=NUMBER)
def probe_encoder(channels, space, time):
    def encode(pixels):
        frames, height, width, _ = pixels.shape
        return randn(
            1, channels, (frames - 1) // time + 1, height // space, width // space, seed=digest(pixels)
        )

    return (SimpleNamespace(encode=encode, downscale_index_formula=(time, space, space)),)


@node("VAE", channels=NUMBER, height=NUMBER, width=NUMBER)
def probe_sound_encoder(channels, height, width):
    def encode(waveform):
        return randn(1, channels, height, width, seed=digest(waveform))

    return (SimpleNamespace(encode=encode, audio_sample_rate=100),)


@node("AUDIO", seed=NUMBER)
def probe_sound(seed):
    return ({"waveform": randn(1, 2, 100, seed=seed), "sample_rate": 100},)


@node("IC_LORA_PARAMETERS", factor=NUMBER)
def probe_sparse_guide(factor):
    return ({"reference_downscale_factor": factor},)


@node(value=("*", {}), name=WORDS)
def probe_save(value, name):
    tensor = value["samples"] if isinstance(value, dict) else value
    streams = zip(("value", "sound"), tensor.unbind() if tensor.is_nested else [tensor], strict=False)
    save_file(
        {key: x.clone().contiguous() for key, x in streams}, Path(folder_paths.get_output_directory(), name)
    )
    return ()


def halved(executor, *inputs, **extras):
    return executor(*inputs, **extras) / 2


def crowded(executor, *inputs, **extras):
    """As a preview's decoder does between steps, on a full GPU."""
    output = executor(*inputs, **extras)
    comfy.model_management.free_memory(1e30, output.device)
    return output


@node("LATENT", latent=("LATENT",), size=NUMBER)
def probe_ask_for_room(latent, size):
    """Ask the model that ran last for some bytes, as ComfyUI does for a text encoder on a full GPU."""
    loaded = comfy.model_management.current_loaded_models
    if loaded[0].model_unload(size):
        del loaded[0]
    return (latent,)


@node("LATENT", latent=("LATENT",))
def probe_cancel_and_unload(latent):
    """Cancel is pressed just as another model asks for room."""
    comfy.model_management.interrupt_current_processing()
    comfy.model_management.free_memory(1e30, comfy.model_management.get_torch_device())
    return (latent,)


def block_names(model):
    return [
        f"diffusion_model.blocks.{i}" for i, _ in enumerate(model.get_model_object("diffusion_model").blocks)
    ]


def swap_in_traced_blocks(model):
    for name in block_names(model):
        model.add_object_patch(name, torch.compile(model.get_model_object(name), backend="eager"))


MEDDLING = {
    "crowd": lambda m: m.add_wrapper_with_key("diffusion_model", "crowded", crowded),
    "wrapper": lambda m: m.add_wrapper_with_key("diffusion_model", "halved", halved),
    "move": lambda m: setattr(m, "load_device", torch.device("cpu", 1)),
    "trace": lambda m: set_torch_compile_wrapper(m, "eager"),
    "trace blocks": lambda m: set_torch_compile_wrapper(m, "eager", keys=block_names(m), dynamic=False),
    "swap in traced blocks": swap_in_traced_blocks,
    "fullgraph": lambda m: set_torch_compile_wrapper(m, "inductor", fullgraph=True),
}


@node("MODEL", model=("MODEL",), how=WORDS)
def probe_meddle(model, how):
    model = model.clone()
    MEDDLING[how](model)
    return (model,)
