"""A graph for each form of the other families, through the conditioning nodes of the official templates."""

from testbed.comfyui.family_models import TEXT_WIDTH
from testbed.comfyui.graphs import latent, picture, sample, vision
from testbed.comfyui.server import Node
from testbed.comfyui.variants import Variant, mask, video

LTX_VAE = Node("ProbeEncoder", channels=128, space=32, time=8)
H3_VAE = Node("ProbeEncoder", channels=24, space=16, time=4)
HUNYUAN_VAE = Node("ProbeEncoder", channels=32, space=16, time=4)
FIRST_HUNYUAN_VAE = Node("ProbeEncoder", channels=16, space=8, time=4)
LTX_TEXT_WIDTHS = {"ltxv": TEXT_WIDTH, "ltx2": 128, "ltx23": 128 + 64, "ltx25": 128 + 64}


def prompt(seed, width=TEXT_WIDTH, tokens=7, padding=0, glyphs=0):
    return Node("ProbePrompt", seed=seed, width=width, tokens=tokens, padding=padding, glyphs=glyphs)


def sound(seed):
    return Node("ProbeSound", seed=seed)


def ltx(name, size=(3, 5, 7), batch=1, text_width=None, change=lambda model: model, guides=(), **sampling):
    """`guides` has the inputs of each LTXVAddGuide. Only the first takes the signal `guide`."""
    kind = name.split()[0]
    width = text_width or LTX_TEXT_WIDTHS[kind]

    def build(loaders, positive=None, start=None, guide=None, voice=None, **first_guide):
        if "checkpoint" in name:
            model = loaders.parallelize(Node("CheckpointLoaderSimple", ckpt_name=f"{name}.safetensors"))
        else:
            model = loaders.model(name)
        model, padding = change(model), 2 * (kind == "ltxv")
        texts = {"positive": positive or prompt(1, width, padding=padding)}
        texts["negative"] = prompt(2, width, padding=padding)
        node, frames = Node("LTXVConditioning", **texts, frame_rate=24.0), latent(*size, 128, batch)
        if start:
            inputs = {"vae": LTX_VAE, "image": start, "strength": 0.9, "bypass": False}
            frames = Node("LTXVImgToVideoInplace", latent=frames, **inputs)
        for index, inputs in enumerate(guides):
            inputs = inputs | ({"image": guide, **first_guide} if index == 0 else {"image": picture(9)})
            node = Node(
                "LTXVAddGuide", positive=node[0], negative=node[1], vae=LTX_VAE, latent=frames, **inputs
            )
            frames = node[2]
        texts = {"positive": node[0], "negative": node[1]}
        if voice:
            inputs = {"identity_guidance_scale": 1.0, "start_percent": 0.0, "end_percent": 1.0}
            node = Node("LTXVReferenceAudio", model=model, **texts, **inputs, reference_audio=voice)
            node.inputs["audio_vae"] = Node("ProbeSoundEncoder", channels=8, height=5, width=16)
            model, texts = node[0], {"positive": node[1], "negative": node[2]}
        if kind != "ltxv":
            audio = Node("ProbeFlatLatent", batch=batch, channels=8, height=11, width=16)
            frames = Node("LTXVConcatAVLatent", video_latent=frames, audio_latent=audio)
        return sample(model, **texts, latent_image=frames, **{"steps": 2} | sampling)

    return build


def h3(name, kind="MiniMaxH3ImageToVideo", size=(160, 96, 22), change=lambda model: model, **sampling):
    def build(loaders, positive=None, **signals):
        inputs = dict(zip(("width", "height", "length"), size, strict=True), prompt="a heron", vae=H3_VAE)
        if "Reference" in kind:
            inputs["audio_vae"] = Node("ProbeSoundEncoder", channels=32, height=2, width=5)
            inputs["ref_image_size"] = "match"
        clip = positive or Node("ProbeTaggingClip", seed=1, width=TEXT_WIDTH)
        node = Node(kind, clip=clip, **inputs, **signals)
        usual = {"positive": node[0], "negative": node[0], "latent_image": node[1], "steps": 2, "cfg": 1.0}
        return sample(change(loaders.model(name)), **usual | sampling)

    return build


def hunyuan(name, size=(112, 80, 9), change=lambda model: model, **sampling):
    def build(loaders, positive=None, **signals):
        texts = {"positive": positive or prompt(1, glyphs=3), "negative": prompt(2, glyphs=3)}
        if "upscaler" in name:
            inputs = {"latent": latent(3, 5, 7, 32), "noise_augmentation": 0.7}
            node = Node("HunyuanVideo15SuperResolution", **texts, vae=HUNYUAN_VAE, **inputs, **signals)
        else:
            inputs = dict(zip(("width", "height", "length"), size, strict=True), batch_size=1)
            node = Node("HunyuanVideo15ImageToVideo", **texts, vae=HUNYUAN_VAE, **inputs, **signals)
        usual = {"positive": node[0], "negative": node[1], "latent_image": node[2], "steps": 2}
        return sample(change(loaders.model(name)), **usual | sampling)

    return build


def first_hunyuan(guidance_type):
    def build(loaders, start_image):
        inputs = {"width": 112, "height": 80, "length": 9, "batch_size": 1, "guidance_type": guidance_type}
        inputs |= {"positive": prompt(1, padding=2), "vae": FIRST_HUNYUAN_VAE, "start_image": start_image}
        node = Node("HunyuanImageToVideo", **inputs)
        inputs = {"positive": node[0], "negative": node[0], "latent_image": node[1]}
        return sample(loaders.model("hunyuan 1.0"), **inputs, steps=2, cfg=1.0)

    return build


def flux(height=22, width=26, text_tokens=7):
    def build(loaders):
        picture_latent = Node("ProbeFlatLatent", batch=1, channels=16, height=height, width=width)
        texts = {"positive": prompt(1, tokens=text_tokens), "negative": prompt(2, tokens=text_tokens)}
        return sample(loaders.model("flux"), **texts, latent_image=picture_latent, steps=2)

    return build


KEYFRAMES = [{"frame_idx": 0, "strength": 1.0}, {"frame_idx": -1, "strength": 1.0}]
WEAK_GUIDES = [{"frame_idx": 8, "strength": 0.6}, {"frame_idx": -1, "strength": 1.4}]
SPARSE_GUIDE = [{"frame_idx": 0, "strength": 1.0, "iclora_parameters": Node("ProbeSparseGuide", factor=2)}]
START, GUIDE = {"start": picture()}, {"guide": picture(3)}
SEEN = {"start_image": picture(), "clip_vision_output": vision(1)}
REFERENCES = {
    "ref_images.ref_image_0": picture(1, 1, 64, 96),
    "ref_videos.ref_video_0": picture(2, 5, 96, 64),
    "ref_video_audios.ref_video_audio_0": sound(3),
    "ref_audios.ref_audio_0": sound(4),
}

FORMS = {
    "LTXV from text": Variant(ltx("ltxv"), {"positive": prompt(1, padding=2)}),
    "LTXV from an image": Variant(ltx("ltxv checkpoint", batch=2), START),
    "LTXV with weak guides": Variant(ltx("ltxv", guides=WEAK_GUIDES), GUIDE),
    "LTX-2 from text": Variant(ltx("ltx2"), {"positive": prompt(1, LTX_TEXT_WIDTHS["ltx2"])}),
    "LTX-2 with keyframes": Variant(ltx("ltx2", guides=KEYFRAMES), GUIDE),
    "LTX-2.3 from an image": Variant(ltx("ltx23 checkpoint"), START),
    "LTX-2.3 with a masked guide": Variant(
        ltx("ltx23", guides=WEAK_GUIDES), GUIDE | {"attention_mask": mask(1, 1)}
    ),
    "LTX-2.3 with an IC-LoRA's guide": Variant(
        ltx("ltx23", (3, 4, 10), guides=SPARSE_GUIDE), {"guide": video(3)}
    ),
    "LTX-2.3 with a voice": Variant(ltx("ltx23"), {"voice": sound(1)}),
    "H3 from text": Variant(h3("h3"), {"positive": Node("ProbeTaggingClip", seed=1, width=TEXT_WIDTH)}),
    "H3 between two frames": Variant(
        h3("h3 pruned", size=(224, 160, 5)), {"first_frame": picture(), "last_frame": picture(2)}
    ),
    "H3 with references": Variant(h3("h3", "MiniMaxH3ReferenceToVideo", (224, 160, 5)), REFERENCES),
    "HunyuanVideo 1.5 from text": Variant(hunyuan("hunyuan"), {"positive": prompt(1, tokens=2, glyphs=3)}),
    "HunyuanVideo 1.5 from a padded text": Variant(
        hunyuan("hunyuan", cfg=1.0), {"positive": prompt(1, padding=2)}
    ),
    "HunyuanVideo 1.5 from an image": Variant(hunyuan("hunyuan"), SEEN),
    "HunyuanVideo 1.5 upscaling": Variant(hunyuan("hunyuan upscaler"), SEEN),
    "HunyuanVideo 1.0, replacing a frame": Variant(first_hunyuan("v2 (replace)"), {"start_image": picture()}),
    "HunyuanVideo 1.0 with a reference": Variant(first_hunyuan("custom"), {"start_image": picture()}),
}
LTX_25_FORMS = {
    "from text": Variant(ltx("ltx25"), {"positive": prompt(1, LTX_TEXT_WIDTHS["ltx25"])}),
    "from an image": Variant(ltx("ltx25 checkpoint", (4, 7, 9)), START),
    "with keyframes": Variant(ltx("ltx25", guides=KEYFRAMES), GUIDE),
    "with an IC-LoRA's guide": Variant(ltx("ltx25", (3, 4, 10), guides=SPARSE_GUIDE), {"guide": video(3)}),
}
"""They need a ComfyUI after 0.30. From an image, the sound is short enough to attend to each rank's keys."""
GRAPHS = {"ltxv": ltx, "ltx23": ltx, "h3": h3, "hunyuan": hunyuan}
"""What builds a graph from text, for a file of each family."""
