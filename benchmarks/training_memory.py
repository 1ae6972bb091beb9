"""Predicted GPU memory of training a LoRA on the 14B, from a trace of the real trainer on fake tensors.

A figure is the peak of a step on one GPU, in bf16 with gradient checkpointing: the weights, the LoRA with its
gradients and AdamW's moments, and the activations. It leaves out the CUDA context, the allocator's waste,
sample clips, and the encoding before the first step.
"""

from pathlib import Path
from types import SimpleNamespace

import torch
from diffusers import WanTransformer3DModel
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily

from wan_sp.models.catalog import SIZES
from wan_sp.models.layers.formats import Format, Scales
from wan_sp.models.loading.checkpoint import Checkpoint, skeleton
from wan_sp.models.video_size import latent_frames
from wan_sp.ops.fused import FP8
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.planner.counting import PeakMemory
from wan_sp.training import trainer as training
from wan_sp.training.config import TrainingConfig
from wan_sp.training.loss import Example, Objective
from wan_sp.training.trainer import Trainer

CLIPS = [(832, 480, 1), (832, 480, 17), (832, 480, 33), (832, 480, 81)]


def fake_file(is_fp8: bool) -> Checkpoint:
    """The 14B as a file in bf16, or in scaled fp8."""
    model, tensors, formats = skeleton(WanTransformer3DModel, SIZES["14B"].config), {}, {}
    for name, x in model.named_parameters():
        if is_fp8 and x.ndim == 2:
            formats[name] = Format(FP8, Scales(torch.ones(1, 1)))
        tensors[name] = torch.empty(x.shape, dtype=torch.uint8 if name in formats else torch.bfloat16)
    stored = SimpleNamespace(drop_pages=lambda: None)
    return Checkpoint(stored, WanTransformer3DModel, dict(model.config), tensors, formats)


def peak_of_step(trainer: Trainer, width: int, height: int, frames: int) -> int:
    """The most bytes that a forward and its backward hold, beyond the weights and the optimizer."""
    shape = (16, latent_frames(frames), height // 8, width // 8)
    example = Example(torch.empty(shape), torch.empty(shape), [0.5], {0: torch.empty(512, 4096)})
    trainer.optimizer.zero_grad()
    with PeakMemory() as memory:
        with trainer.autocast():
            loss = Objective().error(trainer.model, [example], CPU)
        loss.backward()
    return memory.peak


if __name__ == "__main__":
    titles = " | ".join("x".join(map(str, clip)) for clip in CLIPS)
    print(f"| Base | Weights and optimiser | {titles} |\n|{'---|' * (2 + len(CLIPS))}")
    config = TrainingConfig("", Path(), Path(), precision="bf16")
    for name in ("skeleton", "inject_adapter_in_model"):  # They make meta tensors, and cannot move fake ones.
        setattr(training, name, unset_fake_temporarily()(getattr(training, name)))
    for form in ("fp8", "bf16"):
        with FakeTensorMode(allow_non_fake_inputs=True):
            trainer = Trainer(fake_file(form == "fp8"), config, Mesh.solo(CPU))
            held = sum(x.nbytes * (3 if x.requires_grad else 1) for x in trainer.model.parameters())
            sizes = [held, *(held + peak_of_step(trainer, *clip) for clip in CLIPS)]
        print(f"| {form} | {' | '.join(f'{size / GIB:.1f}' for size in sizes)} |", flush=True)
