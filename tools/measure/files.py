"""Write a model with random weights as the files that users have: in 16 bits, in scaled fp8, and LoRAs."""

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from wan_sp.ops.fused import FP8
from wan_sp.tools.measure.case import noise

Tensors = dict[str, Tensor]


class ModelFiles:
    """A model's weights and files. Each is made at first use, so a failure is that of the variant."""

    def __init__(
        self,
        stem: Path,
        make_weights: Callable[[], Tensors],
        device: torch.device,
        header: dict[str, str] | None = None,
    ) -> None:
        """The files' paths begin with `stem`. Weights are quantized on `device`."""
        self._stem, self._make_weights, self._device, self._header = stem, make_weights, device, header

    @cached_property
    def weights(self) -> Tensors:
        return self._make_weights()

    @property
    def linears(self) -> Tensors:
        """The weights of the blocks' linear layers."""
        return {name: x for name, x in self.weights.items() if name.startswith("blocks.") and x.ndim == 2}

    @cached_property
    def plain(self) -> Path:
        return self._save("16-bit", self.weights)

    @cached_property
    def fp8(self) -> Path:
        return self._save("fp8", self.in_fp8(has_notes=False))

    @cached_property
    def comfyui_fp8(self) -> Path:
        return self._save("ComfyUI fp8", self.in_fp8(has_notes=True))

    def in_fp8(self, has_notes: bool) -> Tensors:
        """Return the tensors of a scaled-fp8 file. ComfyUI needs a note of each layer's format."""
        tensors = dict(self.weights)
        note = json.dumps({"format": str(FP8).removeprefix("torch.")}).encode()
        for name, x in self.linears.items():
            tensors[name], tensors[f"{name}_scale"] = quantized(x, self._device)
            if has_notes:
                tensors[name.replace("weight", "comfy_quant")] = torch.tensor(list(note), dtype=torch.uint8)
        return tensors

    def lora(self, rank: int, prefix: str = "") -> Tensors:
        return lora_for(self.linears, rank, prefix)

    def _save(self, form: str, tensors: Tensors) -> Path:
        path = Path(f"{self._stem} {form}.safetensors")
        save_file(tensors, path, self._header)
        return path


def random_weights(shapes: Mapping[str, torch.Size]) -> Tensors:
    """Return seeded bf16 weights of these shapes, with which a layer keeps its input's variance."""
    generator = torch.Generator().manual_seed(0)

    def random(name: str, shape: torch.Size) -> Tensor:
        x = torch.randn(shape, generator=generator)
        if name.endswith("weight") and x.ndim > 1:
            return x / x[0].numel() ** 0.5
        return x / 10 + name.endswith(("weight", "gamma"))

    return {name: random(name, shape).bfloat16() for name, shape in shapes.items()}


def quantized(weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a weight in fp8, and its scale. They are computed on `device`, and returned on the host."""
    weight = weight.to(device).float()
    scale = weight.abs().max() / torch.finfo(FP8).max
    return (weight / scale).to(FP8).cpu(), scale.cpu()


def lora_for(weights: Mapping[str, Tensor], rank: int, prefix: str = "") -> Tensors:
    """Return a LoRA that changes each of these linear layers' weights by about a tenth."""
    lora = {}
    for name, x in weights.items():
        (rows, columns), layer = x.shape, prefix + name.removesuffix(".weight")
        lora[f"{layer}.lora_A.weight"] = (noise(rank, columns) / columns**0.5).bfloat16()
        lora[f"{layer}.lora_B.weight"] = (noise(rows, rank) / 40).bfloat16()
    return lora
