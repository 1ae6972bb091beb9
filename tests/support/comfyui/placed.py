"""The weights of ComfyUI's model under a placement, without a worker around them."""

from functools import partial

from wan_sp.nodes.families import blocks_of
from wan_sp.nodes.worker.weights.placement import PlacedWeights
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.memory import DeviceMemory


def placed(patcher, memory=None):
    """`PlacedWeights` for a Wan model, with the hooks that a worker gives its blocks."""
    weights = PlacedWeights(patcher, memory or DeviceMemory(CPU))
    for index, block in enumerate(blocks_of(patcher.model.diffusion_model)):
        block.register_forward_pre_hook(partial(weights.before_block, index))
        block.cross_attn.register_forward_pre_hook(partial(weights.after_exchange, index))
        block.register_forward_hook(partial(weights.after_block, index), always_call=True)
    return weights
