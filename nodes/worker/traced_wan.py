"""ComfyUI's Wan under the splitter, on fake tensors, for `wan-sp plan` to trace. ComfyUI must be imported."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy import stock
from wan_sp.nodes.families.family import is_linear
from wan_sp.nodes.protocol import SplitOptions
from wan_sp.nodes.worker.split import whole_input
from wan_sp.nodes.worker.split.splitter import Splitter
from wan_sp.sp_backend.attention.choice import Exchange, choose_exchange
from wan_sp.sp_backend.attention.vote import Kernels
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.patching import patch_attr

Product = Callable[[Tensor], Tensor]


class TracedWan:
    """Make and run it in a fake tensor mode."""

    def __init__(
        self, config: Mapping[str, Any], dtype: torch.dtype, products: Mapping[tuple[int, int], Product]
    ) -> None:
        """`products` take the place of the blocks' linear layers, by their input and output features."""
        self._model = stock.wan_model(config, dtype).requires_grad_(False)
        self.blocks = stock.wan_blocks(self._model)
        for block, _ in self.blocks:
            for name, layer in [(name, x) for name, x in block.named_modules() if is_linear(x)]:
                features = layer.in_features, layer.out_features
                block.set_submodule(name, _Linear(*features, products[features]))
        self._splitter = Splitter.standalone(self._model)

    def run(
        self,
        group: Group,
        kernels: Kernels,
        fp8_exchange: bool,
        latents: Tensor,
        timestep: Tensor,
        text: Tensor,
        image: Tensor | None = None,
    ) -> None:
        """Run one rank's forward. `kernels` are what a real rank would find by trials, which need values."""

        def choose(size: Any, group: Group, try_kernels: Callable[[], Kernels] | None) -> Exchange:
            return choose_exchange(size, group, (lambda: kernels) if try_kernels else None)

        options = SplitOptions(fp8_exchange=fp8_exchange, attention="native")
        with patch_attr(whole_input, "choose_exchange", choose):
            self._splitter.run(
                group, options, self._model, (latents, timestep, text), stock.wan_keywords(image)
            )


class _Linear(nn.Module):
    weight = None
    """Newer ComfyUI reads it before some calls, to see whether it is in int8."""

    def __init__(self, in_features: int, out_features: int, product: Product) -> None:
        super().__init__()
        self.in_features, self.out_features, self._product = in_features, out_features, product

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x)
