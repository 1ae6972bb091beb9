"""The stages of `wan-sp generate`: encode the prompt, load the models, denoise, and decode."""

import gc
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
import transformers
from diffusers import AutoencoderKLWan, DiffusionPipeline, WanPipeline
from torch import Tensor
from transformers import AutoTokenizer, UMT5EncoderModel

from wan_sp.models.catalog import ModelDefaults
from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.models.loading.lora_sources import read_lora
from wan_sp.models.vae.latents import denormalize
from wan_sp.models.vae.parallelize import stream_decode
from wan_sp.pipelines import wan
from wan_sp.pipelines.causal.pipeline import WanSPCausalPipeline
from wan_sp.pipelines.options import Options
from wan_sp.pipelines.text_length import warn_if_cut
from wan_sp.sp_backend.errors import InputError, WanSPError

TEXT_TOKENS = 512
_PIPELINES: dict[str, Any] = {
    "t2v": wan.WanSPPipeline,
    "i2v": wan.WanSPImageToVideoPipeline,
    "v2v": wan.WanSPVideoToVideoPipeline,
    "vace": wan.WanSPVACEPipeline,
    "animate": wan.WanSPAnimatePipeline,
    "causal": WanSPCausalPipeline,
}


def download(model: str, files: Mapping[str, Path]) -> str:
    """Return a model's folder. A hub id is fetched first, without the parts that `files` replace."""
    return model if Path(model).is_dir() else str(DiffusionPipeline.download(model, **files))


@torch.no_grad()
def encode_prompts(
    model: str,
    prompts: Collection[str],
    device: torch.device,
    dtype: torch.dtype,
    tokens: int = TEXT_TOKENS,
    *,
    warn: bool = False,
) -> Iterator[Tensor]:
    """Yield each prompt's embedding, then free the text encoder before the transformer is loaded.

    With `warn`, prompts that are cut to `tokens` get a warning.
    """
    with quiet_loading():
        text_encoder = UMT5EncoderModel.from_pretrained(Path(model, "text_encoder"), dtype=dtype)
        tokenizer = AutoTokenizer.from_pretrained(Path(model, "tokenizer"))
    if warn:
        warn_if_cut(tokenizer, prompts, tokens)
    pipe = WanPipeline(tokenizer, text_encoder, vae=None, scheduler=None).to(device)
    for prompt in prompts:
        yield pipe.encode_prompt(prompt, do_classifier_free_guidance=False, max_sequence_length=tokens)[0]
    del pipe, text_encoder
    gc.collect()
    torch.cuda.empty_cache()


def load_pipeline(
    model: str, files: Mapping[str, Path], task: str, options: Options, dtype: torch.dtype
) -> Any:
    """Load all but the text encoder. As Wan's authors advise, the VAE and image encoder stay in fp32."""
    dtypes = {"default": dtype, "vae": torch.float32, "image_encoder": torch.float32}
    with quiet_loading():
        return _PIPELINES[task].from_pretrained(
            model, dtype=dtypes, text_encoder=None, tokenizer=None, **files, **vars(options)
        )


class Lora(NamedTuple):
    file: Path
    strength: float
    expert: str


def experts_for(lora: Path, defaults: ModelDefaults) -> Sequence[str]:
    """Return the experts that `--lora` goes to: the one that the file is for, or else all."""
    own = read_lora(lora, {}).only_expert
    return [own] if own and own in defaults.experts else defaults.experts


def check_loras(loras: Sequence[Lora], defaults: ModelDefaults) -> None:
    """Check that the LoRAs fit the model, before it is loaded."""
    shapes = {
        name: x.shape for name, x in skeleton(defaults.model_cls, defaults.transformer).named_parameters()
    }
    for file, _, expert in loras:
        if expert not in defaults.experts:
            raise InputError(f"This model has one expert, so {str(file)!r} has no target; use --lora.")
        lora = read_lora(file, {})
        if "transformer_2" in defaults.experts:
            lora.check_expert(expert, "give it with --lora, which finds its expert")
        lora.under(expert).match(shapes)


def apply_loras(pipe: Any, loras: Sequence[Lora]) -> None:
    names = [f"lora_{index}" for index in range(len(loras))]
    for name, lora in zip(names, loras, strict=True):
        pipe.set_adapters([])  # Or loading would warn that it turns the last one off.
        pipe.load_lora_weights(lora.file, name, load_into_transformer_2=lora.expert == "transformer_2")
    pipe.set_adapters(names, [lora.strength for lora in loras])


def denoise(pipe: Any, **arguments: Any) -> Iterator[np.ndarray]:
    """Denoise, and return frames that are decoded as they are read. A causal pipeline denoises then too."""
    if isinstance(pipe, WanSPCausalPipeline):
        pipe.set_progress_bar_config(disable=True)
        return (as_pixels(_finite(frame)[None])[0] for frame in pipe.stream(**arguments, output_type="pt"))
    if isinstance(pipe, wan.WanSPAnimatePipeline):  # It decodes as it goes: each segment starts the next.
        video = _finite(pipe(**arguments, output_type="pt").frames[0])
        return (as_pixels(frame[None])[0] for frame in video)
    latents = _finite(pipe(**arguments, output_type="latent").frames)
    return decode(pipe.vae, latents[:, :, len(arguments.get("reference_images") or ()) :])


def _finite(x: Tensor) -> Tensor:
    if not x.isfinite().all():
        raise WanSPError("The model gave NaN or infinity; use bfloat16 or float32, or a lower guidance.")
    return x


def decode(vae: AutoencoderKLWan, latents: Tensor) -> Iterator[np.ndarray]:
    for chunk in stream_decode(vae, denormalize(vae, latents)):
        yield from as_pixels(chunk[0].transpose(0, 1) / 2 + 0.5)


def as_pixels(video: Tensor) -> np.ndarray:
    """(frames, 3, rows, columns) in 0..1 -> (frames, rows, columns, 3) in bytes"""
    return (video.float() * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Hide the libraries' progress bars for loading files."""
    noisy = [library.utils.logging for library in (diffusers, transformers)]
    noisy = [logging for logging in noisy if logging.is_progress_bar_enabled()]
    for logging in noisy:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        for logging in noisy:
            logging.enable_progress_bar()
