"""The selftest's variants for the nodes: one sampling step on all the ranks, beside stock ComfyUI's on one.

Import this only once ComfyUI has been started.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wan_sp.nodes.comfy import stock
from wan_sp.nodes.comfy.attributes import PREFIX
from wan_sp.nodes.host.model import parallelize
from wan_sp.nodes.host.settings import Settings
from wan_sp.tools.measure import specimens
from wan_sp.tools.measure.case import noise
from wan_sp.tools.measure.delays import warming_up_delayed
from wan_sp.tools.measure.files import ModelFiles, Tensors, random_weights
from wan_sp.tools.measure.runner import Reference, Variant, Work, timed
from wan_sp.tools.measure.selftest import Selftest
from wan_sp.tools.measure.specimens import Specimen

_LORA_RANK = 16


def checks(selftest: Selftest) -> Iterator[Variant]:
    wan = _Model(selftest, specimens.wan(selftest.case))
    yield wan.check("ComfyUI")
    guided = wan.check("ComfyUI, CFG parallel", guidance=2.0, cfg_parallel="on")
    yield guided._replace(obstacle=selftest.obstacle_to_cfg_parallel)
    for placement in ("replicate", "shard", "offload"):
        yield wan.check(f"ComfyUI, {placement}, scaled fp8, a LoRA", is_fp8=True, weight_placement=placement)
    for specimen in specimens.other_families(selftest.case):  # These hardly fit one GPU.
        yield _Model(selftest, specimen).check(f"ComfyUI, {specimen.name}, shard", weight_placement="shard")


def _files_of(specimen: Specimen, folder: Path, device: torch.device) -> ModelFiles:
    def weights() -> Tensors:
        return random_weights(stock.shapes_of(specimen.network, specimen.config))

    header = {"config": json.dumps({"transformer": specimen.config})} if specimen.has_header else None
    return ModelFiles(folder / specimen.name, weights, device, header)


class _Model:
    """One of ComfyUI's models. It runs in the dtype that ComfyUI chooses."""

    def __init__(self, selftest: Selftest, specimen: Specimen) -> None:
        self._selftest, self._specimen = selftest, specimen
        self._files = _files_of(specimen, selftest.folder, selftest.device)
        self._references: dict[tuple[bool, float], Reference] = {}

    def check(self, name: str, is_fp8: bool = False, guidance: float = 1.0, **settings: Any) -> Variant:
        set_up = partial(self._on_ranks, is_fp8, guidance, **settings)
        return Variant(name, set_up, reference=partial(self._stock, is_fp8, guidance))

    @contextmanager
    def _on_ranks(self, is_fp8: bool, guidance: float, **settings: Any) -> Iterator[Work]:
        pool = self._selftest.pool
        model = parallelize(
            self._load(is_fp8), Settings(devices=",".join(map(str, pool.devices)), **settings)
        )
        step = partial(self._step, model, guidance)
        try:
            step()  # The workers import ComfyUI, which must not happen among the delays.
            yield warming_up_delayed(timed(step, self._selftest.device), pool)
        finally:
            stock.unload_all()

    def _stock(self, is_fp8: bool, guidance: float) -> Reference:
        if (is_fp8, guidance) not in self._references:
            device, repeats = self._selftest.device, self._selftest.repeats
            usual = Reference.of(timed(partial(self._step, self._load(is_fp8), guidance), device), repeats)
            stock.unload_all()
            exact = self._step(stock.in_fp32(self._load(is_fp8)), guidance)
            stock.unload_all()
            self._references[is_fp8, guidance] = usual.against(exact)
        return self._references[is_fp8, guidance]

    def _load(self, is_fp8: bool) -> Any:
        """Load it with the stock loaders: the bf16 file, or the fp8 file with a LoRA."""
        if is_fp8:
            return stock.load_stock(self._files.comfyui_fp8, self._files.lora(_LORA_RANK, f"{PREFIX}."))
        return stock.load_stock(self._files.plain, {})

    def _step(self, model: Any, guidance: float) -> Tensor:
        specimen = self._specimen
        texts = noise(2, 1, self._selftest.case.text_tokens, specimen.text_width)
        noises = [noise(*shape) for shape in specimen.latents]
        return stock.sample_one_step(model, noises, texts, specimen.conditioning, guidance).cpu()
