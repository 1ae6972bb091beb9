"""A graph for each of ComfyUI's Wan models, through the conditioning nodes of the official templates."""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple

from testbed.comfyui.graphs import (
    Stock,
    conditioned,
    controlled,
    decode,
    latent,
    picture,
    sample,
    text,
    vision,
)
from testbed.comfyui.server import Node


class Variant(NamedTuple):
    build: Callable
    """Takes the loaders, and the signals by name."""
    signals: dict
    """The inputs that steer the video. Each is a node with a `seed`, or a camera's pose."""

    def __call__(self, loaders):
        return self.build(loaders, **self.signals)

    def with_other(self, name):
        """The same graph with other contents in one signal."""
        node = self.signals[name]
        if isinstance(node, Node):
            other = Node(node.kind, **node.inputs | {"seed": node.inputs["seed"] + 100})
        else:
            other = "ClockWise (CW)"
        return self._replace(signals=self.signals | {name: other})


def video(seed, frames=9):
    return picture(seed, frames)


def mask(seed, frames=9):
    return Node("ProbeMask", seed=seed, frames=frames)


def speech(seed, layers, width, steps=50):
    return Node("ProbeSpeech", seed=seed, layers=layers, width=width, steps=steps)


def through(kind, name, vae="wan_2.1_vae", steps=2, cfg=3.0, **fixed):
    """The model in file `name`, conditioned by one node of this kind."""

    def build(loaders, **signals):
        inputs = conditioned(kind, loaders.vae(vae), **fixed, **signals)
        return sample(loaders.model(name), **inputs, steps=steps, cfg=cfg)

    return build


def text_to_video(name):
    return lambda loaders, positive: sample(loaders.model(name), positive=positive)


def five_b(loaders, start_image):
    vae, size = loaders.vae("wan2.2_vae"), {"width": 160, "height": 96, "length": 9, "batch_size": 1}
    start = Node("Wan22ImageToVideoLatent", vae=vae, **size, start_image=start_image)
    return sample(loaders.model("5b"), latent_image=start, sampler_name="uni_pc")


def bernini_picture(loaders, source_video):
    model = loaders.model("bernini")
    return Node(
        "SamplerCustom",
        model=model,
        **conditioned("BerniniConditioning", loaders.vae(), length=1, source_video=source_video),
        add_noise=True,
        noise_seed=3,
        cfg=3.0,
        sampler=Node("KSamplerSelect", sampler_name="res_multistep"),
        sigmas=Node("BasicScheduler", model=model, scheduler="simple", steps=3, denoise=1.0),
    )


def vace(loaders, **control):
    return sample(loaders.model("vace"), **controlled(loaders, control))


def camera(name):
    def build(loaders, pose, **signals):
        rays = Node("WanCameraEmbedding", camera_pose=pose, width=80, height=48, length=9, speed=10.0)
        return through("WanCameraImageToVideo", name, camera_conditions=rays)(loaders, **signals)

    return build


def s2v_extended(loaders, **signals):
    """A second clip that goes on from the first, whose frames come in as motion."""
    inputs = {"positive": text(1), "negative": text(2), "vae": loaders.vae(), "length": 9}
    node = Node("WanSoundImageToVideoExtend", **inputs, video_latent=latent(3, 8, 10), **signals)
    return sample(loaders.model("s2v"), positive=node[0], negative=node[1], latent_image=node[2], steps=2)


def infinite_talk(loaders, **signals):
    """At guidance 1, since ComfyUI's patch takes no batch."""
    mode = "two_speakers" if "mode.mask_1" in signals else "single_speaker"
    inputs = {
        "model": loaders.model("i2v for talk"),
        "mode": mode,
        "motion_frame_count": 5,
        "audio_scale": 1.0,
    }
    inputs["model_patch"] = Node("ModelPatchLoader", name="infinite talk.safetensors")
    node = conditioned("WanInfiniteTalkToVideo", loaders.vae(), batch_size=None, **inputs, **signals)[
        "positive"
    ][0]
    return sample(node[0], positive=node[1], negative=node[2], latent_image=node[3], steps=2, cfg=1.0)


def uni3c(vae_of):
    """The patch encodes its video inside the model's forward, with the VAE of `vae_of(loaders)`."""

    def build(loaders, render_video):
        inputs = {
            "model_patch": Node("ModelPatchLoader", name="uni3c.safetensors"),
            "vae": vae_of(loaders).vae(),
        }
        inputs |= {"render_video": render_video, "strength": 1.0, "start_percent": 0.0, "end_percent": 1.0}
        return sample(Node("WanUni3CControlnetApply", model=loaders.model("t2v"), **inputs))

    return build


def animate_2(cache=None, **fixed):
    """It needs a ComfyUI after 0.30. `cache` is the dtype in which it keeps the pose's tokens."""
    usual = {"video_frame_offset": 0, "pose_start_percent": 0.0, "pose_end_percent": 1.0}
    usual |= {"pose_strength": 0.8, "reference_image_strength": 1.2}

    def build(loaders, **signals):
        model = loaders.model("animate 2")
        model = Node("WanAnimate2Cache", model=model, device="cpu", dtype=cache) if cache else model
        return sample(model, **conditioned("WanAnimate2ToVideo", loaders.vae(), **usual | fixed, **signals))

    return Variant(build, POSED)


def causal(loaders, positive, start_image=None):
    model, size = loaders.model("causal"), {"width": 80, "height": 48, "length": 17, "batch_size": 1}
    empty = Node("EmptyARVideoLatent", **size)
    if start_image:
        node = Node("ARVideoI2V", model=model, vae=loaders.vae(), start_image=start_image, **size)
        model, empty = node[0], node[1]
    return Node(
        "SamplerCustomAdvanced",
        noise=Node("RandomNoise", noise_seed=3),
        guider=Node("CFGGuider", model=model, positive=positive, negative=text(2), cfg=1.0),
        sampler=Node("SamplerARVideo", num_frame_per_block=1 if start_image else 2),
        sigmas=Node("BasicScheduler", model=model, scheduler="simple", steps=2, denoise=1.0),
        latent_image=empty,
    )


def flow_rvs(loaders, pixels):
    """It starts from the video itself."""
    start = Node("VAEEncode", vae=loaders.vae(), pixels=pixels)
    return sample(loaders.model("flow rvs"), latent_image=start)


def all_in_one(loaders, positive):
    checkpoint = Node("CheckpointLoaderSimple", ckpt_name="all in one.safetensors")
    return decode(checkpoint[2], sample(loaders.parallelize(checkpoint), positive=positive))


TRACK = json.dumps([{"x": 10 + n / 2, "y": 20} for n in range(121)])
TRACKS = Node("WanMoveTracksFromCoords", track_coords=f"[{TRACK}]")
PROMPT, START = {"positive": text(1)}, {"start_image": picture()}
SEEN = START | {"clip_vision_output": vision(1)}
ENDS = START | {"end_image": picture(2)}
CONTROL = {"ref_image": picture(), "control_video": video(3)}
FIVE_B = {"vae": "wan2.2_vae", "width": 160, "height": 96}
CAMERA_PATH = {"pose": "Pan Left"}
SOUND = {"audio_encoder_output": speech(1, 25, 1024), "ref_image": picture()}
SPEAKER = START | {"audio_encoder_output_1": speech(1, 13, 768)}
# They speak in turn, so the first must stop early.
SECOND_SPEAKER = {
    "audio_encoder_output_1": speech(1, 13, 768, steps=8),
    "mode.audio_encoder_output_2": speech(2, 13, 768),
    "mode.mask_1": mask(1, 1),
    "mode.mask_2": mask(2, 1),
}
ANIMATE = {"continue_motion_max_frames": 5, "video_frame_offset": 0}
POSED = {"reference_image": picture(), "pose_video": video(1), "clip_vision_output": vision(1)}
SCAIL = {"pose_strength": 1.0, "pose_start": 0.0, "pose_end": 1.0, "video_frame_offset": 0}
SCAIL |= {"previous_frame_count": 5, "width": 160, "height": 96}
COLOURS = {
    "pose_video_mask": Node("ProbeColours", seed=4, frames=9),
    "reference_image_mask": Node("ProbeColours", seed=5, frames=1),
}
DANCE = SEEN | {"clip_vision_output_ref": vision(2)}

SCAIL_IN_INT8 = Variant(through("WanSCAILToVideo", "scail 2 int8", **SCAIL), POSED | COLOURS)
VARIANTS = {
    "text-to-video": Variant(text_to_video("t2v"), PROMPT),
    "Uni3C with the stock VAE": Variant(uni3c(lambda _: Stock()), {"render_video": video(1)}),
    "Uni3C with our VAE": Variant(uni3c(lambda loaders: loaders), {"render_video": video(1)}),
    "Bernini": Variant(
        through("BerniniConditioning", "bernini"),
        {"source_video": video(1), "reference_images.reference_image_0": picture(2, 1, 32, 48)},
    ),
    "Bernini on a picture": Variant(bernini_picture, {"source_video": picture()}),
    "2.1 image-to-video": Variant(through("WanImageToVideo", "i2v"), SEEN),
    "Fun Inpaint": Variant(through("WanFunInpaintToVideo", "i2v"), ENDS),
    "ATI": Variant(
        through("WanTrackToVideo", "i2v", tracks=TRACK, temperature=220.0, topk=2, length=81), START
    ),
    "WanMove": Variant(through("WanMoveTrackToVideo", "i2v", tracks=TRACKS, strength=1.0), START),
    "2.1 first and last frame": Variant(
        through("WanFirstLastFrameToVideo", "flf2v"),
        ENDS | {"clip_vision_start_image": vision(1), "clip_vision_end_image": vision(2)},
    ),
    "2.2 image-to-video": Variant(through("WanImageToVideo", "high"), START),
    "2.2 first and last frame": Variant(through("WanFirstLastFrameToVideo", "high"), ENDS),
    "2.2 Fun Inpaint": Variant(through("WanFunInpaintToVideo", "high"), ENDS),
    "5B": Variant(five_b, {"start_image": picture(height=96, width=160)}),
    "5B Fun Control": Variant(through("Wan22FunControlToVideo", "fun control 5b", **FIVE_B), CONTROL),
    "5B Fun Inpaint": Variant(through("WanFunInpaintToVideo", "fun inpaint 5b", **FIVE_B), ENDS),
    "VACE": Variant(
        vace, {"control_video": video(1), "control_masks": mask(2), "reference_image": picture()}
    ),
    "2.1 Fun Control": Variant(
        through("WanFunControlToVideo", "fun control"), SEEN | {"control_video": video(3)}
    ),
    "2.2 Fun Control with a reference": Variant(
        through("Wan22FunControlToVideo", "fun control 2.2"), CONTROL
    ),
    "2.1 Camera": Variant(camera("camera"), SEEN | CAMERA_PATH),
    "2.2 Camera": Variant(camera("camera 2.2"), START | CAMERA_PATH),
    "S2V": Variant(through("WanSoundImageToVideo", "s2v"), SOUND | {"control_video": video(3)}),
    "S2V extended": Variant(s2v_extended, SOUND),
    "HuMo": Variant(
        through("WanHuMoImageToVideo", "humo"),
        {"audio_encoder_output": speech(1, 33, 1280), "ref_image": picture()},
    ),
    "Animate, replacing a character": Variant(
        through("WanAnimateToVideo", "animate", **ANIMATE),
        POSED | {"background_video": video(2), "character_mask": mask(3)},
    ),
    # Faces are encoded at 512 x 512 in every forward, so there is one face and one forward.
    "Animate with a face": Variant(
        through("WanAnimateToVideo", "animate", steps=1, cfg=1.0, **ANIMATE, **POSED),
        {"face_video": Node("ProbeColours", seed=2, frames=1)},  # To a random encoder, all noise looks alike.
    ),
    "SCAIL": Variant(through("WanSCAILToVideo", "scail", **SCAIL), POSED),
    "SCAIL-2": Variant(through("WanSCAILToVideo", "scail 2", **SCAIL), POSED | COLOURS),
    "SCAIL-2, replacing and extending": Variant(
        through("WanSCAILToVideo", "scail 2", **SCAIL, **POSED, **COLOURS, replacement_mode=True),
        {"previous_frames": video(6)},
    ),
    # It needs a multiple of eight tokens in a frame.
    **{
        f"WanDancer, {stage}": Variant(
            through("WanDancerVideo", "dancer", batch_size=None, width=128, height=80),
            DANCE | {"audio_encoder_output": Node("ProbeMusic", seed=1, fps=fps)},
        )
        for stage, fps in (("local", 30), ("global", 10))
    },
    "InfiniteTalk": Variant(infinite_talk, SPEAKER),
    "InfiniteTalk, two speakers": Variant(infinite_talk, SPEAKER | SECOND_SPEAKER),
    "InfiniteTalk, extended": Variant(
        functools.partial(infinite_talk, **SPEAKER), {"previous_frames": video(6)}
    ),
    "FlowRVS": Variant(flow_rvs, {"pixels": video(1)}),
    "causal": Variant(causal, PROMPT),
    "causal from an image": Variant(causal, PROMPT | START),
    "an all-in-one checkpoint": Variant(all_in_one, PROMPT),
}
