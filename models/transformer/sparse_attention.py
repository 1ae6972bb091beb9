"""diffusers' sparse attention backends, whose results depend on which tokens are neighbours.

Such a kernel must get whole heads, with their tokens in the order that they have on one device.
"""

from typing import Any

from torch import Tensor

from wan_sp.models.attention_backends import backend_name
from wan_sp.sp_backend.attention.masks import AttentionKernel
from wan_sp.sp_backend.attention.token_order import TokenOrder, frame_permutation

_BACKENDS = ("comfy_kitchen_sol",)


def is_sparse(backend: Any) -> bool:
    """Whether a processor's attention backend, or else the default one, is sparse."""
    return backend_name(backend) in _BACKENDS


def attend_in_true_order(kernel: AttentionKernel, order: TokenOrder, *inputs: Tensor) -> Tensor:
    """Attend with queries, keys and values that each have all the tokens, in rank order."""
    by_frame = frame_permutation(order, order.rows, inputs[0].device)
    return by_frame.undo(kernel(*map(by_frame.apply, inputs)))
