"""The flags of `generate --causal`, and their checking before any model is loaded."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wan_sp.cli.arguments import whole_number
from wan_sp.models.video_size import video_frames
from wan_sp.sp_backend.errors import InputError

if TYPE_CHECKING:
    from wan_sp.models.catalog import ModelDefaults

_SIZES = ("block_frames", "window_frames", "sink_frames")
FLAGS = ("prompt_at", "recipe", *_SIZES)
_WITHOUT_FLAGS = ("shift", "is_distilled", "recaches")
"""The rest of a recipe, which a video's record holds as `recipe_sampling`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(recipe_sampling=None)
    add = parser.add_argument_group("long video (default: as the checkpoint was trained)").add_argument
    add("--causal", action="store_true", help="make it block by block, at any length, in bounded memory")
    add(
        "--prompt-at",
        nargs=2,
        action="append",
        metavar=("BLOCK", "TEXT"),
        help="another prompt from this block on; may be repeated",
    )
    add("--recipe", metavar="NAME", help="self-forcing, longlive, longlive-2 or plain")
    add("--block-frames", type=whole_number(1), metavar="N", help="latent frames that are denoised together")
    add(
        "--window-frames",
        type=whole_number(1),
        metavar="N",
        help="the latest latent frames that a block attends to, its own included",
    )
    add(
        "--sink-frames", type=whole_number(0), metavar="N", help="the first latent frames, always attended to"
    )


def read_stream(args: argparse.Namespace, defaults: "ModelDefaults") -> tuple[int, dict[str, Any]]:
    """Return the number of frames and the arguments of `stream`.

    Fills in the recipe's steps, guidance and sizes.
    """
    from wan_sp.media.images import read_image
    from wan_sp.pipelines.causal import recipes

    recipes.check_streamable(defaults.transformer)
    if args.cfg_parallel is True:
        raise InputError("With --causal both guidance passes share all ranks; leave --cfg-parallel out.")
    files = [file for file, _ in (*args.lora, *args.high_noise_lora, *args.low_noise_lora)]
    files.append(args.transformer or Path(args.model, defaults.experts[0]))
    found = filter(None, (recipes.recipe_of(file.expanduser(), defaults.transformer) for file in files))
    sizes = {name: getattr(args, name) for name in _SIZES}
    recipe = next(found, recipes.Recipe()) if args.recipe is None else recipes.named_recipe(args.recipe)
    recipe = recipe.changed(**sizes, num_inference_steps=args.steps, guidance_scale=args.guidance)
    args.steps, args.guidance = recipe.num_inference_steps, recipe.guidance_scale
    vars(args).update({name: getattr(recipe, name) for name in _SIZES})
    args.recipe_sampling = {name: x for name, x in vars(recipe).items() if name in _WITHOUT_FLAGS}
    if (recipe.shift or recipe.is_distilled) and (args.shift or args.solver):
        raise InputError(
            "This checkpoint's recipe has its own solver and shift; leave --solver and --shift out, "
            "or add --recipe plain."
        )
    if args.negative_prompt and not recipe.is_guided:
        raise InputError("--negative-prompt has no effect at a guidance of 1; drop it, or raise --guidance.")

    frames = args.frames or defaults.frames
    recipe.check_prompts([0, *later_prompts(args)], frames)
    image = read_image(args.image) if args.image else None
    height, width = defaults.size(args.height, args.width, image.size if image else None)
    defaults.check_limits(video_frames(recipe.block_frames), height, width, args.steps)
    request = {"image": image, "height": height, "width": width, "num_frames": frames}
    return frames, {**request, "recipe": args.recipe, **sizes}


def later_prompts(args: argparse.Namespace) -> dict[int, str]:
    """Return the prompts of `--prompt-at`, keyed by the block at which each starts."""
    by_block: dict[int, str] = {}
    for block, text in args.prompt_at or ():
        if not block.isdecimal():
            raise InputError(
                f"--prompt-at takes a block's number first, not {block!r}; try --prompt-at 8 TEXT."
            )
        if int(block) in (0, *by_block):
            raise InputError(
                f"Block {int(block)} has two prompts (--prompt is that of block 0); give it one."
            )
        by_block[int(block)] = text
    return by_block
