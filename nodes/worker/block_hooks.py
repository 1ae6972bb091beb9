"""Install all of a worker's hooks on a model's blocks, in the order in which they run."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import nn

from wan_sp.nodes.families import family_of
from wan_sp.nodes.worker.block_methods import hook_other_methods
from wan_sp.nodes.worker.split.layers import end_block, split_block_input


class BlockWeights(Protocol):
    """Gives each block its weights for the length of its forward. A block is known by its index."""

    def before_block(self, index: int) -> None: ...

    def after_exchange(self, index: int) -> None: ...

    def after_block(self, index: int) -> None: ...


def install_block_hooks(
    model: nn.Module, check_cancelled: Callable[[], None] | None = None, weights: BlockWeights | None = None
) -> None:
    """Have each block look for Cancel, take its weights and split its tokens, and then give the weights up.

    Without `weights`, the model must hold its own.
    """
    family = family_of(model)
    for index, block in enumerate(family.blocks(model)):
        if check_cancelled:
            block.register_forward_pre_hook(_hook(check_cancelled))
        if weights:
            block.register_forward_pre_hook(_hook(weights.before_block, index))
            late = next((getattr(block, x) for x in family.after_exchange if hasattr(block, x)), block)
            late.register_forward_pre_hook(_hook(weights.after_exchange, index))
            block.register_forward_hook(_hook(weights.after_block, index), always_call=True)
        block.register_forward_pre_hook(partial(split_block_input, family.joined_text), with_kwargs=True)
        block.register_forward_hook(end_block)
        hook_other_methods(block)


def _hook(action: Callable[..., None], *arguments: int) -> Callable[..., None]:
    """Return a hook that calls `action`, and that torch.compile leaves out of its graph."""

    @torch.compiler.disable
    def hook(*_: object) -> None:
        action(*arguments)

    return hook
