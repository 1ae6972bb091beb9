"""ComfyUI's attention kernels, by the names that the settings give them."""

import importlib.util

from wan_sp.sp_backend.errors import UnsupportedError

OVERRIDE = "optimized_attention_override"
"""The key of `transformer_options` under which a node replaces attention."""

_PACKAGES = {
    "sage": ("sageattention", "sageattention"),
    "flash": ("flash_attn", "flash-attn"),
    "_flash_3": ("flash_attn_interface", "flash-attn-3"),
    "xformers": ("xformers", "xformers"),
}
"""The module that each attention kernel needs, and its package."""


def check_attention(name: str) -> None:
    if name in _PACKAGES and importlib.util.find_spec(_PACKAGES[name][0]) is None:
        raise UnsupportedError(
            f"attention_backend={name!r} needs the package {_PACKAGES[name][1]}; install it into ComfyUI's "
            "Python, or choose 'auto'."
        )


KERNELS = {"native": "attention_pytorch", "sage": "attention_sage", "flash": "attention_flash"}
KERNELS |= {"xformers": "attention_xformers"}
"""ComfyUI's function for each `attention_backend`."""


def names_for_kernel(attention_backend: str) -> list[str]:
    """Return the dotted names of the functions of ComfyUI's that an `attention_backend` runs."""
    by_backend = {name: [x] for name, x in KERNELS.items()} | {"_flash_3": ["wrap_attn", KERNELS["native"]]}
    return [f"comfy.ldm.modules.attention.{name}" for name in by_backend.get(attention_backend, ())]
