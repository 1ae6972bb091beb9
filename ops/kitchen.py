"""comfy-kitchen's kernels, and whether each works on this GPU.

It is imported at first use, since that takes a second and may initialize CUDA. ComfyUI pins its own
version, so nothing here depends on which one is installed.
"""

import importlib
import importlib.util
import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from wan_sp.sp_backend.torch_internals import is_in_function_transform, without_dispatch_modes

logger = logging.getLogger(__name__)

Kernel = Callable[..., Tensor]

KERNELS = ("adaln", "apply_rope1", "quantize_per_tensor_fp8", "dequantize_per_tensor_fp8")
DEQUANTIZERS = ("dequantize_int8_convrot_weight_dtype", "dequantize_mxfp8", "dequantize_nvfp4")
_TOLERANCE = 0.02
"""The relative error allowed against comfy-kitchen's own eager version. bf16 rounds by 0.004."""

_library: Any = None


def is_installed() -> bool:
    return importlib.util.find_spec("comfy_kitchen") is not None


def library() -> Any:
    """Return the `comfy_kitchen` module. Compiled code may call this once it has been called outside."""
    return _library if _library is not None else _import()


@torch.compiler.disable
def _import() -> Any:
    global _library
    with without_dispatch_modes(), torch.device("cpu"):  # Its lookup tables outlive the caller's modes.
        _library = importlib.import_module("comfy_kitchen")
    if int((torch.version.cuda or "0").partition(".")[0]) < 13:  # Its CUDA kernels are built for 13.
        _library.disable_backend("cuda")
    return _library


def needs_plain_torch() -> bool:
    """Whether to avoid custom kernels here.

    torch.compile fuses plain operators better, and torch.func and forward-mode AD cannot see into a kernel.
    """
    if torch.compiler.is_compiling():
        return True
    return is_in_function_transform()


def kernel(name: str, dtype: torch.dtype, *inputs: Tensor) -> Kernel | None:
    """Return the kernel of that name for 16-bit activations, or None if plain torch must do the work."""
    if dtype.itemsize != 2 or needs_plain_torch() or not inputs[0].numel():
        return None
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):  # They have no backward.
        return None
    return _kernel(name, inputs[0].device, dtype)


def dequantize(name: str, dtype: torch.dtype, data: Tensor, *args: Any) -> Tensor:
    """Run one of the `DEQUANTIZERS`. Where its kernel does not work, comfy-kitchen's own plain torch does."""
    if torch.compiler.is_compiling() or _kernel(name, data.device, dtype):
        return on_own_device(_operator(name), data, *args)
    with library().use_backend("eager"):
        return _operator(name)(data, *args)


def on_own_device(function: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call a kernel with the GPU of `x` made current, since kernels launch on the current one."""
    with nullcontext() if torch.compiler.is_compiling() else torch.cuda.device_of(x):
        return function(x, *args, **kwargs)


def try_kernel(run: Callable[[], tuple[Tensor, Tensor]], tolerance: float) -> str | None:
    """Return what is wrong with a kernel, or None. `run` returns its result and the expected one."""
    try:
        with torch.no_grad():
            result, expected = (x.float() for x in run())
        error = float((result - expected).norm() / expected.norm())
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # noqa: BLE001 - CUDA, Triton and their compilers share no type of error
        return f"{type(failure).__name__}: {failure}".strip().splitlines()[0].partition(". ")[0]
    return None if error <= tolerance else f"its result is off by {error:.0%}"


def sample(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    """Return random test values, without touching the global random state."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), device="cpu")
    return values.to(device, dtype)


@cache
def _kernel(name: str, device: torch.device, dtype: torch.dtype) -> Kernel | None:
    """Find and test a kernel. On CPUs its eager version is used, so that tests follow a GPU's path."""
    if device.type == "cuda":
        if obstacle := obstacle_to(name, device, dtype):
            _say_once(device, obstacle)
            return None
    elif device.type != "cpu" or not is_installed():
        return None
    return lambda *args: on_own_device(_operator(name), *args)


def _operator(name: str) -> Kernel:
    return getattr(library(), name, None) or getattr(torch.ops.comfy_kitchen, name)


@cache
def _say_once(device: torch.device, obstacle: str) -> None:
    logger.warning("wan-sp: on %s, plain torch replaces fused kernels, and is slower: %s.", device, obstacle)


def obstacle_to(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why a kernel cannot be used, or None. One that claims to suit the GPU is tested first."""
    if not is_installed():
        return "comfy-kitchen is not installed"
    registry, arguments = library().registry, _samples(device, dtype)[name]
    if registry.get_capable_backend(name, arguments) == "eager":
        return "comfy-kitchen has no kernel for this GPU (most need PyTorch for CUDA 13, or Triton)"
    versions = _operator(name), registry.get_implementation(name, "eager")
    failure = try_kernel(lambda: tuple(on_own_device(f, *arguments.values()) for f in versions), _TOLERANCE)
    return failure and f"comfy-kitchen's {name} failed on this GPU ({failure})"


def _samples(device: torch.device, dtype: torch.dtype) -> dict[str, dict[str, Any]]:
    """Return test arguments for each kernel, under its own names and in its order."""
    x, scale = sample(device, dtype, 2, 24, 256), torch.full((), 0.5, device=device)
    fp8, weight = torch.float8_e4m3fn, sample(device, torch.float32, 128, 256)
    integers, blocks = (weight * 20).to(torch.int8), weight[:, :32].abs()
    return {
        "adaln": {"x": x, "scale": x[:, :1].clone(), "shift": x[:, 1:2].clone(), "eps": 1e-6},
        "apply_rope1": {
            "x": x.unflatten(2, (2, -1)),
            "freqs_cis": sample(device, torch.float32, 1, 24, 1, 64, 2, 2),
        },
        "quantize_per_tensor_fp8": {"x": x, "scale": scale, "output_type": fp8},
        "dequantize_per_tensor_fp8": {"x": x.to(fp8), "scale": scale, "output_type": dtype},
        "dequantize_int8_convrot_weight_dtype": {
            "q": integers,
            "scale": blocks[:, :1].contiguous(),
            "group_size": 256,
            "output_dtype_code": library().DTYPE_TO_CODE[dtype],
        },
        "dequantize_mxfp8": {
            "qx": weight.to(fp8),
            "block_scales": (blocks[:, :8] + 126).to(torch.uint8).view(torch.float8_e8m0fnu),
            "output_type": dtype,
        },
        "dequantize_nvfp4": {
            "qx": integers.view(torch.uint8),
            "per_tensor_scale": scale,
            "block_scales": blocks.to(fp8),
            "output_type": dtype,
        },
    }
