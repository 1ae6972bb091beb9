"""The other families at their real sizes, on the meta device. Only workers may import this."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import comfy_kitchen
import torch
from torch.utils.flop_counter import register_flop_formula

from testbed.comfyui import family_models, sparse_nodes
from testbed.comfyui.split import Case, comfy, h3_code, quantize
from testbed.comfyui.split_cost import META, work_of
from wan_sp.nodes.families import blocks_of, family_of, token_counts
from wan_sp.nodes.protocol import Load
from wan_sp.nodes.worker.activations import Activations
from wan_sp.nodes.worker.split import whole_input
from wan_sp.ops import int8
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.sharded.sharding import Sharding

DTYPE = torch.bfloat16


@register_flop_formula(torch.ops.comfy_kitchen.int8_linear)
def _flops(x, weight, *_, **__):
    return 2 * x[:-1].numel() * weight.numel()


@contextmanager
def int8_as_one_kernel():
    """Have comfy-kitchen's int8 matmul count as on a GPU, and not as its eager steps."""

    def int8_linear(x, weight, scale, bias, dtype, **options):
        code = comfy_kitchen.DTYPE_TO_CODE[dtype]
        return torch.ops.comfy_kitchen.int8_linear(x, weight, scale, bias, code, **options)

    def matmul(x, weight, _, *rest):
        return int8_linear(x, weight, *rest)

    fused = mock.patch.multiple(
        int8, quantize=torch.ops.comfy_kitchen.quantize_int8_convrot_weight, matmul=matmul
    )
    with patch_attr(comfy_kitchen, "int8_linear", int8_linear), fused:
        yield


def empty(*shape, dtype=DTYPE):
    return torch.empty(shape, dtype=dtype, device=META)


def ltx(frames, height, width, text_width, has_sound=True, has_image=True, guide_frames=0):
    """The masks, which steer the forward, are real. A guide has every other row and column."""
    frames += guide_frames
    x, timestep = empty(1, 128, frames, height, width), empty(1, dtype=torch.float32)
    keywords, by_token = {"attention_mask": None}, empty(1, frames * height * width, 1, dtype=torch.float32)
    if has_image:
        keywords["denoise_mask"] = mask = torch.ones(1, 1, frames, height, width)
    if guide_frames:
        mask[:, :, -guide_frames:] = -1
        mask[:, :, -guide_frames:, ::2, ::2] = 0
        keywords["keyframe_idxs"] = torch.zeros(1, 3, guide_frames * height * width, 2, dtype=torch.long)
    times = by_token if has_image else timestep
    if has_sound:
        x, times = [x, empty(1, 8, 126, 16)], (times, timestep)
    return (x, times, empty(1, 1024 if has_sound else 128, text_width)), keywords


def h3(pictures=0, size=(48, 84)):
    references = [{"kind": "image", "latent_h": 56, "latent_w": 72}] * pictures
    text = 200 + 1000 * pictures
    payload = {"cond_video_latents": [empty(1, 24, 1, 56, 72)] * pictures, "visual_cond_noise_aug": 1.0}
    payload["layout"] = h3_code.PackedLayout(text, 37, *size, 207, refs=references)
    return _h3_inputs(size, text, payload)


def _h3_inputs(size, text, payload):
    x = [empty(1, 24, 37, *size), empty(1, 32, 2, 207)]
    return (x, torch.tensor([500.0]), empty(1, text, 5376)), {"minimax_payload": payload}


def h3_from_an_image(size):
    """The text encoder also sees the picture, with a token for each of a frame's."""
    picture, text = empty(1, 24, 1, *size), 200 + size[0] * size[1] // 4
    keyframes = [{"resolved_frame_index": 0, "latent": picture}]
    payload = {"cond_video_latents": [picture], "visual_cond_noise_aug": 1.0}
    payload["layout"] = h3_code.PackedLayout(text, 37, *size, 207, keyframes=keyframes)
    return _h3_inputs(size, text, payload)


def hunyuan():
    args = empty(1, 65, 31, 45, 80), empty(1, dtype=torch.float32), empty(1, 256, 3584)
    return args, {"clip_fea": empty(1, 729, 1152), "txt_byt5": empty(1, 32, 1472)}


FORMS = {
    "LTXV from an image": ("ltxv", lambda: ltx(13, 16, 24, 4096, has_sound=False)),  # 768x512x97
    "LTX-2.3 from text": ("ltx23", lambda: ltx(16, 22, 40, 6144, has_image=False)),  # 1280x704x121
    "LTX-2.3 from an image": ("ltx23", lambda: ltx(16, 22, 40, 6144)),
    "LTX-2.3's first stage": ("ltx23", lambda: ltx(16, 11, 20, 6144)),  # 640x352x121
    "LTX-2.3 with an IC-LoRA's guide": ("ltx23", lambda: ltx(16, 22, 40, 6144, guide_frames=15)),
    "LTX-2.5 from an image": ("ltx25", lambda: ltx(16, 22, 40, 6144)),
    "H3 from text": ("h3", h3),  # 1344x768x124
    "H3 at its template's size": ("h3", lambda: h3(size=(40, 40))),  # 640x640x124
    "H3's template": ("h3 pruned", lambda: h3_from_an_image((40, 40))),
    "H3's template at 1344x768": ("h3 pruned", lambda: h3_from_an_image((48, 84))),
    "H3 with references": ("h3", lambda: h3(pictures=2)),
    "HunyuanVideo 1.5 from an image": ("hunyuan", hunyuan),  # 1280x720x121
}


def quantize_blocks(blocks, weights):
    """Give blocks the linear layers of a file in "int8" or "fp8"."""
    from testbed.comfyui.random_tensors import in_fp8, in_int8

    stored = {"int8": partial(in_int8, group=256), "fp8": partial(in_fp8, prefix="blocks.")}[weights]
    for block in blocks:
        for name, layers in list(block.named_modules()):
            if not name.startswith("adaln_proj"):
                quantize(layers, stored)


class RealCase(Case):
    def __init__(self, form, weights=None):
        """With `weights`, "int8" or "fp8", the blocks have the layers of such a file."""
        name, inputs = FORMS[form]
        layers = {"operations": comfy.ops.manual_cast, "device": META, "dtype": DTYPE}
        with META:
            self.model = family_models.build(*family_models.REAL[name], **layers).requires_grad_(False).eval()
        if weights:
            quantize_blocks(blocks_of(self.model), weights)
        self.args, self.keywords = inputs()

    @property
    def latents(self):
        """The video's."""
        return self.args[0][0] if isinstance(self.args[0], list) else self.args[0]

    @property
    def load(self):
        tokens = family_of(self.model).tokens(self.keywords)
        return Load(tokens or token_counts(self.model, self.latents.shape)[1], DTYPE)

    def options_for(self, sparse_method):
        """Return the `transformer_options` of a forward of H3 with this sparse attention, or with none."""
        if sparse_method is None:
            return {}
        return sparse_nodes.Sparsity(sparse_method).options_for(self.model, self.latents)

    def stock(self, **transformer_options):
        with int8_as_one_kernel():
            return super().stock(**transformer_options)

    def split(self, *args, **kwargs):
        """The trial of rounding needs values, so it is taken to pass."""
        with int8_as_one_kernel(), patch_attr(whole_input, "rounding_shows", lambda *_: False):
            return super().split(*args, **kwargs)


def peak_over_estimate(trace, model, load, ranks, exchange):
    group = Group(META, tuple(range(ranks)))
    group.state.exchange = exchange
    return trace.peak / (Activations(model).bytes_for(load, group) - HEADROOM_BYTES)


def cost_of(form, ranks, sparse_method=None, exchange="ulysses", is_int8=False, attention="auto"):
    """With equal speeds, the first rank has the most tokens. `attention` is the setting of the split."""
    case, gathered, all_gather = RealCase(form, "int8" if is_int8 else None), [], Sharding.all_gather

    def counted(sharding, share, axis):
        gathered.append((whole := all_gather(sharding, share, axis)).nbytes - share.nbytes)
        return whole

    whole, _ = work_of(case, **case.options_for(sparse_method))
    with mock.patch.object(Sharding, "all_gather", counted):
        work, gathers = work_of(
            case, 0, ranks, exchange, options=(False, attention), **case.options_for(sparse_method)
        )
    return {
        "of its share": work.flops * ranks / whole.flops,
        "gathered over exchanged": sum(gathered)
        / (sum(x.received for x in work.trace.steps) - sum(gathered)),
        "gathers": gathers,
        "sent": work.trace.sent,
        "peak over estimate": peak_over_estimate(work.trace, case.model, case.load, ranks, exchange),
    }
