"""Attention's input in 8 bits gives what ComfyUI's own layer gives, bit for bit, in each compute dtype."""

import pytest
import torch

from support.matrix import matrix
from testbed.comfyui.server import IS_ON_GPU


def results_agree(mesh, weights, dtype, has_bias, device="cpu"):
    """Return whether the trial passes, and whether a batch of other tokens agrees too, piece by piece."""
    from testbed.comfyui.split import quantize, randomized

    # isort: split
    from testbed.comfyui.random_tensors import in_fp8, in_int8
    from wan_sp.nodes.comfy.self_attention import SelfAttention
    from wan_sp.nodes.worker.split.input_formats import rounded_format, rounding_shows

    block = randomized(torch.nn.ModuleDict({"qkv": torch.nn.Linear(2048, 192, has_bias)})).to(dtype)
    quantize(
        block, (lambda x: in_int8(x, group=256)) if weights == "int8" else lambda x: in_fp8(x, "blocks.")
    )
    layer = block.to(device)["qkv"]
    attention = SelfAttention(block, 2, (layer,), (), True)
    x = torch.randn(2, 1100, 2048, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    with torch.inference_mode():
        form = rounded_format(attention, x)
        sent = form.encode(x)
        assert sent.nbytes < 1.01 * x.numel()
        pieces = zip(sent.split([1099, 1], 1), x.split([1099, 1], 1), strict=True)
        agree = all(torch.equal(form.project(layer, form.decode(a)), layer(b)) for a, b in pieces)
        return not rounding_shows(attention, x), agree


DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@matrix(weights=["int8", "fp8"], dtype=DTYPES, has_bias=[False, True])
def test_the_input_of_an_8_bit_layer_travels_in_8_bits(workers, weights, dtype, has_bias):
    assert workers(1).run(results_agree, weights, dtype, has_bias) == [(True, True)]


@pytest.mark.gpu
@pytest.mark.skipif(not IS_ON_GPU, reason="needs COMFYUI_GPU=1")
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_so_it_does_with_comfy_kitchens_cuda_kernels(workers, dtype, has_bias):
    assert workers(1).run(results_agree, "int8", dtype, has_bias, "cuda") == [(True, True)]


def test_comfy_kitchen_still_has_the_fused_kernel_with_these_parameters():
    import inspect

    import testbed.comfyui.in_process  # noqa: F401
    from wan_sp.ops import int8

    backend = pytest.importorskip(int8._CUDA_BACKEND)
    names = list(inspect.signature(getattr(backend, int8._CUDA_MATMUL)).parameters)
    assert names[:6] == ["x_int8", "weight_int8", "x_scale", "weight_scale", "bias", "out_dtype"]
