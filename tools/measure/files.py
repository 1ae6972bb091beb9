"""What is tested: a few blocks with random weights, as the files that users have. And stock's results."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from safetensors.torch import save_file
from torch import Tensor

from wan_sp.models.catalog import SIZES
from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.models.patching import stays_in_fp32
from wan_sp.models.registry import is_in_block
from wan_sp.models.video_size import latent_frames
from wan_sp.ops.fused import FP8
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.measure.case import random_model

BLOCKS = 3
"""The fewest with which `shard` and `offload` use a slot twice."""
REPEATS = 3

_LORA_RANK = 16
_BYTES_FOR_14B = 10 * GIB
"""The GPU memory that each rank needs at the width of 14B. Stock needs as much again."""
ABSENT = dict.fromkeys(("tokenizer", "text_encoder", "vae"))


class SubjectSize(NamedTuple):
    """The sizes of the model and the video. The video's patches divide among no usual number of ranks."""

    name: str
    transformer: Mapping[str, Any]
    vae: Mapping[str, Any]
    width: int
    height: int
    frames: int
    text_tokens: int

    @classmethod
    def on(cls, devices: tuple[torch.device, ...]) -> "SubjectSize":
        if devices[0].type == "cpu":
            config = {"num_attention_heads": 3, "ffn_dim": 64, "text_dim": 32, "freq_dim": 32}
            return cls("a miniature", config, {"base_dim": 4, "num_res_blocks": 1}, 80, 48, 9, 8)
        memory = {x: torch.cuda.get_device_properties(x).total_memory for x in devices}
        name = "14B" if all(memory[x] >= _BYTES_FOR_14B * (1 + devices.count(x)) for x in devices) else "1.3B"
        return cls.of_wan(name)

    @classmethod
    def of_wan(cls, name: str) -> "SubjectSize":
        config = skeleton(WanTransformer3DModel, {**SIZES[name].config, "num_layers": BLOCKS}).config
        widths = {key: config[key] for key in ("num_attention_heads", "ffn_dim")}
        return cls(f"the width of Wan {name}", widths, {}, 848, 464, 33, 512)

    @property
    def latents(self) -> tuple[int, int, int]:
        return latent_frames(self.frames), self.height // 8, self.width // 8


class Timed(NamedTuple):
    result: Tensor
    seconds: float


def timed(work: Callable[[], Tensor], device: torch.device, repeats: int = REPEATS) -> Timed:
    """Run `work` once to warm up, then return its result and median time. On CPUs it is timed only once."""
    work()
    seconds = []
    for _ in range(repeats if device.type == "cuda" else 1):
        _finish(device)
        start = time.perf_counter()
        result = work()
        _finish(device)
        seconds.append(time.perf_counter() - start)
    return Timed(result, statistics.median(seconds))


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@cache
def noise(*shape: int) -> Tensor:
    """Return seeded noise. It is cached, so that making it is not timed."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def step(pipe: Any, size: SubjectSize, device: torch.device) -> Tensor:
    """Run one guided step of denoising."""
    prompt, negative = noise(2, 1, size.text_tokens, pipe.transformer.config.text_dim).to(device)
    pipe.set_progress_bar_config(disable=True)
    video = {"width": size.width, "height": size.height, "num_frames": size.frames}
    options = {"latents": noise(1, 16, *size.latents), "num_inference_steps": 1, "guidance_scale": 2.0}
    texts = {"prompt_embeds": prompt, "negative_prompt_embeds": negative}
    return pipe(**video, **options, **texts, output_type="latent").frames.cpu()


def stock_model(config: Mapping[str, Any], weights: Mapping[str, Tensor], dtype: torch.dtype) -> Any:
    """Build the stock model from these weights, in the dtypes in which diffusers would load it."""
    model = skeleton(WanTransformer3DModel, config)
    cast = {name: x.to(torch.float32 if stays_in_fp32(model, name) else dtype) for name, x in weights.items()}
    model.load_state_dict(cast, assign=True)
    return model.eval()


def quantized(weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a weight in fp8, and its scale. They are computed on `device`, and returned on the host."""
    weight = weight.to(device).float()
    scale = weight.abs().max() / torch.finfo(FP8).max
    return (weight / scale).to(FP8).cpu(), scale.cpu()


def lora_factors(weights: Mapping[str, Tensor], rank: int) -> dict[str, Tensor]:
    """Return a LoRA that changes each of these weights by about a tenth."""
    lora = {}
    for name, (rows, columns) in ((name, x.shape) for name, x in weights.items()):
        lora[name.replace("weight", "lora_A.weight")] = (noise(rank, columns) / columns**0.5).bfloat16()
        lora[name.replace("weight", "lora_B.weight")] = (noise(rows, rank) / 40).bfloat16()
    return lora


class Subject:
    """The model's files and stock's results. Each is made at first use, so a failure is that check's."""

    def __init__(self, devices: tuple[torch.device, ...], folder: Path) -> None:
        self.devices, self.device, self.size = devices, devices[0], SubjectSize.on(devices)
        self.config = {**self.size.transformer, "num_layers": BLOCKS}
        self.folder = folder
        self._stock: dict[tuple[bool, torch.dtype], Timed] = {}

    @cached_property
    def has_bf16(self) -> bool:
        return all(x.type == "cpu" or torch.cuda.get_device_capability(x) >= (8, 0) for x in self.devices)

    @property
    def obstacle_to_cfg_parallel(self) -> str | None:
        return "the number of ranks is odd" if len(self.devices) % 2 else None

    @cached_property
    def pipeline_folder(self) -> Path:
        """A saved pipeline that holds only the scheduler."""
        stock_pipeline(None).save_pretrained(self.folder / "pipeline")
        return self.folder / "pipeline"

    @cached_property
    def bf16_file(self) -> Path:
        save_file(self._weights, path := self.folder / "bf16.safetensors")
        return path

    @cached_property
    def fp8_file(self) -> Path:
        tensors = dict(self._weights)
        for name in self._linear_weights:
            tensors[name], tensors[f"{name}_scale"] = quantized(tensors[name], self.device)
        save_file(tensors, path := self.folder / "fp8.safetensors")
        return path

    @cached_property
    def loras(self) -> list[dict[str, Tensor]]:
        linears = {name: self._weights[name] for name in self._linear_weights}
        return [lora_factors(linears, rank) for rank in (_LORA_RANK, _LORA_RANK + 1)]

    def stock(self, is_fp8: bool, dtype: torch.dtype) -> Timed:
        """Return stock's step on the bf16 file, or on the fp8 file dequantized and with the LoRAs merged."""
        if (is_fp8, dtype) not in self._stock:
            merged = {name: self._merged(name).to(dtype) for name in self._linear_weights if is_fp8}
            pipe = stock_pipeline(stock_model(self.config, self._weights | merged, dtype)).to(self.device)
            work = partial(step, pipe, self.size, self.device)
            self._stock[is_fp8, dtype] = (
                Timed(work(), 0.0) if dtype == torch.float32 else timed(work, self.device)
            )
        return self._stock[is_fp8, dtype]

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        model = random_model(WanTransformer3DModel, self.config, torch.float32, Group(self.device))
        state = {name: x.bfloat16().cpu() for name, x in model.state_dict().items()}
        return state | {name: (noise(len(x)) / 10).bfloat16() for name, x in state.items() if "bias" in name}

    @property
    def _linear_weights(self) -> list[str]:
        return [name for name, x in self._weights.items() if is_in_block(name) and x.ndim == 2]

    def _merged(self, name: str) -> Tensor:
        data, scale = (x.to(self.device) for x in quantized(self._weights[name], self.device))
        weight = data.float() * scale
        for lora in self.loras:
            down, up = (lora[name.replace("weight", f"lora_{x}.weight")].to(weight) for x in "AB")
            weight += up @ down
        return weight


def stock_pipeline(transformer: WanTransformer3DModel | None) -> WanPipeline:
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    return WanPipeline(**ABSENT, scheduler=scheduler, transformer=transformer)
