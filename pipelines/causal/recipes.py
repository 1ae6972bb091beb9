"""How a block-causal checkpoint was trained to be run, and how to tell that from its file."""

import json
import math
import warnings
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from wan_sp.models.video_size import latent_frames
from wan_sp.sp_backend.errors import InputError, UnsupportedError, WanSPError, check_choice, check_count
from wan_sp.weights.files import MappedStateDict, open_weights
from wan_sp.weights.torch_files import split_key

FILE = "causal.json"
"""Beside a transformer's weights, in its folder."""
METADATA = "wan_sp.causal"
"""In the header of a LoRA."""
_FORMAT = 1
_CHANNELS_OF_5B = 48
_ONLY_LONGLIVE_SAVES = {"step", "generator_optimizer", "critic_optimizer"}
"""Otherwise its trainer saves what Self-Forcing's does: `generator`, `critic` and `generator_ema`."""


@dataclass(frozen=True)
class Recipe:
    """The sampling settings of a block-causal checkpoint. Frames are latent frames."""

    block_frames: int = 3
    window_frames: int = 9
    """The latest frames that a block sees, its own among them."""
    sink_frames: int = 3
    """The first frames of the video, which every block sees."""
    num_inference_steps: int = 50
    guidance_scale: float = 5.0
    shift: float | None = None
    """The shift of the noise levels, in Wan's own schedule. Without one, the pipeline's scheduler is used."""
    is_distilled: bool = False
    """Each step then guesses the clean block, and adds fresh noise for the next."""
    recaches: bool = False
    """At a change of prompt, the window is stored again under the new one."""

    def __post_init__(self) -> None:
        for name in ("block_frames", "window_frames", "num_inference_steps"):
            check_count(name, getattr(self, name), 1)
        check_count("sink_frames", self.sink_frames, 0)
        if not (isinstance(self.guidance_scale, Real) and math.isfinite(self.guidance_scale)):
            raise InputError(
                f"guidance_scale={self.guidance_scale!r} is not valid; give a number, such as 1."
            )
        if self.window_frames < self.block_frames:
            raise InputError(
                f"A window of {self.window_frames} latent frames cannot hold a block of {self.block_frames}; "
                "raise window_frames, which counts the block itself, or lower block_frames."
            )

    @property
    def is_guided(self) -> bool:
        return self.guidance_scale > 1

    def changed(self, **given: Any) -> "Recipe":
        """Return a copy with these values, ignoring None.

        A window that is not given grows to hold the block.
        """
        given = {name: x for name, x in given.items() if x is not None}
        check_count("block_frames", block := given.get("block_frames", self.block_frames), 1)
        return replace(self, **{"window_frames": max(self.window_frames, block), **given})

    def blocks_in(self, frames: int) -> int:
        """Return the number of blocks in a video of this many pixel frames."""
        return -(-latent_frames(frames) // self.block_frames)

    def check_prompts(self, starts: Collection[object], frames: int) -> None:
        """Check `starts`, the blocks at which prompts begin, against a video of this many frames."""
        blocks = self.blocks_in(frames)
        for start in starts:
            if type(start) is not int or start not in range(blocks):
                raise InputError(
                    f"A prompt starts at block {start!r}, but {frames} frames are blocks 0 to {blocks - 1}, "
                    f"of {4 * self.block_frames} frames each; name one of those, or make a longer video."
                )
        if 0 not in starts:
            raise InputError("No prompt starts at block 0; give the video one to begin with.")

    def as_json(self) -> str:
        return json.dumps({"format": _FORMAT, **asdict(self)}, indent=2) + "\n"


_FEW_STEPS = Recipe(num_inference_steps=4, guidance_scale=1.0, shift=5.0)
RECIPES = {
    "plain": Recipe(),
    "self-forcing": replace(_FEW_STEPS, window_frames=21, sink_frames=0, is_distilled=True),
    "longlive": replace(_FEW_STEPS, is_distilled=True, recaches=True),
    "longlive-2": replace(_FEW_STEPS, block_frames=8, window_frames=24, sink_frames=8),
}


def named_recipe(name: str) -> Recipe:
    check_choice("recipe", name, RECIPES)
    return RECIPES[name]


class StoredRecipe(NamedTuple):
    """What a file says of its recipe. Its faults wait for `take`, since naming a recipe makes them moot."""

    recipe: Recipe | None = None
    warning: str | None = None
    error: WanSPError | None = None

    def take(self) -> Recipe | None:
        if self.error:
            raise self.error
        if self.warning:
            warnings.warn(self.warning, stacklevel=1)
        return self.recipe


def recipe_of(path: Path, config: Mapping[str, Any]) -> Recipe | None:
    """Return the recipe in a transformer's or LoRA's file or folder, or None for an ordinary one."""
    return read_recipe(path, config).take()


def read_recipe(path: Path, config: Mapping[str, Any]) -> StoredRecipe:
    """Read what `recipe_of` does, but hold back its warning or error."""
    try:
        if (path / FILE).is_file():
            return StoredRecipe(_parse((path / FILE).read_bytes(), path / FILE))
        return _recipe_in(open_weights(path), config) if split_key(path)[0].is_file() else StoredRecipe()
    except WanSPError as error:
        return StoredRecipe(error=error)


def _recipe_in(stored: MappedStateDict, config: Mapping[str, Any]) -> StoredRecipe:
    if METADATA in stored.metadata:
        return StoredRecipe(_parse(stored.metadata[METADATA], stored.path))
    keys = set(stored.outer_keys)
    if not keys & {"generator", "generator_ema"}:
        return StoredRecipe()
    if config["in_channels"] == _CHANNELS_OF_5B:
        return StoredRecipe(RECIPES["longlive-2"])
    is_ambiguous = {"generator", "generator_ema"} <= keys and not keys & _ONLY_LONGLIVE_SAVES
    if "generator" not in keys or (is_ambiguous and split_key(stored.path)[1] == "generator_ema"):
        return StoredRecipe(RECIPES["self-forcing"])
    warning = (
        f"{stored.name} is taken for LongLive's, but Self-Forcing's trainer saves the same keys; "
        "if it is Self-Forcing's, add ':generator_ema' to the path, or name the recipe."
    )
    return StoredRecipe(RECIPES["longlive"], warning if is_ambiguous else None)


def check_streamable(config: Mapping[str, Any]) -> None:
    if "vace_layers" in config or config["in_channels"] != config["out_channels"]:
        raise UnsupportedError(
            "This model takes conditions for the whole clip at once, so it cannot work block by block; "
            "use a text-to-video or 5B model, either of which may be given the first frame."
        )


def _parse(text: str | bytes, file: Path) -> Recipe:
    try:
        content = json.loads(text)
        if (version := content.pop("format")) != _FORMAT:
            raise UnsupportedError(f"{str(file)!r} has a recipe of format {version!r}; upgrade wan-sp.")
        return Recipe(**content)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"The recipe in {str(file)!r} cannot be read ({error}); restore the file, or name a recipe."
        ) from error
