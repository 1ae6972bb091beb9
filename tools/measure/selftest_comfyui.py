"""Check the ComfyUI nodes: one sampling step on all the ranks, beside stock ComfyUI's on one device."""

import importlib
import json
import sys
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from wan_sp.nodes.host.settings import Settings
from wan_sp.nodes.worker.start import import_comfyui
from wan_sp.ops.fused import FP8
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.pool.pool import Pool
from wan_sp.tools.measure import specimens
from wan_sp.tools.measure.delays import delayed
from wan_sp.tools.measure.files import Subject, Timed, lora_factors, noise, quantized, timed
from wan_sp.tools.measure.selftest import Check, Finding, relative_error
from wan_sp.tools.measure.specimens import Specimen

_MARK = "comfy/model_patcher.py"
_FP32_TOLERANCE = 1e-4


def find_comfyui(given: Path | None) -> Path | None:
    """Return ComfyUI's folder: the given one, or else the one that we are run from or installed in."""
    if given and not (given / _MARK).is_file():
        raise InputError(f"{given} is not ComfyUI's folder; give --comfyui the one that holds main.py.")
    clones = Path(sys.argv[0]).absolute(), Path(__file__).parents[2]  # The second has no link in its path.
    around = (clone.parent.parent for clone in clones)
    folders = (given, Path(), Path("ComfyUI"), *around, *map(Path, sys.path))
    return next((x.absolute() for x in folders if x and (x / _MARK).is_file()), None)


def start_comfyui(folder: Path | None, device: torch.device) -> str | None:
    """Import ComfyUI, as workers that start afterwards will. Return why that cannot be done, or None."""
    if folder is None:
        return "no ComfyUI was found; name its folder with --comfyui"
    sys.path.insert(0, str(folder))
    try:
        import_comfyui(None, device)
    except ImportError as error:
        return f"this is not ComfyUI's Python ({error})"
    return None


def checks(subject: Subject) -> Iterator[Check]:
    of_step = partial(_step, _Models(subject, specimens.wan(subject.size)))
    yield Check("ComfyUI", of_step)
    yield Check(
        "ComfyUI, CFG parallel",
        partial(of_step, guidance=2.0, cfg_parallel="on"),
        subject.obstacle_to_cfg_parallel,
    )
    for placement in ("replicate", "shard", "offload"):
        run = partial(of_step, is_fp8=True, weight_placement=placement)
        yield Check(f"ComfyUI, {placement}, scaled fp8, a LoRA", run)
    for specimen in specimens.other_families(subject.size):
        run = partial(_step_of_another_family, specimen)
        yield Check(f"ComfyUI, {specimen.name}, shard", run)


def _step_of_another_family(specimen: Specimen, subject: Subject, pool: Pool) -> Finding:
    """These hardly fit one GPU, so their weights are sharded. Each model's are freed after its check."""
    return _step(_Models(subject, specimen), subject, pool, weight_placement="shard")


def _step(
    models: "_Models",
    subject: Subject,
    pool: Pool,
    is_fp8: bool = False,
    guidance: float = 1.0,
    **options: Any,
) -> Finding:
    """Check one step, in the dtype that ComfyUI chooses. It may be twice as far from fp32 as stock's is."""
    from wan_sp.nodes.host.model import parallelize

    exact, stock = models.stock(is_fp8, guidance)
    settings = Settings(devices=",".join(map(str, subject.devices)), **options)
    work = partial(models.step, parallelize(models.load(is_fp8), settings), guidance)
    try:
        work()  # The workers import ComfyUI, which must not happen among the delays.
        with delayed(pool):
            first = work()
        ours = timed(work, subject.device)
    finally:
        models.compat.unload_all()
    allowed = max(2 * relative_error([stock.result], exact), _FP32_TOLERANCE)
    return Finding(relative_error([first, ours.result], exact), allowed, ours.seconds, stock.seconds)


class _Models:
    """One of ComfyUI's models, as files, and stock's results. Each is made at first use."""

    def __init__(self, subject: Subject, specimen: Specimen) -> None:
        self.compat = importlib.import_module("wan_sp.nodes.comfy.compat")
        self._subject, self._specimen = subject, specimen
        self._stock: dict[tuple[bool, float], tuple[Tensor, Timed]] = {}

    def load(self, is_fp8: bool) -> Any:
        """Load it with the stock loaders: the bf16 file, or the fp8 file with a LoRA."""
        if not is_fp8:
            return self.compat.load_stock(self._bf16_file, {})
        lora = lora_factors({f"diffusion_model.{name}": self._weights[name] for name in self._linears}, 16)
        return self.compat.load_stock(self._fp8_file, lora)

    def step(self, patcher: Any, guidance: float) -> Tensor:
        specimen = self._specimen
        texts = noise(2, 1, self._subject.size.text_tokens, specimen.text_width)
        noises = [noise(*shape) for shape in specimen.latents]
        return self.compat.sample_one_step(patcher, noises, texts, specimen.conditioning, guidance).cpu()

    def stock(self, is_fp8: bool, guidance: float) -> tuple[Tensor, Timed]:
        """Return stock's step in fp32, and in the dtype that it chooses."""
        if (is_fp8, guidance) not in self._stock:
            usual = timed(partial(self.step, self.load(is_fp8), guidance), self._subject.device)
            self.compat.unload_all()
            in_fp32 = self.load(is_fp8)
            in_fp32.set_model_compute_dtype(torch.float32)  # This also turns the fp8 matmul off.
            self._stock[is_fp8, guidance] = self.step(in_fp32, guidance), usual
            self.compat.unload_all()
        return self._stock[is_fp8, guidance]

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(0)
        shapes = self.compat.shapes_of(self._specimen.network, self._specimen.config)

        def random(name: str, shape: torch.Size) -> Tensor:
            x, is_weight = torch.randn(shape, generator=generator), name.endswith("weight")
            return x / x[0].numel() ** 0.5 if is_weight and x.ndim > 1 else x / 10 + is_weight

        return {name: random(name, shape).bfloat16() for name, shape in shapes.items()}

    @property
    def _linears(self) -> list[str]:
        return [name for name, x in self._weights.items() if name.startswith("blocks.") and x.ndim == 2]

    @cached_property
    def _bf16_file(self) -> Path:
        specimen = self._specimen
        header = {"config": json.dumps({"transformer": specimen.config})} if specimen.has_header else None
        save_file(self._weights, path := self._subject.folder / f"{specimen.name}.safetensors", header)
        return path

    @cached_property
    def _fp8_file(self) -> Path:
        tensors = dict(self._weights)
        form = json.dumps({"format": str(FP8).removeprefix("torch.")}).encode()
        for name in self._linears:
            tensors[name], tensors[f"{name}_scale"] = quantized(tensors[name], self._subject.device)
            tensors[name.replace("weight", "comfy_quant")] = torch.tensor(list(form), dtype=torch.uint8)
        save_file(tensors, path := self._subject.folder / "comfyui_fp8.safetensors")
        return path
