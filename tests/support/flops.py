"""torch's FLOP counter, with the CPU kernels that it leaves out."""

import torch
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count, sdpa_flop_count

FORMULAS = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda query, key, value, *_, **__: (
        sdpa_flop_count(query, key, value)
    ),
    torch.ops.aten.mkldnn_convolution: lambda x, weight, *_, out_shape, **__: conv_flop_count(
        x, weight, out_shape
    ),
}


def count_flops(work):
    with FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
        work()
    return counter.get_total_flops()
