"""Run the VAE's 3D convolutions on a CPU through oneDNN, with each weight packed once for a whole clip.

Left to itself, torch lays a weight out again at each call, which on a thin band takes longer than the
convolution. It also takes a kernel that is three to four times slower for inputs that it judges small,
and it leaves out their width, so bands qualify. A GPU needs neither, and has no memory for the copies.
"""

import torch
from torch import Tensor, nn

from wan_sp.sp_backend.devices import holds_data
from wan_sp.sp_backend.torch_internals import (
    is_in_torch_dispatch_mode,
    onednn_convolution,
    pack_onednn_weight,
)

_NO_PADDING = (0, 0, 0)


def supports(x: Tensor) -> bool:
    is_plain = x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_plain and torch.backends.mkldnn.is_available() and holds_data(x)


class CpuConvolutions:
    def __init__(self) -> None:
        self._packed: dict[nn.Conv3d, Tensor] = {}

    def run(self, conv: nn.Conv3d, padded: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Convolve `padded`. `weight` is that of `conv`, or the slice of it for a clip's first frame."""
        geometry = _NO_PADDING, conv.stride, conv.dilation, conv.groups
        # A packed weight has no storage, which tools that count memory or FLOPs would look for.
        if weight is not conv.weight or is_in_torch_dispatch_mode():
            return torch.mkldnn_convolution(padded, weight, bias, *geometry)
        if conv not in self._packed:
            self._packed[conv] = pack_onednn_weight(weight, geometry, padded.shape)
        return onednn_convolution(padded, self._packed[conv], bias, geometry)
