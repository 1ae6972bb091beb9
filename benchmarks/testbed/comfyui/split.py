"""Run ComfyUI's model classes under the splitter, with no server. Only workers may import this."""

import functools
import os
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from importlib import import_module
from unittest import mock

import torch

sys.path.append(os.environ["COMFYUI_DIR"])

import comfy.cli_args

comfy.cli_args.args.cpu = comfy.cli_args.args.use_pytorch_cross_attention = True

import comfy.ops  # noqa: E402 - it looks for a GPU as it is imported
from comfy.ldm.minimax import model as h3_code  # noqa: E402, F401
from comfy.ldm.modules import attention  # noqa: E402, F401
from comfy.ldm.wan import model as wan  # noqa: E402
from comfy.ldm.wan import model_animate  # noqa: E402

from wan_sp.nodes.protocol import SplitOptions  # noqa: E402
from wan_sp.nodes.worker.split import bindings  # noqa: E402
from wan_sp.nodes.worker.split.direct_kernels import PluginCode  # noqa: E402
from wan_sp.nodes.worker.split.splitter import Splitter  # noqa: E402
from wan_sp.sp_backend.group import Group  # noqa: E402

bindings.install()

TINY = {"dim": 96, "ffn_dim": 128, "num_heads": 4, "num_layers": 3, "text_dim": 32}
KINDS = {
    "t2v": (wan.WanModel, {}),
    "frame timesteps": (wan.WanModel, {}),
    "i2v": (wan.WanModel, {"model_type": "i2v"}),
    "bernini": (wan.WanModel, {}),
    "vace": (wan.VaceWanModel, {"vace_in_dim": 96}),
    "animate": (model_animate.AnimateWanModel, {}),
    "scail": (wan.SCAILWanModel, {"in_dim": 16}),
    "s2v": (wan.WanModel_S2V, {}),
    "humo": (wan.HumoWanModel, {}),
}
with suppress(ImportError):  # It came after 0.30.
    KINDS["animate 2"] = import_module("comfy.ldm.wan.model_animate2").WanAnimate2Model, {}


def build(kind, device="cpu", dtype=torch.float32, **size):
    cls, config = KINDS[kind]
    config = TINY | config | size
    if kind == "vace":
        config.setdefault("vace_layers", config["num_layers"])
    return randomized(cls(**config, operations=comfy.ops.manual_cast, device=device, dtype=dtype))


def randomized(model):
    model.requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, x in model.named_parameters():
        if not x.is_meta:
            noise = torch.randn(x.shape, generator=generator)
            is_gain = x.ndim == 1 and name.endswith("weight")
            x.copy_(1 + noise / 10 if is_gain else noise / (x[0].numel() ** 0.5 if x.ndim > 1 else 10))
    return model


def quantize(layers, stored, **options):
    """Replace the linear layers of a module with those that ComfyUI makes for a quantized file.

    `stored` returns the file's tensors for the plain ones.
    """
    for name, plain in list(layers.named_children()):
        if isinstance(plain, torch.nn.Linear):
            operations = comfy.ops.mixed_precision_ops({}, plain.weight.dtype, **options)
            device, has_bias = plain.weight.device, plain.bias is not None
            layer = operations.Linear(plain.in_features, plain.out_features, has_bias, device=device)
            state = stored(plain.state_dict(prefix="blocks."))
            layer.load_state_dict({key.removeprefix("blocks."): x for key, x in state.items()}, strict=False)
            setattr(layers, name, layer.requires_grad_(False))


def inputs(kind, model, latents=(3, 10, 14), text=7, batch=1):
    """The arguments and keywords of a forward."""
    like, generator = model.head.modulation, torch.Generator().manual_seed(1)

    def randn(*shape):
        if like.is_meta:
            return like.new_empty(batch, *shape)
        return torch.randn(batch, *shape, generator=generator).to(like.dtype)

    frames, height, width = latents
    timestep = torch.linspace(100, 900, batch * frames, device=like.device).view(batch, frames)
    image, one_frame = {"clip_fea": randn(257, 1280)}, (1, height, width)
    keywords = {
        "i2v": lambda: image,
        "bernini": lambda: {"context_latents": [randn(16, *latents), randn(16, 1, height - 4, width - 2)]},
        "vace": lambda: {"vace_context": randn(2, 96, *latents), "vace_strength": [1.0, 0.5]},
        "animate": lambda: {
            "pose_latents": randn(16, frames - 1, height, width),
            "face_pixel_values": randn(3, 4 * frames - 7, 512, 512),
            **image,
        },
        "animate 2": lambda: {"pose_latents": randn(16, frames - 1, height, width), **image},
        "scail": lambda: {
            "reference_latent": randn(16, *one_frame),
            "pose_latents": randn(16, frames, height // 2, width // 2),
            **image,
        },
        "s2v": lambda: {
            "audio_embed": randn(25, 1024, 4 * frames),
            "reference_latent": randn(16, *one_frame),
            "reference_motion": randn(16, 19, height, width),
        },
        "humo": lambda: {"audio_embed": randn(frames, 8, 5, 1280)},
    }.get(kind, dict)()
    timestep = timestep if kind == "frame timesteps" else timestep[:, 0]
    return (randn(model.in_dim, *latents), timestep, randn(text, model.text_dim)), keywords


class Case:
    """A model with its inputs, which runs as stock does or split."""

    def __init__(self, kind="t2v", size=None, **shapes):
        self.model = build(kind, **size or {})
        self.args, self.keywords = inputs(kind, self.model, **shapes)

    @classmethod
    def of(cls, model, args, keywords):
        """Return the case of any model."""
        case = cls.__new__(cls)
        case.model, case.args, case.keywords = model, args, keywords
        return case

    @functools.cached_property
    def splitter(self):
        return Splitter.standalone(self.model)

    @torch.inference_mode()
    def stock(self, **transformer_options):
        return self.model(*self.args, **self.keywords, transformer_options=transformer_options)

    @torch.inference_mode()
    def split(self, group, options=(), patched=(), plugins=(), **transformer_options):
        keywords = self.keywords | {"transformer_options": transformer_options}
        options, more = SplitOptions(*options), {"patched": patched, "plugins": PluginCode(plugins)}
        return self.splitter.run(group, options, self.model, self.args, keywords, **more)


def distance(x, expected):
    return float((x - expected).norm() / expected.norm())


@contextmanager
def counting_bytes():
    """Count the bytes that this rank puts into exchanges."""
    sent, start, swap = Counter(), Group.start_all_to_all, Group.start_send_recv

    def counted(group, send, *rest):
        sent["bytes"] += send.nbytes
        return start(group, send, *rest)

    def counted_input(group, send, receive):
        sent["of inputs"] += sum(x.nbytes for x in send.values())
        return swap(group, send, receive)

    with mock.patch.multiple(Group, start_all_to_all=counted, start_send_recv=counted_input):
        yield sent
