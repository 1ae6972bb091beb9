"""ComfyUI's VAEs with random weights: tiny, or at their real sizes.

Each function returns a file's tensors and header. `small_vaes.py` lets ComfyUI load the tiny ones.
"""

import copy
import json
from importlib.util import find_spec

import comfy.ops
import comfy.sd
import torch
from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.wan.vae import WanVAE

from testbed.comfyui.random_tensors import in_int8, random_weights
from testbed.comfyui.small_vaes import overriding

HAS_NEWER_VAES = find_spec("comfy.ldm.lightricks.vae.na_diffusion_decoder") is not None
"""From ComfyUI 0.33: LTX-2.5's, and H3's in int8."""


def _file(build, small=None, **header):
    with overriding(small or {}), torch.device("meta"):
        model = build()
    tensors = random_weights(model)
    for key in tensors:
        if key.endswith(("std-of-means", "latents_std")):
            tensors[key] = 1 + tensors[key].abs()
    return tensors, header | ({"small": small} if small else {})


def wan(is_real=False):
    """The 2.1 VAE."""
    return _file(lambda: WanVAE(dim=96 if is_real else 8, z_dim=16, temperal_downsample=[False, True, True]))


def h3(is_real=False, is_int8=False, **decoder):
    """The tiny one has tiles of 64 pixels, unless its `decoder` is given a size."""
    from comfy.ldm.minimax.vae import MiniMaxH3VideoVAE

    tiles = {} if decoder else {"tile_size": 64, "tile_overlap_min": 16}
    small = {
        "minimax.vae.MiniMaxH3VideoVAE": {"ch": 32, "ch_mult": [1] * 6, "num_res_blocks": 1, **tiles},
        "minimax.vae.ViT3DDecoder": {"num_layers": 2, "heads": 1} | decoder,
    }
    tensors, header = _file(MiniMaxH3VideoVAE, None if is_real else small)
    if is_int8:
        tensors |= in_int8(
            {key: x for key, x in tensors.items() if "_blocks." in key}, 256 if is_real or decoder else 16
        )
    return tensors, header


def ltx(is_real=False, is_noisy=False):
    """LTX-2's, and if `is_real` with 2.3's decoder.

    If `is_noisy` it draws noise for its latents and in its blocks, as LTXV 0.9.1's does.
    """
    config = VideoVAE.get_default_config(None, 2) | {"timestep_conditioning": is_noisy}
    if is_real:
        config["decoder_blocks"] = [["res_x", {"num_layers": 4}]]
        for kind, multiplier, layers in (("space", 2, 6), ("time", 2, 4), ("all", 1, 2), ("all", 2, 2)):
            config["decoder_blocks"].append([f"compress_{kind}", {"multiplier": multiplier}])
            config["decoder_blocks"].append(["res_x", {"num_layers": layers}])
    for name, options in (*config["encoder_blocks"], *config["decoder_blocks"]):
        if name == "res_x" and not is_real:
            options["num_layers"] = 1
    config["decoder_blocks"][0][1]["inject_noise"] = is_noisy
    config |= {} if is_real else {"encoder_base_channels": 4, "decoder_base_channels": 4}
    return _file(lambda: VideoVAE(config=config), config={"vae": config})


def ltx_upscaler(is_real=False):
    """LTX-2.3's upscaler of latents, on the meta device."""
    config = {"in_channels": 128, "mid_channels": 1024 if is_real else 32, "dims": 3}
    with torch.device("meta"):
        return LatentUpsampler.from_config(config, comfy.ops.manual_cast), config


def ltx25(is_real=False, **decoder):
    from comfy.ldm.lightricks.vae.na_diffusion_decoder import LTX_24_VAE_CONFIG, CausalDiffusionVAE

    config = copy.deepcopy(LTX_24_VAE_CONFIG)
    if not is_real:
        config["encoder"]["base_channels"] = 4
        config["decoder"] |= {
            "head_dim": 16,
            "stage_channels": [128, 64, 32, 32, 16],
            "stage_depths": [1] * 5,
        }
        config["decoder"] |= {"stage_kernels": [[3, 3, 3]] * 5, "stage5_kernel": [3, 3, 3]} | decoder
    return _file(lambda: CausalDiffusionVAE(config), config={"vae": config})


def seedvr2():
    """Only tiny."""
    from comfy.ldm.seedvr.vae import VideoAutoencoderKLWrapper

    size = {"block_out_channels": [8] * 4, "layers_per_block": 1, "norm_num_groups": 2}
    return _file(VideoAutoencoderKLWrapper, {f"seedvr.vae.{x}": size for x in ("Encoder3D", "Decoder3D")})


def hunyuan(is_real=False):
    """HunyuanVideo 1.5's."""
    from comfy.ldm.hunyuan_video.vae_refiner import Decoder, Encoder

    size = {"block_out_channels": [64] * 5, "num_res_blocks": 1}
    if is_real:
        size = {"block_out_channels": [128, 256, 512, 1024, 1024], "num_res_blocks": 2}
    config = size | {
        "in_channels": 3,
        "out_channels": 3,
        "z_channels": 32,
        "ffactor_spatial": 16,
        "ffactor_temporal": 4,
    }
    small = None if is_real else {f"hunyuan_video.vae_refiner.{x}": size for x in ("Encoder", "Decoder")}
    return _file(
        lambda: torch.nn.ModuleDict({"encoder": Encoder(**config), "decoder": Decoder(**config)}), small
    )


def load(file, **options):
    """Return ComfyUI's VAE object for what one of the functions above returns."""
    tensors, header = file
    return comfy.sd.VAE(
        sd=dict(tensors), metadata={key: json.dumps(x) for key, x in header.items()}, **options
    )
