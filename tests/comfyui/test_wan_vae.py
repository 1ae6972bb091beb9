"""`wan_sp.vae` on ComfyUI's own Wan VAE classes, against their `encode` and `decode` in this process."""

import dataclasses
import functools

import pytest
import torch

import testbed.comfyui.in_process  # noqa: F401
from support.matrix import exhaustive
from testbed import vae_counts
from wan_sp.nodes.comfy.wan_vae import describe
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.torch_internals import FakeTensorMode
from wan_sp.vae.runner import run_clip
from wan_sp.vae.schedule import SplitOptions

# The version, the split, and the batch size, latent frames, rows and columns.
CASES = [
    ("2.1", "rows", (2, 3, 7, 1)),
    ("2.2", "rows", (1, 2, 5, 2)),
    ("2.1", "rows", (1, 1, 2, 3)),
    ("2.2", "auto", (2, 1, 4, 1)),
    ("2.1", "cache", (1, 5, 1, 2)),
]


def build(version, width=4, blocks=1):
    from comfy.ldm.wan import vae, vae2_2

    config = {"dim": width, "num_res_blocks": blocks, "temperal_downsample": [False, True, True]}
    return (
        vae.WanVAE(z_dim=16, **config) if version == "2.1" else vae2_2.WanVAE(dec_dim=8, z_dim=48, **config)
    )


@functools.cache
@torch.no_grad()
def model_of(version):
    model = build(version).eval()
    torch.manual_seed(0)
    for name, x in model.named_parameters():
        x.normal_(0, x[0].numel() ** -0.5) if name.endswith("weight") else x.normal_("gamma" in name, 0.1)
    return model


def clip_of(version, size, encodes):
    (batch, latents, rows, columns), (channels, cell) = size, (16, 8) if version == "2.1" else (48, 16)
    shape = (
        (3, 4 * latents - 3, cell * rows, cell * columns) if encodes else (channels, latents, rows, columns)
    )
    return torch.randn(batch, *shape, generator=torch.Generator().manual_seed(0))


def pieces(mesh, version, split, size, encodes, speeds):
    group = dataclasses.replace(mesh.sp, known_speeds=speeds) if mesh else Group(CPU)
    network, x = describe(model_of(version), encodes), clip_of(version, size, encodes)
    with torch.inference_mode():
        return list(run_clip(network, x, group, SplitOptions(split), dtype=x.dtype))


def assert_stock(by_rank, version, size, encodes):
    model, x = model_of(version), clip_of(version, size, encodes)
    with torch.no_grad():
        stock = model.encode(x) if encodes else model.decode(x)
    whole = torch.zeros(describe(model, encodes).output_shape(x.shape))
    for index, tensor in (piece for own in by_rank for piece in own):
        whole[index] += tensor  # So a piece that came twice would show.
    torch.testing.assert_close(whole, stock, rtol=0, atol=1e-4)


@pytest.mark.parametrize("encodes", [False, True])
@pytest.mark.parametrize(("version", "split", "size"), CASES[:4])
def test_one_rank_gives_the_stock_result(version, split, size, encodes):
    assert_stock([pieces(None, version, split, size, encodes, ())], version, size, encodes)


@pytest.mark.parametrize(
    "speeds", [exhaustive((1.0, 1.0)), exhaustive((0.3, 1.0, 0.7)), exhaustive((1.0,) * 4)], ids=str
)
def test_the_ranks_pieces_make_up_the_stock_result(workers, speeds):
    for version, split, size in CASES:
        for encodes in (False, True):
            by_rank = workers(len(speeds)).run(pieces, version, split, size, encodes, speeds)
            assert_stock(by_rank, version, size, encodes)


CHANGES = {
    "'decoder.conv1' has the padding mode 'circular'": lambda x: setattr(x.conv1, "padding_mode", "circular"),
    "'decoder.head.0' has a hook": lambda x: x.head[0].register_forward_hook(print),
    "'decoder.middle.0' has had its forward replaced": lambda x: setattr(x.middle[0], "forward", print),
    "'decoder.conv1' has had its _conv_forward replaced": lambda x: setattr(x.conv1, "_conv_forward", print),
    "'decoder.conv1' has its weights patched": lambda x: setattr(x.conv1, "weight_function", [print]),
    "'decoder.conv1' is set up unlike": lambda x: setattr(x.conv1, "padding", (0, 0, 0)),
    "'decoder.middle.1' has had its attention": lambda x: setattr(x.middle[1], "optimized_attention", print),
    "'decoder.head.3' is a Tanh": lambda x: x.head.append(torch.nn.Tanh()),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_changed_layer_is_refused_by_name(message):
    CHANGES[message]((model := build("2.1")).decoder)
    with pytest.raises(UnsupportedError, match=message):
        describe(model, encodes=False)
    describe(model, encodes=True)


def test_a_changed_class_is_refused(monkeypatch):
    kind = type((model := build("2.1")).decoder.conv1)
    monkeypatch.setattr(kind, "forward", functools.wraps(kind.forward)(lambda self, x: x))
    with pytest.raises(UnsupportedError, match="has had its forward replaced"):
        describe(model, encodes=False)


@pytest.mark.parametrize("encodes", [exhaustive(False), exhaustive(True)])
def test_the_fused_kernel_leaves_a_third_of_the_traffic(encodes):
    with FakeTensorMode():
        network = describe(model := build("2.1", width=96, blocks=2), encodes)
        stock = vae_counts.of_stock(model.encode if encodes else model.decode, network)
        assert 0.1 < vae_counts.of_rank(network).traffic / stock.traffic <= 1 / 3
