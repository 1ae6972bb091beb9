"""The TOML file of a run. docs/training.md says what each key means."""

import math
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

from wan_sp.models.options import SPLITS
from wan_sp.sp_backend.errors import InputError, suggest
from wan_sp.sp_backend.fsdp import SHARDINGS
from wan_sp.training.data.text import as_path, locate, read_text
from wan_sp.training.foreign_keys import REMEDIES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TRUTH = re.compile(r"^(\s*\w+\s*=\s*)(true|false)\b", re.IGNORECASE | re.MULTILINE)
_BACKSLASH = "write a path that has backslashes in 'single quotes'"


def _number(default: Any, least: float, most: float = 10**9) -> Any:
    return field(default=default, metadata={"range": (least, most)})


def _one_of(default: str | None, *choices: str) -> Any:
    return field(default=default, metadata={"choices": choices})


@dataclass(frozen=True)
class TrainingConfig:
    """The keys of the TOML file. None stands for the model's own value."""

    model: str
    data: Path
    output: Path
    transformer: Path | None = None
    cache: Path | None = None

    task: str | None = _one_of(None, "t2v", "i2v")
    expert: str | None = _one_of(None, "high", "low")
    height: int | None = _number(None, 1)
    width: int | None = _number(None, 1)
    frames: int | None = _number(None, 1)
    fps: int | None = _number(None, 1, 1000)
    buckets: bool = False
    text_tokens: int = _number(512, 1, 4096)
    causal: bool = False
    block_frames: int | None = _number(None, 1, 512)

    method: str = _one_of("lora", "lora", "full")
    lora_rank: int = _number(32, 1, 4096)
    """0 stands for the rank of `init_lora`."""
    lora_alpha: float | None = _number(None, 1e-6)
    init_lora: Path | None = None

    steps: int = _number(1000, 1)
    epochs: int | None = _number(None, 1)
    batch_size: int = _number(1, 1, 4096)
    accumulation: int = _number(1, 1, 4096)
    learning_rate: float | None = _number(None, 0, 1)
    schedule: str = _one_of("constant", "constant", "cosine")
    warmup_steps: int = _number(0, 0)
    weight_decay: float = _number(0.01, 0, 10)
    max_grad_norm: float = _number(1.0, 0)
    caption_dropout: float = _number(0.1, 0, 1)
    shift: float | None = _number(None, 0.01, 100)
    seed: int = _number(0, 0, 2**63 - 1)

    precision: str = _one_of("auto", "auto", "bf16", "fp32")
    gradient_checkpointing: bool = True
    sharding: str = _one_of("full", *SHARDINGS)
    vae_split: str = _one_of("auto", *SPLITS)

    checkpoint_every: int = _number(100, 1)
    keep_checkpoints: int = _number(3, 1)
    sample_prompts: tuple[str, ...] = ()
    sample_image: Path | None = None
    sample_every: int = _number(250, 1)
    sample_steps: int = _number(30, 1, 1000)
    sample_guidance: float = _number(5.0, 1, 100)


def read_config(file: Path) -> TrainingConfig:
    """Read and check a TOML file. Relative paths in it start from its folder."""
    known, values = {each.name: each for each in fields(TrainingConfig)}, {}
    parsed = _parse(file)
    if unknown := list(_unknown_keys(parsed, known, f" in {str(file)!r}")):
        if len(unknown) > 1:
            unknown = [f"{str(file)!r} cannot be used as it is:", *_unknown_keys(parsed, known, "")]
        raise InputError("\n  ".join(unknown))
    for key, value in parsed.items():
        name = _normalized(key)
        if name in values:
            raise InputError(f"The key {name!r} is given twice in {str(file)!r}; keep one.")
        try:
            values[name] = _checked(known[name], value, file.absolute().parent)
        except ValueError as error:
            raise InputError(f"{key} = {value!r} in {str(file)!r} is not valid; {error}.") from None
    if missing := [name for name, each in known.items() if each.default is MISSING and name not in values]:
        raise InputError(
            f"{str(file)!r} lacks {' and '.join(missing)}; add a line like {missing[0]} = '...'."
        )
    if {"steps", "epochs"} <= values.keys():
        raise InputError(f"{str(file)!r} has both steps and epochs; keep the one that should end the run.")
    config = TrainingConfig(**{"lora_rank": 0} | values if "init_lora" in values else values)
    idle = {"block_frames": "causal = true"} if not config.causal else {}
    idle |= {x: "method = 'lora'" for x in known if "lora" in x and config.method != "lora"}
    idle |= {x: "sample_prompts" for x in known if x.startswith("sample_") and not config.sample_prompts}
    if name := min(idle.keys() & values.keys() - {"sample_prompts"}, default=""):
        raise InputError(
            f"{name} in {str(file)!r} has no effect without {idle[name]}; add that, or remove it."
        )
    return config


def _normalized(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _unknown_keys(parsed: dict[str, Any], known: Collection[str], where: str) -> Iterator[str]:
    """Yield a sentence for each table, and for each key that is not ours, those in tables too."""
    for key, value in parsed.items():
        name = _normalized(key)
        if tables := [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, dict)]:
            yield f"The table {key!r}{where} is not known; remove that line, as there are no tables."
            yield from _unknown_keys({k: x for table in tables for k, x in table.items()}, known, where)
        elif name not in known:
            remedy = REMEDIES.get(name) or suggest(name, known, "see docs/training.md.")
            yield f"The key {key!r}{where} is not known; {remedy}"


def _parse(file: Path) -> dict[str, Any]:
    text = _TRUTH.sub(lambda found: found[1] + found[2].lower(), read_text(file))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        remedy = _BACKSLASH if "\\" in text else 'write each line as key = value, with text in "plain quotes"'
        raise InputError(f"{str(file)!r} is not valid TOML ({error}); {remedy}.") from error


def _checked(key: Field[Any], value: Any, folder: Path) -> Any:
    """Return a key's value, checked and converted. Raises `ValueError` with the remedy."""
    kind: Any = next(iter(get_args(key.type)), key.type)
    if key.name == "sample_prompts":
        prompts = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str) for each in prompts):
            raise ValueError('give a list of texts, such as ["a heron takes off"]')
        return tuple(prompts)
    if choices := key.metadata.get("choices"):
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError(f"use one of {', '.join(map(repr, choices))}")
        return choice
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError("give true or false, without quotes")
        return value
    if limits := key.metadata.get("range"):
        is_number = type(value) in (int, float) and limits[0] <= value <= limits[1]
        if not is_number or (kind is int and value != math.floor(value)):
            whole = "whole " * (kind is int)
            raise ValueError(f"give a {whole}number from {limits[0]} to {limits[1]}, without quotes")
        return kind(value)
    if not (isinstance(value, str) and value.strip()):
        raise ValueError("give a path, in quotes")
    if re.search(r"[\0-\x1f]", value):
        raise ValueError(_BACKSLASH)
    found = locate(value, folder)
    if kind is Path:
        return found or as_path(value.replace("\\", "/"), folder)
    return str(found) if found else value  # A hub id.
