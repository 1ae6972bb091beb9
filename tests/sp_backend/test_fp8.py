import pytest
import torch

from support.models import randn
from wan_sp.sp_backend.attention import fp8


def encode(x):
    data = torch.empty(*x.shape[:-1], x.shape[-1] + 1, dtype=torch.uint8)
    fp8.encode(x, fp8.scales_of(x), data)
    return data


def decode(data, dtype):
    return fp8.decode(data, torch.empty(data[..., 1:].shape, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_vector_keeps_four_bits_whatever_its_size(dtype):
    limits = torch.finfo(dtype)
    sizes = torch.tensor([0, 1e-3, 1, 300, limits.max / 8] + [1e-30] * (dtype != torch.float16))
    x = (randn(len(sizes), 5, 128) * sizes[:, None, None]).to(dtype)
    data = encode(x)
    x, back = x.double(), decode(data, dtype).double()
    assert ((back - x).abs() <= x.abs().maximum(x.abs().amax(-1, keepdim=True) / 8192) / 16).all()


def test_what_is_not_a_number_stays_so():
    assert decode(encode(torch.tensor([[1.0, torch.nan]])), torch.float32)[0, 1].isnan()
