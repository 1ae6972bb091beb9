"""Count how much of a forward's arithmetic is split over the ranks, and how much each of them repeats."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from wan_sp.sp_backend.sharded.tensor import is_split

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Work:
    """The multiplications in linear layers, attention and convolutions. All ranks count the same."""

    def __init__(self) -> None:
        self._split = self._total = 0

    @property
    def split_share(self) -> float:
        return self._split / max(self._total, 1)

    def add(self, result: object, per_value: int) -> None:
        """Count an operator that took this many multiplications for each value of its result."""
        count = result.numel() * per_value if isinstance(result, Tensor) else 0
        self._total += count
        self._split += count * is_split(result)

    @contextmanager
    def counting_convolutions(self, model: nn.Module) -> Iterator[None]:
        def count(layer: Any, args: Any, result: Tensor) -> None:
            self.add(result, layer.weight.numel() // layer.out_channels)

        with ExitStack() as hooks:
            for layer in (x for x in model.modules() if isinstance(x, _CONVOLUTIONS)):
                hooks.enter_context(layer.register_forward_hook(count))
            yield
