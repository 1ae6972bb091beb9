"""Set up the model for training (LoRA, sequence parallelism, checkpointing, FSDP), and run its steps."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from wan_sp.models.loading.checkpoint import Checkpoint, skeleton
from wan_sp.models.patching import stays_in_fp32
from wan_sp.models.transformer.parallelize import parallelize_transformer
from wan_sp.sp_backend.errors import WanSPError
from wan_sp.sp_backend.fsdp import sharding_mesh
from wan_sp.sp_backend.gradients import reduce_gradients
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.training.config import TrainingConfig
from wan_sp.training.fp8_linear import Fp8Linear, is_fp8
from wan_sp.training.initial_lora import ADAPTED, InitialLora
from wan_sp.training.loss import Example, Objective


def seeded(*parts: object) -> torch.Generator:
    """Return a CPU generator seeded from `parts`, which gives the same numbers whatever the ranks run on."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return torch.Generator("cpu").manual_seed(int.from_bytes(digest[:8], "little"))


def full_tensor(x: Tensor) -> Tensor:
    """Gather a tensor that FSDP has sharded. Every rank must then call this."""
    return x.full_tensor() if isinstance(x, DTensor) else x


def compute_dtype(config: TrainingConfig, device: torch.device) -> torch.dtype:
    is_narrow = config.precision == "bf16" or (config.precision == "auto" and device.type == "cuda")
    return torch.bfloat16 if is_narrow else torch.float32


def _copy_output(model: nn.Module, args: object, output: Any) -> tuple[Tensor] | None:
    """Give FSDP an output that is no view. It hooks that for the backward, and a view may lose its hook."""
    return (output[0].clone(),) if isinstance(output, tuple) and output[0].requires_grad else None


class Trainer:
    """The model and its optimizer.

    Trained weights are kept in fp32. Frozen ones are in their compute dtype, or in fp8 if their file is.
    """

    def __init__(
        self, base: Checkpoint, config: TrainingConfig, mesh: Mesh, initial_lora: InitialLora | None = None
    ) -> None:
        self.config, self.mesh = config, mesh
        self.dtype = compute_dtype(config, mesh.device)
        self.model: Any = skeleton(base.model_cls, base.config)
        if config.method == "lora":
            self.model.requires_grad_(False)
            inject_adapter_in_model(
                LoraConfig(
                    r=config.lora_rank,
                    lora_alpha=config.lora_alpha or config.lora_rank,
                    target_modules=ADAPTED,
                ),
                self.model,
            )
        parallelize_transformer(self.model, mesh)
        if config.gradient_checkpointing:
            self.model.enable_gradient_checkpointing()

        # A block at a time, so that no rank ever holds the whole model.
        shards = sharding_mesh(mesh, config.sharding)
        if shards is not None:
            self.model.register_forward_hook(_copy_output)  # Before FSDP adds its own.
        # Casting the inputs would round the timesteps and the rotary table.
        policy = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        for prefix, part in (
            *((f"blocks.{n}", x) for n, x in enumerate(self.model.blocks)),
            ("", self.model),
        ):
            self._keep_in_fp8(part, prefix, base)
            self._fill(part, prefix, base, initial_lora)
            if shards is not None:
                fully_shard(part, mesh=shards, mp_policy=policy, reshard_after_forward=True)
        self._is_sharded = shards is not None
        self.model.rope.to(mesh.device)
        self.model.train()

        self.trained = {name: x for name, x in self.model.named_parameters() if x.requires_grad}
        self.optimizer = torch.optim.AdamW(self.trained.values(), weight_decay=config.weight_decay)

    def dtype_of(self, name: str) -> torch.dtype:
        """Return the dtype in which stock diffusers would load that parameter."""
        return torch.float32 if stays_in_fp32(self.model, name) else self.dtype

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.mesh.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def backward(self, objective: Objective, batches: Sequence[Sequence[Example]]) -> float:
        """Compute the mean loss over the valid tokens of all replicas' batches, and its gradients.

        Return it.
        """
        mesh, patch = self.mesh, self.model.config.patch_size
        own_tokens = sum(objective.tokens(x, patch) for batch in batches for x in batch)
        counts = mesh.dp.all_gather_object((own_tokens, len(batches)))
        tokens, passes = sum(x for x, _ in counts), max(x for _, x in counts)
        # We want the sum over all ranks. FSDP averages over them, and `reduce_gradients` over replicas.
        averaged_over = mesh.size if self._is_sharded else mesh.dp.size
        losses = []
        for batch in batches:
            with self.autocast():
                loss = objective.error(self.model, batch, mesh.device) / max(1, tokens)
            (loss * averaged_over).backward()
            losses.append(loss.detach())
        # FSDP's collectives span the replicas, so one with fewer batches joins in, and adds nothing.
        for _ in range(passes - len(batches) if self._is_sharded else 0):
            with self.autocast():
                loss = objective.error(self.model, batches[-1][:1], mesh.device)
            (loss * 0).backward()
        if not self._is_sharded:
            reduce_gradients(self.model, mesh)
        return sum(mesh.dp.all_gather_object(torch.stack(losses).sum().item()))

    def update(self, learning_rate: float) -> float:
        """Clip the gradients and step the optimizer. Return their norm before clipping."""
        norm = full_tensor(
            nn.utils.clip_grad_norm_(self.trained.values(), self.config.max_grad_norm or math.inf)
        ).item()
        if not math.isfinite(norm):
            raise WanSPError(
                "The gradients are NaN or infinite, so training stopped with its last checkpoint unharmed; "
                "lower learning_rate, and start it again."
            )
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _keep_in_fp8(self, part: nn.Module, prefix: str, base: Checkpoint) -> None:
        """Replace the frozen linear layers that are stored in fp8, but for those that stock keeps in fp32."""
        for name, layer in list(part.named_modules(prefix=prefix)):
            key = f"{name.removesuffix('.base_layer')}.weight"
            if (
                type(layer) is nn.Linear
                and is_fp8(base.formats.get(key))
                and not (layer.weight.requires_grad or stays_in_fp32(self.model, key))
                and layer.in_features % self.dtype.itemsize == 0
            ):
                kept = Fp8Linear(layer, base.tensors[key], base.formats[key], self.dtype, self.mesh.device)
                self.model.set_submodule(name, kept)

    def _fill(self, part: nn.Module, prefix: str, base: Checkpoint, initial: InitialLora | None) -> None:
        config = self.config
        for name, empty in [(name, x) for name, x in part.named_parameters(prefix) if x.is_meta]:
            if ".lora_" in name:  # As peft would: one factor at random, and the other zero.
                values = torch.zeros(empty.shape, device="cpu")
                if ".lora_A." in name:
                    nn.init.kaiming_uniform_(values, math.sqrt(5), generator=seeded(config.seed, name))
                if initial:
                    initial.overwrite(
                        name, values, (config.lora_alpha or config.lora_rank) / config.lora_rank
                    )
            else:
                dtype = torch.float32 if empty.requires_grad else self.dtype_of(name)
                values = base.dense(name.replace(".base_layer", ""), dtype).view(empty.shape)
            layer, _, leaf = name.rpartition(".")
            parameter = nn.Parameter(values.to(self.mesh.device), empty.requires_grad)
            self.model.get_submodule(layer).register_parameter(leaf, parameter)
        base.stored.drop_pages()
