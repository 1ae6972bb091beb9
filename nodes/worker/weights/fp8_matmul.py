"""Choose which of the layers of a worker's model multiply in fp8."""

import logging
from collections.abc import Collection, Sequence

import torch

from wan_sp.models.layers.formats import Format, matmul_obstacle
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.comfy.weights import layers as comfy_layers
from wan_sp.nodes.common.weights.lazy_weight import LazyWeight
from wan_sp.nodes.common.weights.loading import paged_layers
from wan_sp.ops.fused import FP8
from wan_sp.sp_backend.group import Group
from wan_sp.weights.parts import ParamRef

logger = logging.getLogger(__name__)


class Fp8Matmul:
    """Switches the fp8 matmul of the layers whose weights allow one. They begin as stock would have them."""

    def __init__(self, patcher: Patcher, refs: Sequence[ParamRef], in_blocks: Collection[str]) -> None:
        is_dynamic = bool(paged_layers(patcher))
        self._in_blocks, self._in_stock = in_blocks, list[tuple[ParamRef, bool]]()
        self._wanted: bool | None = None
        for ref in refs:
            if (
                ref.leaf == "weight"
                and (is_on := comfy_layers.fp8_matmul_of(ref.layer, ref.source)) is not None
            ):
                # Under dynamic VRAM a layer goes by the file's dtype, whatever it is cast to.
                is_cast = isinstance(ref.source, LazyWeight) and ref.source.stored.dtype != FP8
                is_on &= not (is_dynamic and is_cast)
                comfy_layers.set_fp8_matmul(ref.layer, is_on)
                self._in_stock.append((ref, is_on))

    def set(self, wanted: bool | None, dtype: torch.dtype, group: Group) -> None:
        """Turn it on in the blocks, or off everywhere. None leaves it to ComfyUI."""
        if wanted == self._wanted:
            return
        self._wanted, obstacle = wanted, None
        if wanted:
            is_fp8 = any(ref.key in self._in_blocks for ref, _ in self._in_stock)
            obstacle = "no weight is fp8 (e4m3) that allows it"
            obstacle = matmul_obstacle(Format, group.device, dtype) if is_fp8 else obstacle
            if obstacle and group.is_leader:
                logger.warning("wan-sp: fp8_matmul is not used, since %s.", obstacle)
        for ref, in_stock in self._in_stock:
            is_asked_for = bool(wanted) and not obstacle and ref.key in self._in_blocks
            comfy_layers.set_fp8_matmul(ref.layer, is_asked_for or (in_stock and wanted is not False))
