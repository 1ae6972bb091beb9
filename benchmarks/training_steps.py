"""One step of training, in stock diffusers and with wan-sp's trainer. Workers can import this."""

from functools import partial
from pathlib import Path

import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig

from wan_sp.models.loading.checkpoint import read_model
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.tools.measure.on_ranks import Bench, TimedFn
from wan_sp.training.config import TrainingConfig
from wan_sp.training.loss import Example, Objective
from wan_sp.training.trainer import ADAPTED, Trainer, compute_dtype

RATE = 1e-5
_LORA = TrainingConfig("", Path(), Path())
"""The defaults: a LoRA, with gradient checkpointing."""


@torch.enable_grad()
def stock_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, x: Example) -> torch.Tensor:
    latents, noise, text = (each.to(model.device) for each in (x.latents, x.noise, x.texts[0]))
    noisy, timestep = latents.lerp(noise, x.levels[0]), latents.new_tensor([1000 * x.levels[0]])
    with torch.autocast(latents.device.type, torch.bfloat16, enabled=latents.is_cuda):
        loss = (model(noisy[None], timestep, text[None]).sample - (noise - latents)).square().mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach().cpu()


@torch.enable_grad()
def our_step(trainer: Trainer, x: Example) -> torch.Tensor:
    loss = trainer.backward(Objective(), [[x]])
    trainer.update(RATE)
    return torch.tensor(loss)


def stock_lora_step(folder: Path, example: Example, bench: Bench, mesh: Mesh) -> TimedFn:
    model = WanTransformer3DModel.from_pretrained(folder, torch_dtype=compute_dtype(_LORA, mesh.device))
    model.add_adapter(LoraConfig(r=_LORA.lora_rank, lora_alpha=_LORA.lora_rank, target_modules=ADAPTED))
    model.to(mesh.device).train().enable_gradient_checkpointing()
    trained = [x for x in model.parameters() if x.requires_grad]
    for x in trained:
        x.data = x.data.float()
    return partial(stock_step, model, torch.optim.AdamW(trained, RATE), example)


def our_lora_step(folder: Path, example: Example, bench: Bench, mesh: Mesh) -> TimedFn:
    return partial(our_step, Trainer(read_model(WanTransformer3DModel, folder), _LORA, mesh), example)
