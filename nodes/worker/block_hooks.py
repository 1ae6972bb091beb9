"""Install all of a worker's hooks on a model's blocks, in the order in which they run."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from wan_sp.nodes.families import family_of
from wan_sp.nodes.worker.block_methods import hook_other_methods
from wan_sp.nodes.worker.split.layers import end_block, split_block_input
from wan_sp.weights.placement import WeightPlacement


def install_block_hooks(
    model: nn.Module,
    check_cancelled: Callable[[], None] | None = None,
    weights: WeightPlacement | None = None,
) -> None:
    """Have each block look for Cancel, take its weights and split its tokens, and then give the weights up.

    Without `weights`, the model must hold its own.
    """
    family = family_of(model)
    for index, block in enumerate(family.blocks(model)):
        if check_cancelled:
            block.register_forward_pre_hook(torch.compiler.disable(lambda *_: check_cancelled()))
        if weights:
            block.register_forward_pre_hook(partial(weights.before_block, index))
            late = family.layer_after_exchange(block)
            late.register_forward_pre_hook(partial(weights.after_exchange, index))
            block.register_forward_hook(partial(weights.after_block, index), always_call=True)
        block.register_forward_pre_hook(partial(split_block_input, family.joined_text), with_kwargs=True)
        block.register_forward_hook(end_block)
        hook_other_methods(block)
