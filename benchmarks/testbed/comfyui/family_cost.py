"""The other families at their real sizes, on the meta device. Only workers may import this."""

from functools import partial
from unittest import mock

import torch
from torch.utils.flop_counter import register_flop_formula

from testbed.comfyui import family_models, sparse_nodes
from testbed.comfyui.split import Case, comfy, h3_code, quantize
from testbed.comfyui.split_cost import META, work_of
from wan_sp.nodes.families import family_of, token_counts
from wan_sp.nodes.protocol import Load
from wan_sp.nodes.worker.activations import Activations
from wan_sp.nodes.worker.split import whole_input
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.sharded.sharding import Sharding

DTYPE = torch.bfloat16


@register_flop_formula(torch.ops.comfy_kitchen.int8_linear)
def _flops(x, weight, *_, **__):
    return 2 * x.numel() * weight[0]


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
    x = [empty(1, 24, 37, *size), empty(1, 32, 2, 207)]
    return (x, torch.tensor([500.0]), empty(1, text, 5376)), {"minimax_payload": payload}


def hunyuan():
    args = empty(1, 65, 31, 45, 80), empty(1, dtype=torch.float32), empty(1, 256, 3584)
    return args, {"clip_fea": empty(1, 729, 1152), "txt_byt5": empty(1, 32, 1472)}


FORMS = {
    "LTXV from an image": ("ltxv", lambda: ltx(13, 16, 24, 4096, has_sound=False)),  # 768x512x97
    "LTX-2.3 from text": ("ltx23", lambda: ltx(16, 22, 40, 6144, has_image=False)),  # 1280x704x121
    "LTX-2.3 from an image": ("ltx23", lambda: ltx(16, 22, 40, 6144)),
    "LTX-2.3 with an IC-LoRA's guide": ("ltx23", lambda: ltx(16, 22, 40, 6144, guide_frames=15)),
    "LTX-2.5 from an image": ("ltx25", lambda: ltx(16, 22, 40, 6144)),
    "H3 from text": ("h3", h3),  # 1344x768x124
    "H3 at its template's size": ("h3", lambda: h3(size=(40, 40))),  # 640x640x124
    "H3 with references": ("h3", lambda: h3(pictures=2)),
    "HunyuanVideo 1.5 from an image": ("hunyuan", hunyuan),  # 1280x720x121
}


class RealCase(Case):
    def __init__(self, form, is_int8=False):
        """`is_int8` is for H3, whose attention then has the layers of its int8 file."""
        from testbed.comfyui.random_tensors import in_int8

        name, inputs = FORMS[form]
        layers = {"operations": comfy.ops.manual_cast, "device": META, "dtype": DTYPE}
        with META:
            self.model = family_models.build(*family_models.REAL[name], **layers).requires_grad_(False).eval()
        for block in self.model.blocks if is_int8 else ():
            quantize(block.attn, partial(in_int8, group=256))
        self.args, self.keywords = inputs()

    def split(self, *args, **kwargs):
        with patch_attr(whole_input, "rounding_shows", lambda *_: False):  # Its trial needs values.
            return super().split(*args, **kwargs)


def cost_of(form, ranks, sparse_method=None, exchange="ulysses", is_int8=False):
    """With equal speeds, the first rank has the most tokens."""
    case, gathered, all_gather = RealCase(form, is_int8), [], Sharding.all_gather

    def options():
        return (
            sparse_nodes.Sparsity(sparse_method).options_for(case.model, case.args[0][0])
            if sparse_method
            else {}
        )

    def counted(sharding, share, axis):
        gathered.append((whole := all_gather(sharding, share, axis)).nbytes - share.nbytes)
        return whole

    whole, _ = work_of(case, **options())
    with mock.patch.object(Sharding, "all_gather", counted):
        work, gathers = work_of(case, 0, ranks, exchange, **options())
    video = case.args[0][0] if isinstance(case.args[0], list) else case.args[0]
    tokens = family_of(case.model).tokens(case.keywords) or token_counts(case.model, video.shape)[1]
    estimate = Activations(case.model).bytes_for(Load(tokens, DTYPE), Group(META, tuple(range(ranks))))
    return {
        "of its share": work.flops * ranks / whole.flops,
        "gathered over exchanged": sum(gathered)
        / (sum(x.received for x in work.trace.steps) - sum(gathered)),
        "gathers": gathers,
        "sent": work.trace.sent,
        "peak over estimate": work.trace.peak / (estimate - HEADROOM_BYTES),
    }
