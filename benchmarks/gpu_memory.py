"""Predicted memory for each GPU, from traces of the real transformers in bf16 on fake tensors.

A figure is the weights on the GPU, plus the traced peak of one forward, which includes dequantizing a
layer. It leaves out the CUDA context, the allocator's waste, the text encoder and the VAE. The last line
checks the estimate from which weight_placement="auto" chooses.
"""

import math
from dataclasses import replace

import torch
from diffusers import WanTransformer3DModel
from torch._subclasses import FakeTensorMode

import wan_sp
from wan_sp.models.catalog import SIZES
from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.models.transformer.activations import activation_bytes
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.planner.counting import PeakMemory
from wan_sp.tools.planner.tracing import TransformerTracer
from wan_sp.tools.planner.workload import VideoWorkload
from wan_sp.weights import PLACEMENTS

DEGREES = (1, 2, 4, 8)
VIDEOS = [(name, VideoWorkload.of(name)) for name in ("1.3B", "5B")]
VIDEOS += [("A14B", VideoWorkload.of("A14B", width=832, height=480)), ("A14B", VideoWorkload.of("A14B"))]
FORMATS = {"bf16": None, "fp8, int8": "fp8", "GGUF Q4_K": "Q4_K"}


@torch.no_grad()
def five_b_alone() -> list[int]:
    """The peak of the 5B's activations at its own size: stock's, and ours on one rank."""
    peaks = []
    with FakeTensorMode():
        model = WanTransformer3DModel(**{**SIZES["5B"].config, "num_layers": 2})
        for name, x in model.named_parameters():
            if not {*name.split(".")} & {*model._keep_in_fp32_modules}:
                x.data = x.data.bfloat16()
        video, text = (torch.empty(x, dtype=torch.bfloat16) for x in ((1, 48, 31, 44, 80), (1, 512, 4096)))
        for _ in range(2):
            with PeakMemory() as memory:
                model(video, torch.empty(1, 31 * 22 * 40), text)
            peaks.append(memory.peak)
            wan_sp.parallelize_transformer(model, wan_sp.init_mesh(devices="cpu"))
    return peaks


if __name__ == "__main__":
    stock, ours = five_b_alone()
    print(f"The 5B's activations on one GPU: {ours / GIB:.2f} GiB, against {stock / GIB:.2f} in stock.\n")
    print("GiB on each GPU, by the number of ranks: replicate / shard / offload\n")
    print(f"| Model and video | Format | {' | '.join(map(str, DEGREES))} |\n|{'---|' * 6}")
    ratios = []
    for name, video in VIDEOS:
        forward = video.forward
        config, tokens = skeleton(forward.model_cls, forward.config).config, math.prod(forward.latents) // 4
        for form, weights in FORMATS.items():
            tracer, cells = TransformerTracer(replace(forward, weights=weights)), []
            for degree in DEGREES:
                peak = tracer.trace((1.0,) * degree).peak
                sizes = (tracer.weights(placement, degree) + peak for placement in PLACEMENTS)
                cells.append(" / ".join(f"{size / GIB:.1f}" for size in sizes))
                ratios.append(
                    (activation_bytes(config, tokens // degree, forward.dtype, False) - HEADROOM_BYTES) / peak
                )
            title = f"{name}, {video.width}x{video.height}x{video.frames}"
            print(f"| {title} | {form} | {' | '.join(cells)} |", flush=True)
    print(f"\nThe estimate of the activations is {min(ratios):.2f} to {max(ratios):.2f} times their trace.")
