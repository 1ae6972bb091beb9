"""What was learnt, in files that stock diffusers and stock ComfyUI open. Every rank must take part."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.models.loading.key_mapping import transformer_name
from wan_sp.pipelines.causal import recipes
from wan_sp.sp_backend.atomic import drafting
from wan_sp.training.run_spec import Job
from wan_sp.training.trainer import Learner, whole


def export(learner: Learner, job: Job, folder: Path) -> Path:
    """Returns what was written there."""
    return (_lora if job.config.method == "lora" else _transformer)(learner, job, folder)


@torch.no_grad()
def _lora(learner: Learner, job: Job, folder: Path) -> Path:
    """Under Wan's original names, which both read. Each looks elsewhere for alpha, so it is folded in."""
    config, tensors, file = job.config, {}, folder / "lora.safetensors"
    for name, parameter in learner.trained.items():
        layer, factor, *_ = name.rsplit(".", 3)
        scale = (config.lora_alpha or config.lora_rank) / config.lora_rank if factor == "lora_B" else 1
        key = f"diffusion_model.{transformer_name(layer, original=True)}.{factor}.weight"
        tensors[key] = (whole(parameter) * scale).cpu()
    if learner.mesh.is_leader:
        metadata = {"format": "pt"} | ({recipes.METADATA: job.recipe.as_json()} if job.recipe else {})
        with drafting(folder, {}) as draft:
            save_file(tensors, draft / file.name, metadata)
    return file


@torch.no_grad()
def _transformer(learner: Learner, job: Job, folder: Path) -> Path:
    tensors = {}
    for name, parameter in learner.trained.items():
        gathered = whole(parameter)
        if learner.mesh.is_leader:
            tensors[name] = gathered.to("cpu", learner.dtype_of(name), copy=True)
    if learner.mesh.is_leader:
        base = job.sources[job.expert].read()
        model = skeleton(base.kind, {name: x for name, x in base.config.items() if name != "_name_or_path"})
        model.load_state_dict(tensors, assign=True)
        with drafting(folder / job.expert, {}) as draft:
            model.save_pretrained(draft)
            if job.recipe:
                (draft / recipes.FILE).write_text(job.recipe.as_json())
        if not job.recipe:  # The run may have been causal before.
            (folder / job.expert / recipes.FILE).unlink(missing_ok=True)
    return folder / job.expert
