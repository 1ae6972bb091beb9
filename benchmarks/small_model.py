"""The transformer that is timed on CPUs: 2 layers with 12 heads of 32, on 6,144 tokens."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import torch
from diffusers import WanPipeline, WanTransformer3DModel

from wan_sp.tools import tiny_models
from wan_sp.tools.measure.case import Case
from wan_sp.tools.planner.hardware import Link, Rates
from wan_sp.tools.planner.workload import ForwardWorkload

_CONFIG = {"num_attention_heads": 12, "attention_head_dim": 32, "ffn_dim": 1536, "num_layers": 2}
CASE = Case("small", _CONFIG | {"in_channels": 16, "text_dim": 4096}, {}, width=512, height=384, frames=29)
FORWARD = ForwardWorkload(CASE.transformer, CASE.latents, CASE.dtype)
PIPELINES_FORWARD = replace(FORWARD, config=_CONFIG | {"text_dim": tiny_models.TEXT_WIDTH})


def transformer(forward: ForwardWorkload = FORWARD) -> WanTransformer3DModel:
    torch.manual_seed(0)
    return WanTransformer3DModel(**forward.config).eval()


def pipeline(model: WanTransformer3DModel | None = None) -> WanPipeline:
    """Return a pipeline around a transformer, by default this one, with a tiny VAE and text encoder."""
    model = model or transformer(PIPELINES_FORWARD)
    return WanPipeline(transformer=model, vae=tiny_models.vae(), **tiny_models.text_components())


def median_rates(samples: Sequence[Rates]) -> Rates:
    return Rates(*map(statistics.median, zip(*samples, strict=True)))


def held_link(megabits: int) -> Link:
    return Link(megabits * 1e6 / 8, is_shared=True)
