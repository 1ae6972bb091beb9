"""The pass between two of the VAE's convolutions, against diffusers' layers."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm

from wan_sp.ops import norm_silu


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        pytest.param("cuda", torch.float32, 1e-5, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 2e-2, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@torch.no_grad()
def test_every_option_on_cropped_videos(device, dtype, tolerance):
    torch.manual_seed(0)
    norm = WanRMS_norm(48, images=False).to(device)
    norm.gamma.copy_(norm.gamma.normal_().to(dtype))
    for has_bias, has_residual, has_norm, keep_sum in itertools.product((False, True), repeat=4):
        wholes = [torch.randn(2, 4, 4 + n, 35 + n, 48).to(device, dtype).movedim(-1, 1) for n in range(3)]
        x, residual, out = (whole[:, :, 1:, 1:3, :35] for whole in wholes)
        x[:, :, 0, 0, 0] = 0
        bias, expected = torch.randn(48).to(x), wholes[2].to(torch.float32, copy=True)
        total = x.float() + has_bias * bias.view(-1, 1, 1, 1) + has_residual * residual
        expected[:, :, 1:, 1:3, :35] = F.silu(norm(total)) if has_norm else total
        terms = zip(
            (bias, residual, norm.gamma.flatten().to(x)), (has_bias, has_residual, has_norm), strict=True
        )
        norm_silu.add_norm_silu(x, *(term if is_given else None for term, is_given in terms), out, keep_sum)
        torch.testing.assert_close(wholes[2].float(), expected, rtol=tolerance, atol=2 * tolerance)
        if keep_sum:
            torch.testing.assert_close(x.float(), total, rtol=tolerance, atol=tolerance)


@pytest.mark.gpu
def test_the_kernel_is_used_where_triton_is_installed():
    pytest.importorskip("triton")
    assert norm_silu.kernel_for(torch.zeros(1, 96, 1, 1, 1, device="cuda", dtype=torch.bfloat16))


def test_a_triton_that_does_not_work_leaves_plain_torch(monkeypatch, caplog):
    monkeypatch.setattr(norm_silu.importlib.util, "find_spec", lambda _: object())
    assert norm_silu._tested_kernel.__wrapped__(torch.device("cpu"), torch.float32) is None
    assert "the VAE runs without Triton" in caplog.text
