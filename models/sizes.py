"""The published Wan transformers, and the video that each was made for."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Size(NamedTuple):
    config: Mapping[str, Any]
    """Where it differs from the defaults of `WanTransformer3DModel`."""
    width: int
    height: int
    frames: int
    cell: int = 8
    """The pixels along the side of one latent."""
    timestep_per_token: bool = False
    experts: int = 1

    @property
    def vae(self) -> Mapping[str, Any]:
        """Where it differs from the defaults of `AutoencoderKLWan`."""
        return _VAE_2_2 if self.cell == _VAE_2_2["scale_factor_spatial"] else {}


_VAE_2_2 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
_VAE_2_2 |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
_FIVE_B = {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30, "in_channels": 48}

SIZES = {
    "1.3B": Size({"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}, 832, 480, 81),
    "5B": Size({**_FIVE_B, "out_channels": 48}, 1280, 704, 121, cell=16, timestep_per_token=True),
    "14B": Size({}, 1280, 720, 81),
    "A14B": Size({}, 1280, 720, 81, experts=2),
}
