"""ComfyUI's models of other families than Wan: tiny, for benchmarks, and at their real sizes."""

from importlib import import_module

TEXT_WIDTH = 32

_LTXV, _LTX2 = "lightricks.model.LTXVModel", "lightricks.av_model.LTXAVModel"
_H3, _HUNYUAN = "minimax.model.MiniMaxH3Model", "hunyuan_video.model.HunyuanVideo"
_LTX2_FORM = {"rope_type": "split", "frequencies_precision": "float64", "use_middle_indices_grid": True}
_LTX2_FORM |= {"causal_temporal_positioning": True, "av_ca_timestep_scale_multiplier": 1000.0}
_LTX23_FORM = _LTX2_FORM | {"apply_gated_attention": True, "cross_attention_adaln": True}
_LTX23_FORM |= {"caption_proj_before_connector": True, "caption_projection_first_linear": False}
_LTX25_FORM = _LTX23_FORM | {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}
_FLUX_FORM = {"mlp_ratio": 4.0, "axes_dim": [16, 56, 56], "qkv_bias": True, "theta": 256}
_HUNYUAN_FORM = _FLUX_FORM | {"in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1], "byt5": True}
_HUNYUAN_FORM |= {"vec_in_dim": None, "depth_single_blocks": 0, "guidance_embed": False, "meanflow": False}
_HUNYUAN_FORM |= {"use_cond_type_embedding": True, "vision_in_dim": 1152, "meanflow_sum": True}


def ltxv(heads, head_size, blocks=2, text=TEXT_WIDTH):
    size = {"num_attention_heads": heads, "attention_head_dim": head_size, "num_layers": blocks}
    return _LTXV, size | {"cross_attention_dim": heads * head_size, "caption_channels": text}


def ltx2(heads, head_size, blocks=2, form=_LTX23_FORM, connector_blocks=1):
    """Its sound has heads of half the size."""
    config = ltxv(heads, head_size, blocks)[1] | form | {"connector_num_layers": connector_blocks}
    config |= {"audio_num_attention_heads": heads, "audio_attention_head_dim": head_size // 2}
    config |= {"connector_num_attention_heads": heads, "connector_attention_head_dim": head_size}
    config |= {"audio_connector_attention_head_dim": head_size // 2}
    return _LTX2, config | {"audio_cross_attention_dim": heads * head_size // 2}


def h3(heads, width, hidden, blocks=2, **more):
    size = {"num_attention_heads": heads, "hidden_size": width, "ffn_hidden_size": hidden}
    size |= {"num_layers": blocks, "token_refiner_num_layers": 1, "text_dim": TEXT_WIDTH}
    return _H3, size | {"time_embed_hidden_size": 64, "time_embed_dim": 32} | more


def hunyuan(heads, blocks=2, text=TEXT_WIDTH, **more):
    size = {"num_heads": heads, "hidden_size": 128 * heads, "depth": blocks, "context_in_dim": text}
    return _HUNYUAN, _HUNYUAN_FORM | size | more


_PRUNED = {"adaln_curve_grid": 17, "time_embed_dim": 8}
_FIRST_HUNYUAN = {"in_channels": 16, "out_channels": 16, "patch_size": [1, 2, 2], "vec_in_dim": 768}
_FIRST_HUNYUAN |= {"depth_single_blocks": 2, "guidance_embed": True, "byt5": False}
_FIRST_HUNYUAN |= {"use_cond_type_embedding": False, "vision_in_dim": None, "meanflow_sum": False}
_FLUX = _FLUX_FORM | {"in_channels": 16, "out_channels": 16, "patch_size": 2, "txt_ids_dims": []}
_FLUX |= {"hidden_size": 256, "num_heads": 2, "depth": 1, "depth_single_blocks": 2, "theta": 10000}
_FLUX |= {"context_in_dim": TEXT_WIDTH, "vec_in_dim": 768, "guidance_embed": True}
_UNET = {"image_size": 8, "in_channels": 4, "out_channels": 4, "model_channels": 320, "channel_mult": [1]}
_UNET |= {"num_res_blocks": [1], "num_heads": 8, "use_spatial_transformer": True, "context_dim": 768}
_UNET |= {"transformer_depth": [1], "transformer_depth_middle": -2, "transformer_depth_output": [0, 0]}
_FIRST_LTX2 = ltx2(4, 32, form=_LTX2_FORM)[1] | {"caption_channels": 128}
_FIRST_LTX2 |= {"audio_connector_attention_head_dim": 32}

TINY = {
    "ltxv": ltxv(4, 24),
    "ltx2": (_LTX2, _FIRST_LTX2),
    "ltx23": ltx2(4, 32),
    "ltx25": ltx2(4, 32, form=_LTX25_FORM),
    "h3": h3(4, 128, 192),
    "h3 pruned": h3(4, 128, 192, **_PRUNED),
    "hunyuan": hunyuan(2),
    "hunyuan upscaler": hunyuan(2, in_channels=98, meanflow=True),
    "hunyuan 1.0": hunyuan(2, blocks=1, **_FIRST_HUNYUAN),
    "flux": ("flux.model.Flux", _FLUX),
    "unet": ("modules.diffusionmodules.openaimodel.UNetModel", _UNET),
}
REAL = {
    "ltxv": ltxv(32, 64, 28, text=4096),
    "ltx23": ltx2(32, 128, 48, connector_blocks=8),
    "ltx25": ltx2(32, 128, 48, _LTX25_FORM, connector_blocks=8),
    "h3": (_H3, {}),
    "h3 pruned": (_H3, _PRUNED),
    "hunyuan": hunyuan(16, 54, text=3584),
}
TIMED = {"ltxv": ltxv(12, 32), "ltx23": ltx2(12, 32), "h3": h3(8, 768, 2048), "hunyuan": hunyuan(4)}
"""About as wide as the Wan model of the benchmarks. H3 has twice that, to have heads for several groups."""


def build(path, config, **layers):
    module, _, name = f"comfy.ldm.{path}".rpartition(".")
    return getattr(import_module(module), name)(**config, **layers)
