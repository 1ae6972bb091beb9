"""The graphs of the leading official templates, from their loaders to the saved video.

Their files are those of `template_files.py`. H3's and LTX's have a made-up text, and their sound is sampled
but not decoded.
"""

from typing import NamedTuple

from testbed.comfyui.graphs import decode, lora, picture, sample
from testbed.comfyui.server import IS_ON_GPU, Node

H3_STEPS, LTX_STEPS, LTX_LORA_RANK = 20, (8, 3), 111
LTX_TILES = {"tile_size": 768, "overlap": 64, "temporal_size": 4096, "temporal_overlap": 4}


class Inputs(NamedTuple):
    """What a user changes between prompts."""

    seed: int = 0
    text_and_picture: int = 0
    strength: float = 1.0


def _saved(frames, fps):
    video = Node("CreateVideo", images=frames, fps=fps)
    return Node("SaveVideo", video=video, filename_prefix="video", format="auto", codec="auto")


def _size(real, miniature):
    return dict(zip(("width", "height", "length"), real if IS_ON_GPU else miniature, strict=True))


def wan(loaders, inputs):
    """Wan 2.2 14B from an image: four unguided steps on two experts."""
    size, vae = _size((640, 640, 81), (128, 96, 9)), loaders.vae("wan")
    clip = Node("CLIPLoader", clip_name="umt5.safetensors", type="wan", device="default")
    words = {"positive": f"heron {inputs.text_and_picture} takes off", "negative": "lazy dogs"}
    texts = {side: Node("CLIPTextEncode", clip=clip, text=text) for side, text in words.items()}
    start = picture(inputs.text_and_picture, 1, size["height"], size["width"])
    node = Node("WanImageToVideo", **texts, vae=vae, **size, batch_size=1, start_image=start)
    latent = node[2]
    for name, step, is_first in (("high", 0, "enable"), ("low", 2, "disable")):
        latent = sample(
            Node("ModelSamplingSD3", model=lora(loaders.model(name), name, inputs.strength), shift=5.0),
            "KSamplerAdvanced",
            positive=node[0],
            negative=node[1],
            latent_image=latent,
            steps=4,
            cfg=1.0,
            add_noise=is_first,
            return_with_leftover_noise=is_first,
            noise_seed=inputs.seed,
            start_at_step=step,
            end_at_step=step + 2,
        )
    return latent, _saved(decode(vae, latent), 16.0)


def h3(loaders, inputs, change=lambda model: model):
    """MiniMax H3 from an image: five seconds at 0.4 megapixels, in 20 steps."""
    size, vae = _size((640, 640, 124), (160, 96, 22)), loaders.vae("h3")
    clip = Node("ProbeTaggingClip", seed=inputs.text_and_picture, width=5120 if IS_ON_GPU else 32)
    start = picture(inputs.text_and_picture, 1, size["height"], size["width"])
    node = Node("MiniMaxH3ImageToVideo", clip=clip, vae=vae, prompt="a heron", first_frame=start, **size)
    usual = {"positive": node[0], "negative": node[0], "latent_image": node[1], "cfg": 1.0}
    model = change(loaders.model("h3"))
    latent = sample(model, **usual, steps=H3_STEPS, seed=inputs.seed, sampler_name="res_multistep")
    return latent, _saved(decode(vae, latent), 24.0)


def h3_sparse(loaders, inputs):
    """The same with comfy-kitchen's sparse attention after a fifth of the steps."""
    return h3(loaders, inputs, lambda model: Node("ProbeSparseAttention", model=model, method="sol-attn"))


def ltx(loaders, inputs):
    """LTX-2.3 from an image, at 720p: eight steps at half size, three at full size, and a tiled decode."""
    size, vae = _size((640, 352, 121), (160, 96, 17)), loaders.vae("ltx")
    model = lora(loaders.model("ltx"), "ltx", inputs.strength / 2)
    shape = {"tokens": 1024, "width": 6144} if IS_ON_GPU else {"tokens": 7, "width": 192}
    text = Node("ProbePrompt", seed=inputs.text_and_picture, **shape, padding=0, glyphs=0)
    texts = Node("LTXVConditioning", positive=text, negative=text, frame_rate=25.0)
    start = picture(inputs.text_and_picture, 1, 2 * size["height"], 2 * size["width"])

    def stage(video, sound, strength, steps, denoise):
        video = Node(
            "LTXVImgToVideoInplace", vae=vae, image=start, latent=video, strength=strength, bypass=False
        )
        both = Node("LTXVConcatAVLatent", video_latent=video, audio_latent=sound)
        usual = {"positive": texts[0], "negative": texts[1], "latent_image": both, "cfg": 1.0}
        sampled = sample(model, **usual, seed=inputs.seed, steps=steps, denoise=denoise)
        return Node("LTXVSeparateAVLatent", av_latent=sampled)

    silence = Node("ProbeFlatLatent", batch=1, channels=8, height=size["length"], width=16)
    first = stage(Node("EmptyLTXVLatentVideo", **size, batch_size=1), silence, 0.7, LTX_STEPS[0], 1.0)
    upscaler = Node("LatentUpscaleModelLoader", model_name="ltx.safetensors")
    larger = Node("LTXVLatentUpsampler", samples=first[0], upscale_model=upscaler, vae=vae)
    latent = stage(larger, first[1], 1.0, LTX_STEPS[1], 0.5)[0]
    tiles = LTX_TILES if IS_ON_GPU else LTX_TILES | {"tile_size": 192}
    return latent, _saved(Node("VAEDecodeTiled", samples=latent, vae=vae, **tiles), 25.0)


TEMPLATES = {"wan": wan, "h3": h3, "h3-sparse": h3_sparse, "ltx": ltx}
