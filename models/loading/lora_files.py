"""Read a LoRA in any naming scheme, as deltas to a transformer's parameters."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.models.loading.key_mapping import transformer_name
from wan_sp.sp_backend.errors import InputError, UnsupportedError

_KEY = re.compile(
    r"(?:base_model\.model\.|model\.)?(?:diffusion_model\.|transformer(?:_2)?\.|lora_unet__?)?(?P<layer>.+?)\."
    r"(?:(?P<down>lora_A|lora[_.]down)(?:\.default)?\.weight|(?P<up>lora_B|lora[_.]up)(?:\.default)?\.weight"
    r"|(?P<alpha>alpha)|(?P<diff>diff)|(?P<diff_b>diff_b|lora_B\.bias)|(?P<diff_m>diff_m))"
)
_OTHER_KINDS = {"dora_scale": "DoRA", "lora_magnitude": "DoRA", "lokr_": "LoKr", "hada_": "LoHa"}
_OTHER_KINDS["lora_mid"] = "Tucker"


class LoraDelta(NamedTuple):
    """What a LoRA adds to one parameter at strength 1: `scale * up @ down`, or `up` if there is no `down`."""

    up: Tensor
    down: Tensor | None = None
    scale: float = 1.0

    def dense(self) -> Tensor:
        up = self.up.float()
        return self.scale * (up if self.down is None else up @ self.down.float())

    @property
    def size(self) -> int:
        return self.up.nbytes + (0 if self.down is None else self.down.nbytes)

    def fits(self, shape: torch.Size) -> bool:
        if self.down is None:
            return self.up.squeeze().shape == tuple(size for size in shape if size != 1)
        return (*self.up.shape, self.down.shape[1]) == (shape[0], len(self.down), shape[1:].numel())

    def to(self, device: torch.device) -> "LoraDelta":
        return LoraDelta(self.up.to(device), None if self.down is None else self.down.to(device), self.scale)


LoraDeltas = dict[str, list[LoraDelta]]
"""Keyed by parameter name."""


def is_lora(keys: Iterable[str]) -> bool:
    return any(_KEY.fullmatch(key) for key in keys)


def match_lora(
    title: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], shapes: Mapping[str, torch.Size]
) -> tuple[LoraDeltas, list[str]]:
    """Return a LoRA's deltas to parameters of these `shapes`, and the keys that match none of them."""
    for mark, kind in _OTHER_KINDS.items():
        if any(mark in key for key in tensors):
            raise UnsupportedError(f"{title} is a {kind} adapter, which we do not apply; use a plain LoRA.")
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for key in tensors:
        if found := _KEY.fullmatch(key):
            layers[found["layer"]][str(found.lastgroup)] = key
    if not layers:
        raise InputError(f"{title} holds no LoRA weights; check which file you gave.")

    targets = _spellings(shapes)
    changes: LoraDeltas = defaultdict(list)
    used, misfits = set(), 0
    for layer, keys in layers.items():
        if ("up" in keys) != ("down" in keys):
            raise InputError(f"{title} has only half of the pair for {layer!r}; download it again.")
        for role, leaf in (("up", ""), ("diff", ""), ("diff_b", ".bias"), ("diff_m", ".modulation")):
            if role not in keys or not (name := targets.get((layer + leaf).replace(".", "_"))):
                continue
            change = LoraDelta(tensors[keys[role]].clone())
            if role == "up":
                down = tensors[keys["down"]].flatten(1).clone()
                scale = _scale(name, len(down), tensors.get(keys.get("alpha", "")), metadata)
                change = LoraDelta(change.up.flatten(1), down, scale)
            if change.fits(shapes[name]):
                changes[name].append(change)
                used |= {keys[each] for each in keys.keys() & {role, *(("down", "alpha") * (role == "up"))}}
            else:
                misfits += 1
    if len(changes) <= misfits:
        why = "are for a model of another size" if misfits else "name no layer of this model"
        raise InputError(f"{title} matches nothing: its weights {why}; use a LoRA made for this Wan model.")
    return dict(changes), sorted(tensors.keys() - used)


def _spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each way to write a parameter's name to that name. Dots become underscores, as in kohya's files."""
    return {
        spelling.removesuffix(".weight").replace(".", "_"): name
        for name in names
        for spelling in (name, transformer_name(name, original=True))
    }


def _scale(name: str, rank: int, alpha: Tensor | None, metadata: Mapping[str, str]) -> float:
    """Return alpha / rank. diffusers keeps alpha in the file's header, as peft's config."""
    if alpha is not None:
        return alpha.item() / rank
    config = json.loads(metadata.get("lora_adapter_metadata", "{}"))
    config = {key.removeprefix("transformer."): value for key, value in config.items()}
    special = (x for end, x in (config.get("alpha_pattern") or {}).items() if name.endswith(f"{end}.weight"))
    return next(special, config.get("lora_alpha", rank)) / (
        math.sqrt(rank) if config.get("use_rslora") else rank
    )
