"""Graphs of stock nodes, to be built once on the stock loaders and once on ours."""

import torch

from testbed.comfyui.server import IS_ON_GPU, Node

SLG = {"double_layers": "0, 2, 9", "single_layers": "1", "start_percent": 0.0, "end_percent": 1.0}
ROPE = {"scale_x": 1.5, "shift_x": 2.0, "scale_y": 0.5, "shift_y": 0.0, "scale_t": 2.0, "shift_t": -1.0}
EASY = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}

TOLERANCE = 1e-4
"""Relative to the largest value of the stock result."""
USERS_OF_A_MODEL = {"KSampler", "KSamplerAdvanced", "SamplerCustom", "CFGGuider", "ModelSave"}


class Stock:
    def model(self, name, weight_dtype="default", dequantized=False):
        """`dequantized`: stock reads no GGUF, so it is given the same weights in a plain file."""
        name = name.replace(".gguf", " dequantized") if dequantized else name
        return Node("UNETLoader", unet_name=_file(name), weight_dtype=weight_dtype)

    def vae(self, name="wan_2.1_vae", **_):
        return Node("VAELoader", vae_name=_file(name))

    def parallelize(self, model):
        return model

    def parallelize_vae(self, vae):
        return vae


class Ours:
    def __init__(self, degree=None, **options):
        if IS_ON_GPU and degree:
            options.setdefault("devices", ",".join(["cuda:0"] * degree))
        self.settings = None if degree is None else Node("WanSPSettings", sp_degree=degree, **options)

    def model(self, name, weight_dtype="default", dequantized=False):
        inputs = {"unet_name": _file(name), "weight_dtype": weight_dtype}
        return Node("WanSPModelLoader", **inputs, settings=self.settings)

    def vae(self, name="wan_2.1_vae", **options):
        return Node("WanSPVAELoader", vae_name=_file(name), **options, settings=self.settings)

    def parallelize(self, model):
        return Node("WanSPParallelize", model=model, settings=self.settings)

    def parallelize_vae(self, vae, **options):
        return Node("WanSPParallelizeVAE", vae=vae, **options, settings=self.settings)


class Parallelized(Ours):
    """The stock loaders, followed by our nodes."""

    def model(self, name, weight_dtype="default", dequantized=False):
        return self.parallelize(Stock().model(name, weight_dtype, dequantized))

    def vae(self, name="wan_2.1_vae", **options):
        return self.parallelize_vae(Stock().vae(name), **options)


def moved_last(output):
    """The graph with each WanSPParallelize moved past the patches, to just before the sampler."""
    removed = {}  # For each node that followed one, its inputs.

    def change(node):
        if node.kind == "WanSPParallelize":
            source = node.inputs["model"]
            source, index = source if isinstance(source, tuple) else (source, 0)
            assert index == 0
            stand_in = Node(source.kind, **source.inputs)
            removed[stand_in] = node.inputs
            return stand_in
        for name in ("model", "model1", "model2"):
            link = node.inputs.get(name)
            if inputs := removed.get(link[0] if isinstance(link, tuple) else link):
                if node.kind in USERS_OF_A_MODEL:
                    node.inputs[name] = Node("WanSPParallelize", **inputs | {"model": link})
                else:
                    removed[node] = inputs
        return node

    return output.rewritten(change)


ROUTES = {
    "node first": lambda graph, **settings: graph(Parallelized(3, **settings)),
    "node last": lambda graph, **settings: moved_last(graph(Parallelized(3, **settings))),
    "our loader": lambda graph, **settings: graph(Ours(3, **settings)),
}
"""The ways to put a graph on three ranks."""


def _file(name):
    return name if name.endswith(".gguf") else f"{name}.safetensors"


def text(seed, tokens=512, width=4096):
    return Node("ProbeText", seed=seed, tokens=tokens, width=width)


def picture(seed=0, frames=1, height=48, width=80):
    return Node("ProbePicture", seed=seed, frames=frames, height=height, width=width)


def latent(frames=3, height=6, width=10, channels=16, batch=1):
    return Node("ProbeLatent", batch=batch, channels=channels, frames=frames, height=height, width=width)


def vision(seed):
    return Node("ProbeVision", seed=seed)


def lora(model, name="distilled", strength=1.0):
    return Node("LoraLoaderModelOnly", model=model, lora_name=_file(name), strength_model=strength)


def conditioned(kind, vae, tokens=512, batch_size=1, length=9, **inputs):
    """The three inputs of a sampler, from a Wan conditioning node. 45 tokens, at the usual size."""
    size = {"width": 80, "height": 48, "length": length, "batch_size": batch_size}
    node = Node(kind, positive=text(1, tokens), negative=text(2), vae=vae, **size | inputs)
    return {"positive": node[0], "negative": node[1], "latent_image": node[2]}


def sample(model, kind="KSampler", **inputs):
    usual = {"positive": text(1), "negative": text(2), "latent_image": latent(), "steps": 3, "cfg": 3.0}
    usual |= {"sampler_name": "euler", "scheduler": "simple"}
    usual |= {"seed": 7, "denoise": 1.0} if kind == "KSampler" else {"noise_seed": 7}
    return Node(kind, model=model, **{**usual, **inputs})


def decode(vae, samples):
    return Node("VAEDecode", vae=vae, samples=samples)


def two_experts(loaders, strength=1.0, seed=7, prompt=1):
    """As most people run Wan: image-to-video on two scaled fp8 experts with LoRAs, at guidance 1."""
    vae = loaders.vae()
    inputs = conditioned("WanImageToVideo", vae, start_image=picture()) | {"steps": 4, "cfg": 1.0}
    inputs["positive"][0].inputs["positive"] = text(prompt)
    for name, start, flags in (("high", 0, ("enable", "enable")), ("low", 2, ("disable", "disable"))):
        model = lora(loaders.model(name), f"distilled {name}", strength)
        inputs["latent_image"] = sample(
            Node("ModelSamplingSD3", model=model, shift=5.0),
            "KSamplerAdvanced",
            **inputs,
            **dict(zip(("add_noise", "return_with_leftover_noise"), flags, strict=True)),
            noise_seed=seed,
            start_at_step=start,
            end_at_step=start + 2,
        )
    return decode(vae, inputs["latent_image"])


def t2v(loaders, change=lambda model: model, **inputs):
    return sample(change(loaders.model("t2v")), **inputs)


def controlled(loaders, *controls, length=9, batch_size=1):
    """A sampler's inputs from a chain of WanVaceToVideo nodes, each with its own inputs."""
    vae, pair = loaders.vae(), (text(1), text(2))
    for control in controls:
        inputs = {"width": 80, "height": 48, "length": length, "batch_size": batch_size, "strength": 1.0}
        node = Node("WanVaceToVideo", positive=pair[0], negative=pair[1], vae=vae, **inputs | control)
        pair = node[0], node[1]
    return {"positive": node[0], "negative": node[1], "latent_image": node[2]}


def windowed(model, **inputs):
    """Windows of three latent frames."""
    usual = {"context_length": 9, "context_overlap": 4, "context_schedule": "standard_uniform"}
    usual |= {"context_stride": 1, "closed_loop": False, "fuse_method": "pyramid", "freenoise": False}
    usual |= {"retain_first_frame": False, "split_conds_to_windows": False}
    return Node("WanContextWindowsManual", model=model, **usual | inputs)


def patched(kind, **inputs):
    return lambda loaders: t2v(loaders, lambda model: Node(kind, model=model, **inputs))


def pack(model, how):
    """`model` with a patch of `patch_pack`."""
    return Node("PackPatch", model=model, how=how, conditioning=text(5), session="")


def nudged(graph):
    """The graph with its model's input changed in the last place."""

    def nudge(node):
        if node.kind == "KSampler":
            node.inputs["model"] = pack(node.inputs["model"], "nudge")
        return node

    return lambda loaders: graph(loaders).rewritten(nudge)


def distance(one, other):
    """The largest difference, relative to the largest value of `other`."""
    return ((one - other).abs().max() / other.abs().max()).item()


def assert_differ(one, other, what=None):
    """By far more than `assert_same` allows."""
    assert distance(one, other) > 30 * TOLERANCE, what


def assert_same(ours, stock):
    """Of two results, or of two lists of them."""
    if isinstance(stock, list):
        for pair in zip(ours, stock, strict=True):
            assert_same(*pair)
    else:
        torch.testing.assert_close(ours, stock, atol=TOLERANCE * stock.abs().max().item(), rtol=0)
