"""Read a LoRA in any naming scheme, as deltas to a transformer's parameters."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wan_sp.models.loading.key_mapping import EXPERTS, transformer_name
from wan_sp.sp_backend.errors import InputError, UnsupportedError

EXPERT_METADATA = "wan_sp.expert"
"""The entry of a safetensors header that names the expert for which a LoRA was trained: "high" or "low"."""
NOISE_OF_EXPERT = dict(zip(EXPERTS, ("high", "low"), strict=True))

_HOLDERS = "base_model|model|module|_orig_mod|pipe|dit|vace|unet|diffusion_model|transformer"
"""What trainers call the model, and the objects that hold it. Keys start with any chain of these."""
_SECOND = re.compile(rf"(?:(?:{_HOLDERS})\.)*(?:transformer_2|dit2)\.")
_KEY = re.compile(
    rf"(?:(?:{_HOLDERS}|transformer_2|dit2)\.)*(?:lora_unet__?|lora_transformer_|lycoris_)?(?P<layer>.+?)\."
    r"(?:(?P<down>lora_A|lora[_.]down)(?:\.[^.]+)?\.weight|(?P<up>lora_B|lora[_.]up)(?:\.[^.]+)?\.weight"
    r"|(?P<bias>lora_B)(?:\.[^.]+)?\.bias|(?P<alpha>alpha)"
    r"|(?P<diff>diff)|(?P<diff_b>diff_b)|(?P<diff_m>diff_m))"
)
_WRAPPERS = re.compile(r"\._(?:orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\b")
_BLOCK = re.compile(r"((?:vace_)?blocks)[._](\d+)(?:[._]|$)")
_OPTIONAL_PARTS = re.compile(
    r"[kv]_img|img_emb|add_[kv]_proj|norm_added_k|image_embedder|vace_(blocks|patch)|lora_te|text_encoder"
)
"""The image's attention, VACE's layers and the text encoder. The rest of a LoRA works without them."""
_LEAVES = {"up": "", "bias": ".bias", "diff": "", "diff_b": ".bias", "diff_m": ".modulation"}
"""The part of a layer that each kind of key changes."""
_OTHER_KINDS = {"dora_scale": "DoRA", "lora_magnitude": "DoRA", "lokr_": "LoKr", "hada_": "LoHa"}
_OTHER_KINDS["lora_mid"] = "Tucker"
_CHANGING_THE_BASE = ("pissa", "corda", "olora", "loftq", "lora_ga")
"""The values of peft's `init_lora_weights` with which it also changes the base weights."""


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

    @property
    def is_finite(self) -> bool:
        return all(x.float().isfinite().all() for x in (self.up, self.down) if x is not None)

    def fits(self, shape: torch.Size) -> bool:
        if self.down is None:
            return self.up.squeeze().shape == tuple(size for size in shape if size != 1)
        return (*self.up.shape, self.down.shape[1]) == (shape[0], len(self.down), shape[1:].numel())


LoraDeltas = dict[str, list[LoraDelta]]
"""Keyed by parameter name."""


def is_lora(keys: Iterable[str]) -> bool:
    return any(_KEY.fullmatch(key) for key in keys)


def is_adapter_key(key: str) -> bool:
    """Whether a key is that of a LoRA, or of a related adapter such as a DoRA."""
    return is_lora([key]) or any(mark in key for mark in _OTHER_KINDS)


def are_equal(first: LoraDeltas, second: LoraDeltas) -> bool:
    def parts(deltas: LoraDeltas) -> list[Tensor]:
        return [
            torch.as_tensor(x) for each in deltas.values() for delta in each for x in delta if x is not None
        ]

    return list(first) == list(second) and all(map(torch.equal, parts(first), parts(second)))


class LoraFile(NamedTuple):
    """A LoRA's tensors under the names that they were saved with."""

    title: str
    """What to call it in messages."""
    tensors: Mapping[str, Tensor]
    config: Mapping[str, Any]
    """peft's `LoraConfig`, if it was saved. diffusers puts a component's name before each key."""
    trained_for: str | None = None
    """The expert that its header names."""

    @property
    def only_expert(self) -> str | None:
        """The one expert that it is for, by its header or its keys. None if it may be for either."""
        return self.trained_for or (EXPERTS[1] if self.experts == [EXPERTS[1]] else None)

    @property
    def experts(self) -> list[str]:
        """The experts that its keys are for."""
        return sorted({_expert_of(key) for key in self.tensors if _KEY.fullmatch(key)})

    @property
    def is_in_diffusers_naming(self) -> bool:
        return all(key.startswith("transformer.") and ".lora_" in key for key in self.tensors)

    def check_expert(self, expert: str, remedy: str) -> None:
        """Refuse it for one of a model's two experts, if it was trained for the other."""
        if self.trained_for and self.trained_for != expert:
            raise InputError(
                f"{self.title} was trained for the {NOISE_OF_EXPERT[self.trained_for]}-noise expert, "
                f"not the {NOISE_OF_EXPERT[expert]}-noise one; {remedy}."
            )

    def check_depth(self, names: Iterable[str]) -> None:
        """Refuse it if it changes more blocks than a model with these layer or parameter `names` has."""
        ours = _depths(names)
        theirs = _depths(found["layer"] for key in self.tensors if (found := _KEY.fullmatch(key)))
        for stack, depth in ours.items():
            if theirs.get(stack, 0) > depth:
                raise self._misfit(
                    f"is for a deeper model, with at least {theirs[stack]} {stack} where this one has {depth}"
                )

    def under(self, prefix: str | None) -> "LoraFile":
        """Return the part that is under an expert's name or another prefix, or all if it has no such part."""
        config = {key: x for key, x in self.config.items() if "." not in key} | _without(prefix, self.config)
        if prefix in self.experts:
            own = {key: x for key, x in self.tensors.items() if _expert_of(key) == prefix}
            return self._replace(tensors=own, config=config)
        tensors = _without(prefix, self.tensors) or self.tensors
        return self._replace(
            tensors=tensors, config=config or {k.rpartition(".")[2]: x for k, x in self.config.items()}
        )

    def match(self, shapes: Mapping[str, torch.Size]) -> tuple[LoraDeltas, list[str]]:
        """Return a copy of its deltas to parameters of these `shapes`, and the keys that match none.

        A LoRA for another kind of Wan model of this size is taken: its blocks fit, though its patch
        embedding may not. One for another depth, width or architecture is refused.
        """
        self._check_kind()
        self.check_depth(shapes)
        targets = _spellings(shapes)
        changes: LoraDeltas = defaultdict(list)
        used, misfits = set(), 0
        for layer, keys in self._keys_by_layer().items():
            for role in (x for x in _LEAVES if x in keys):
                if not (name := targets.get((layer + _LEAVES[role]).replace(".", "_"))):
                    continue
                if (delta := self._delta(layer, keys, role)).fits(shapes[name]):
                    changes[name].append(delta)
                    used |= {keys[x] for x in keys.keys() & {role, *(("down", "alpha") * (role == "up"))}}
                elif _BLOCK.match(name):
                    raise self._misfit(f"is for a model of another size, as {keys[role]!r} shows")
                else:
                    misfits += 1
        if len(changes) <= misfits:
            why = "are for a model of another size" if misfits else "name no layer of this model"
            raise self._misfit(f"matches nothing: its weights {why}")
        unused = sorted(self.tensors.keys() - used)
        if len(strays := [key for key in unused if not _OPTIONAL_PARTS.search(key)]) > len(used):
            raise self._misfit(
                f"is for another model: {len(strays)} of its {len(self.tensors)} keys have no target in this "
                f"one, such as {strays[0]!r}"
            )
        return dict(changes), unused

    def _misfit(self, why: str) -> InputError:
        return InputError(f"{self.title} {why}; use a LoRA made for this Wan model.")

    def _check_kind(self) -> None:
        kinds = [kind for mark, kind in _OTHER_KINDS.items() if any(mark in key for key in self.tensors)]
        kind = kinds[0] if kinds else self.config.get("peft_type") or "LORA"
        if kind != "LORA":
            raise UnsupportedError(
                f"{self.title} is a {kind} adapter, which we do not apply; use a plain LoRA."
            )
        changes_the_base = {
            "modules_to_save": bool(self.config.get("modules_to_save")),
            "bias": self.config.get("bias", "none") != "none",
            "init_lora_weights": str(self.config.get("init_lora_weights"))
            .lower()
            .startswith(_CHANGING_THE_BASE),
        }
        if setting := next((name for name, is_so in changes_the_base.items() if is_so), None):
            raise UnsupportedError(
                f"{self.title} was made with {setting}={self.config[setting]!r}, which changes the base "
                "model too; merge it with peft, and pass the result as the transformer."
            )

    def _keys_by_layer(self) -> dict[str, dict[str, str]]:
        """Return each layer's keys by their role, which is a group of `_KEY`."""
        layers: dict[str, dict[str, str]] = defaultdict(dict)
        for key in self.tensors:
            if found := _KEY.fullmatch(key):
                first = layers[_WRAPPERS.sub("", found["layer"])].setdefault(str(found.lastgroup), key)
                if first != key:
                    raise InputError(
                        f"{self.title} holds several LoRAs, such as {first!r} and {key!r}; "
                        "choose one with `prefix`, or save each in a file of its own."
                    )
        if not layers:
            raise InputError(f"{self.title} holds no LoRA weights; check which file you gave.")
        for layer, keys in layers.items():
            if ("up" in keys) != ("down" in keys):
                raise InputError(f"{self.title} has only half of the pair for {layer!r}; download it again.")
        return layers

    def _delta(self, layer: str, keys: Mapping[str, str], role: str) -> LoraDelta:
        up = _copy(self.tensors[keys[role]])
        if role not in ("up", "bias") or "down" not in keys:
            return LoraDelta(up)
        down = self.tensors[keys["down"]]
        if down.ndim < 2 or not down.numel() or (role == "up" and up.ndim < 2):
            raise InputError(f"{self.title} has rank 0 at {layer!r}, or no matrices there; export it again.")
        if role == "bias":
            return LoraDelta(up, scale=self._scale(layer, len(down), None))
        scale = self._scale(layer, len(down), self.tensors.get(keys.get("alpha", "")))
        return LoraDelta(up.flatten(1), _copy(down).flatten(1), scale)

    def _scale(self, layer: str, rank: int, alpha: Tensor | None) -> float:
        """Return alpha / rank, from the layer's own alpha or else as peft's config has it."""
        try:
            if alpha is not None:
                return _copy(alpha).item() / rank
            patterns = (self.config.get("alpha_pattern") or {}).items()
            special = (x for pattern, x in patterns if re.match(rf"(.*\.)?({pattern})$", layer))
            divisor = math.sqrt(rank) if self.config.get("use_rslora") else rank
            return float(next(special, self.config.get("lora_alpha", rank)) / divisor)
        except (RuntimeError, TypeError, AttributeError, re.error) as error:
            raise InputError(
                f"{self.title} has no number as the alpha of {layer!r}; export it again."
            ) from error


def _expert_of(key: str) -> str:
    return "transformer_2" if _SECOND.match(key) else "transformer"


def _depths(names: Iterable[str]) -> dict[str, int]:
    """Return how many `blocks`, and how many `vace_blocks`, a model must have to hold these layers."""
    depths: dict[str, int] = {}
    for found in filter(None, map(_BLOCK.match, names)):
        depths[found[1]] = max(depths.get(found[1], 0), int(found[2]) + 1)
    return depths


def _without(prefix: str | None, table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries whose keys have this prefix, without it."""
    return {key.removeprefix(f"{prefix}."): x for key, x in table.items() if key.startswith(f"{prefix}.")}


def _copy(x: Tensor) -> Tensor:
    """Copy a tensor to host memory, so that neither its file nor its owner can change it."""
    return x.detach().clone().cpu()


def _spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each way to write a parameter's name to that name. Dots become underscores, as in kohya's files."""
    return {
        spelling.removesuffix(".weight").replace(".", "_"): name
        for name in names
        for spelling in (name, transformer_name(name, original=True))
    }
