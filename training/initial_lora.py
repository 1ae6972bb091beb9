"""The layers that a LoRA adapts, and the LoRA file that a run starts from."""

import hashlib
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.models.loading.folders import components_in, read_index
from wan_sp.models.loading.key_mapping import EXPERTS
from wan_sp.models.loading.lora_files import NOISE_OF_EXPERT, LoraDelta, LoraFile
from wan_sp.models.loading.lora_sources import read_lora
from wan_sp.sp_backend.errors import InputError
from wan_sp.training.config import TrainingConfig

ADAPTED = r"blocks\.\d+\.(attn[12]\.(to_[qkv]|to_out\.0|add_[kv]_proj)|ffn\.net\.(0\.proj|2))"
"""Every linear layer of the blocks."""


def with_expert_of_lora(config: TrainingConfig) -> TrainingConfig:
    """Fill in `expert` with the one that `init_lora` is for, or refuse a config that names the other."""
    if not config.init_lora or not (own := (file := _open(config.init_lora)).only_expert):
        return config
    if EXPERTS[1] not in components_in(read_index(config.model, dict.fromkeys(EXPERTS))):
        return config
    if config.expert:
        file.check_expert(EXPERTS[config.expert == "low"], "remove expert, or choose another init_lora")
    return replace(config, expert=config.expert or NOISE_OF_EXPERT[own])


def _open(path: Path) -> LoraFile:
    if not path.exists() and not path.suffix:  # It would be taken for a hub id.
        raise InputError(f"init_lora {str(path)!r} does not exist; paths start from the config's folder.")
    return read_lora(path, {})


class InitialLora(NamedTuple):
    """The file that `init_lora` names. Its layers may differ in rank and alpha, and some may be missing."""

    layers: dict[str, LoraDelta]
    rank: int
    """The largest."""
    alpha: float
    """The file's own if all layers have one scale, or else the rank."""
    digest: str

    @classmethod
    def read(cls, path: Path, shapes: Mapping[str, torch.Size], expert: str) -> "InitialLora":
        """Read a LoRA for an expert whose parameters have these `shapes`, or refuse to continue it."""
        file = _open(path)
        if file.experts == ["transformer_2"] != [expert]:
            raise InputError(
                f"{file.title} is for a low-noise expert; set expert = 'low', or choose another init_lora."
            )
        deltas, unused = file.under(expert).match(shapes)
        layers, digest = {}, hashlib.sha256()
        for name, (delta, *others) in sorted(deltas.items()):
            layer = name.removesuffix(".weight")
            if others or delta.down is None or not re.fullmatch(ADAPTED, layer):
                raise InputError(
                    f"{file.title} cannot be continued: it changes {name!r}, and training keeps only one "
                    "low-rank pair on each linear layer of the blocks; choose another init_lora, or merge "
                    "this one into the model and give that as transformer."
                )
            if not (delta.is_finite and math.isfinite(delta.scale)):
                raise InputError(f"{file.title} has NaN or infinite weights; choose another init_lora.")
            layers[layer] = delta
            for factor in (delta.up.float() * delta.scale, delta.down.float()):
                digest.update(factor.numpy().tobytes())
        if unused:
            warnings.warn(
                f"{file.title} has {len(unused)} keys with no target in this model, such as {unused[0]!r}; "
                "they are left out of the new LoRA.",
                stacklevel=1,
            )
        rank, scales = max(x.up.shape[1] for x in layers.values()), {x.scale for x in layers.values()}
        scale = min(scales) if len(scales) == 1 and min(scales) > 0 else 1
        return cls(layers, rank, scale * rank, digest.hexdigest()[:12])

    def overwrite(self, name: str, fresh: Tensor, scale: float) -> None:
        """Put the file's values into a fresh peft factor, whose product will be multiplied by `scale`.

        Ranks that the file lacks, or has zero in both factors, stay fresh: they would get no gradient.
        """
        layer, factor, *_ = name.rsplit(".", 3)
        if layer not in self.layers:
            return
        up, down, own_scale = self.layers[layer]
        assert down is not None
        up, down = up.float() * (own_scale / scale), down.float()
        if factor == "lora_B":
            fresh[:, : len(down)] = up
        else:
            is_live = up.any(0) | down.any(1)
            fresh[: len(down)][is_live] = down[is_live]
