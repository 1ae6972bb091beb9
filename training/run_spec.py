"""A training config, checked against its model and its data set, with the model's defaults filled in."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKLWan, WanTransformer3DModel
from tqdm import tqdm

from wan_sp.models.catalog import ModelDefaults
from wan_sp.models.limits import check_latents
from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.models.loading.digests import Description, describe_weights
from wan_sp.models.loading.folders import read_index
from wan_sp.models.loading.key_mapping import EXPERTS
from wan_sp.models.registry import TASKS
from wan_sp.models.source import Source, find_sources
from wan_sp.models.video_size import latent_frames
from wan_sp.pipelines.causal.recipes import Recipe, check_streamable
from wan_sp.pipelines.generate import TEXT_TOKENS, download
from wan_sp.sp_backend.errors import InputError, UnsupportedError
from wan_sp.training.config import TrainingConfig
from wan_sp.training.data.buckets import Size, bucket_sizes, nearest_size
from wan_sp.training.data.captions import Clip, list_clips
from wan_sp.training.data.clips import ClipSpec
from wan_sp.training.initial_lora import InitialLora, with_expert_of_lora
from wan_sp.training.loss import Objective
from wan_sp.weights.files import read_json

_RATES = {"lora": 1e-4, "full": 1e-5}


@dataclass(frozen=True)
class RunSpec:
    config: TrainingConfig
    folder: Path
    """The model's folder."""
    sources: dict[str, Source]
    """The sources of the VAE and of each expert."""
    expert: str
    """The name of the one that is trained."""
    clip_spec: ClipSpec
    sizes: list[Size]
    """Those that a clip may be given. Without buckets there is one."""
    initial_lora: InitialLora | None
    objective: Objective
    boundary: float | None
    clips: list[Clip]
    problems: list[str]
    """What is wrong with the captions. The clips have not been read yet."""
    has_condition: bool
    """Whether the first frame comes in channels of its own, as for the 14B image-to-video models."""
    sees_image: bool
    """Whether it comes through an image encoder too."""

    @classmethod
    def of(cls, config: TrainingConfig) -> "RunSpec":
        _check_init_lora_is_kept(config)
        config = with_expert_of_lora(config)
        expert = EXPERTS[config.expert == "low"]
        files = {expert: config.transformer} if config.transformer else {}
        defaults = ModelDefaults.read(config.model, files)
        config = _completed(config, defaults)
        initial_lora = _initial_lora(config, defaults, expert)
        config = _with_rank(config, initial_lora)
        height, width = defaults.size(config.height, config.width, None)
        clip_spec = ClipSpec(height, width, defaults.length(config.frames, 0), config.fps or defaults.fps)
        defaults.check_limits(clip_spec.frames, height, width, config.sample_steps)
        sizes = [Size(height, width)]
        if config.buckets:
            longest = defaults.transformer.get("rope_max_seq_len", 1024) * defaults.size_multiple
            sizes = bucket_sizes(sizes[0], defaults.size_multiple, longest)
        if config.causal:
            check_latents(defaults.transformer, (2 * latent_frames(clip_spec.frames), 2, 2))
        if config.sample_image and config.task != "i2v":
            raise InputError("sample_image has no effect unless task = 'i2v'; set that, or remove it.")
        clips, problems = list_clips(config.data, [config.output, cache_folder(config)])
        if not config.causal and (timed := next((x for x in clips if len(x.captions) > 1), None)):
            raise InputError(
                f"{str(timed.file)!r} has several captions in time; set causal = true, or keep one."
            )

        folder = Path(download(config.model, files)).absolute()
        index = read_index(folder, files)
        model_classes = dict.fromkeys(defaults.experts, defaults.model_cls) | {"vae": AutoencoderKLWan}
        boundary = index.get("boundary_ratio") if config.expert else None
        scheduler = read_json(folder / "scheduler" / "scheduler_config.json")
        has_condition = 0 not in defaults.images
        objective = Objective(
            shift=config.shift or scheduler.get("flow_shift") or scheduler.get("shift") or 1.0,
            levels=(0.0, 1.0)
            if boundary is None
            else (boundary, 1.0)
            if config.expert == "high"
            else (0.0, boundary),
            gives_first=config.task == "i2v" and not has_condition,
            block_frames=config.block_frames,
        )
        _check_it_can_learn(config, clip_spec, objective)
        sources, sees_image = (
            find_sources(folder, index, files, model_classes),
            bool(defaults.transformer.get("image_dim")),
        )
        return cls(
            config,
            folder,
            sources,
            expert,
            clip_spec,
            sizes,
            initial_lora,
            objective,
            boundary,
            clips,
            problems,
            has_condition,
            sees_image,
        )

    def fitted(self, aspect: float) -> ClipSpec:
        """Return how to read a clip whose width over height is `aspect`."""
        height, width = nearest_size(self.sizes, aspect)
        return self.clip_spec._replace(height=height, width=width)

    @property
    def recipe(self) -> Recipe | None:
        """The recipe that runs a block-causal result, showing a block no more frames than training did."""
        if not (block := self.objective.block_frames):
            return None
        frames = -(-latent_frames(self.clip_spec.frames) // block) * block
        sink = block if frames > 2 * block else 0
        return Recipe(block, frames - sink, sink)

    @cached_property
    def weights(self) -> dict[str, Description]:
        """The names and digests of the base transformer, and of the models that encode the data."""
        encoders = ["vae", "text_encoder", "tokenizer", *["image_encoder"] * self.sees_image]
        paths = {self.expert: self.sources[self.expert].path} | {x: self.folder / x for x in encoders}
        shown = tqdm(paths.items(), desc="Hashing the model", unit="part", delay=1.0, leave=False)
        described = {part: describe_weights(path) for part, path in shown}
        own = Path(self.config.model).name
        # A folder of the model is named after the model, so that another model is no replaced file.
        return {
            part: x | {"name": f"{own}/{part}"} if paths[part] == self.folder / part else x
            for part, x in described.items()
        }

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that shape the loss curve, as JSON values."""
        names = (
            "method lora_rank lora_alpha expert task causal block_frames text_tokens batch_size accumulation"
        )
        names += (
            " learning_rate schedule warmup_steps weight_decay max_grad_norm caption_dropout seed precision"
        )
        listing = json.dumps([(clip.file.name, clip.captions) for clip in self.clips])
        return {
            **{name: getattr(self.config, name) for name in names.split()},
            **self.clip_spec._asdict(),
            "buckets": self.config.buckets,
            "init_lora": self.initial_lora and self.initial_lora.digest,
            "skips_single_frames": True,
            "model": Path(self.config.transformer or self.config.model).name,
            "shift": self.objective.shift,
            "steps": self.config.steps if self.config.schedule == "cosine" else None,
            "data": hashlib.sha256(listing.encode()).hexdigest()[:12],
        }


def cache_folder(config: TrainingConfig) -> Path:
    return config.cache or config.output / "cache"


def _check_init_lora_is_kept(config: TrainingConfig) -> None:
    if not config.init_lora:
        return
    path, output = config.init_lora.resolve(), config.output.resolve()
    if path in (output, output / "lora.safetensors") or path.is_relative_to(output / "checkpoints"):
        raise InputError(
            "init_lora is among the files that this run replaces; choose another output, or to go on with "
            "the same run, remove init_lora, set lora_rank and lora_alpha to its own, and raise steps."
        )


def _initial_lora(config: TrainingConfig, defaults: ModelDefaults, expert: str) -> InitialLora | None:
    if not config.init_lora:
        return None
    model = skeleton(defaults.model_cls, defaults.transformer)
    return InitialLora.read(config.init_lora, {name: x.shape for name, x in model.named_parameters()}, expert)


def _with_rank(config: TrainingConfig, initial: InitialLora | None) -> TrainingConfig:
    """Fill in the LoRA's rank and alpha."""
    if not initial:
        return replace(config, lora_alpha=config.lora_alpha or config.lora_rank)
    if config.lora_rank not in (0, initial.rank):
        raise InputError(
            f"init_lora has rank {initial.rank}, so lora_rank cannot be {config.lora_rank}; remove lora_rank."
        )
    return replace(config, lora_rank=initial.rank, lora_alpha=config.lora_alpha or initial.alpha)


def _check_it_can_learn(config: TrainingConfig, clip_spec: ClipSpec, objective: Objective) -> None:
    """Refuse settings under which any data would teach nothing. `survey` refuses data that would not."""
    if not config.learning_rate:
        why = "learning_rate is 0; raise it, or remove it"
    elif objective.gives_first and clip_spec.frames == 1:
        why = "with task = 'i2v' the first frame is given, and frames is 1; raise frames, or set task = 't2v'"
    elif objective.levels[0] >= objective.levels[1]:
        why = f"the model's boundary_ratio leaves expert = {config.expert!r} no noise levels; train the other"
    else:
        return
    raise InputError(f"This run can learn nothing: {why}.")


def _completed(config: TrainingConfig, defaults: ModelDefaults) -> TrainingConfig:
    if defaults.model_cls is not WanTransformer3DModel or defaults.images == (2,):
        what = (
            "first and last frames"
            if defaults.model_cls is WanTransformer3DModel
            else TASKS[defaults.model_cls]
        )
        raise UnsupportedError(
            f"A model for {what} cannot be trained here; use a text- or image-to-video one."
        )
    has_experts = "transformer_2" in defaults.experts
    if has_experts and (config.expert is None or EXPERTS[config.expert == "low"] not in defaults.experts):
        raise InputError("This model has an expert for each end of the noise; set expert to 'high' or 'low'.")
    if config.expert and not has_experts:
        raise InputError("This model has only one transformer; remove expert.")
    if config.causal:
        check_streamable(defaults.transformer)
        if has_experts:
            raise UnsupportedError(
                "causal = true needs a model with one transformer; use the 1.3B, 5B or 14B."
            )
    tasks = ["t2v"] * (0 in defaults.images) + ["i2v"] * (1 in defaults.images or config.causal)
    if (config.task or tasks[0]) not in tasks:
        raise InputError(
            f"This model is not made for task = {config.task!r}; use {tasks[0]!r}, or another model."
        )
    if defaults.transformer.get("image_dim") and config.text_tokens != TEXT_TOKENS:
        raise InputError(f"This model takes exactly {TEXT_TOKENS} tokens of text; remove text_tokens.")
    return replace(
        config,
        task=config.task or tasks[0],
        block_frames=config.block_frames or (Recipe().block_frames if config.causal else None),
        learning_rate=_RATES[config.method] if config.learning_rate is None else config.learning_rate,
    )
