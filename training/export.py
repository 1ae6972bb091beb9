"""Export the result in files that stock diffusers and stock ComfyUI open. Every rank must take part."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.models.loading.key_mapping import transformer_name
from wan_sp.models.loading.lora_files import EXPERT_METADATA
from wan_sp.pipelines.causal import recipes
from wan_sp.sp_backend.atomic import atomic_save
from wan_sp.training.run_spec import RunSpec
from wan_sp.training.trainer import Trainer, full_tensor


def export(trainer: Trainer, spec: RunSpec, folder: Path) -> Path:
    """Write the LoRA or the transformer into `folder`, and return its path."""
    return (_lora if spec.config.method == "lora" else _transformer)(trainer, spec, folder)


@torch.no_grad()
def _lora(trainer: Trainer, spec: RunSpec, folder: Path) -> Path:
    """Write the LoRA under Wan's original names, with alpha folded in: libraries disagree on its key."""
    config, tensors, file = spec.config, {}, folder / "lora.safetensors"
    for name, parameter in trainer.trained.items():
        layer, factor, *_ = name.rsplit(".", 3)
        scale = (config.lora_alpha or config.lora_rank) / config.lora_rank if factor == "lora_B" else 1
        key = f"diffusion_model.{transformer_name(layer, original=True)}.{factor}.weight"
        tensors[key] = (full_tensor(parameter) * scale).cpu()
    if trainer.mesh.is_leader:
        metadata = {"format": "pt"} | ({recipes.METADATA: spec.recipe.as_json()} if spec.recipe else {})
        metadata |= {EXPERT_METADATA: config.expert} if config.expert else {}
        with atomic_save(folder, {}) as draft:
            save_file(tensors, draft / file.name, metadata)
    return file


@torch.no_grad()
def _transformer(trainer: Trainer, spec: RunSpec, folder: Path) -> Path:
    tensors = {}
    for name, parameter in trainer.trained.items():
        gathered = full_tensor(parameter)
        if trainer.mesh.is_leader:
            tensors[name] = gathered.to("cpu", trainer.dtype_of(name), copy=True)
    if trainer.mesh.is_leader:
        base = spec.sources[spec.expert].read()
        model = skeleton(
            base.model_cls, {name: x for name, x in base.config.items() if name != "_name_or_path"}
        )
        model.load_state_dict(tensors, assign=True)
        with atomic_save(folder / spec.expert, {}) as draft:
            model.save_pretrained(draft)
            if spec.recipe:
                (draft / recipes.FILE).write_text(spec.recipe.as_json())
        if not spec.recipe:  # The run may have been causal before.
            (folder / spec.expert / recipes.FILE).unlink(missing_ok=True)
    return folder / spec.expert
