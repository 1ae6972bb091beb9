"""`parallelize_vae`, against the untiled stock VAE in this process."""

import functools
import logging
import warnings

import accelerate
import pytest
import torch
from diffusers import AutoencoderKLWan

import wan_sp
from support import models
from support.flops import count_flops
from support.matrix import exhaustive, matrix
from support.models import assert_same, distance, randn
from testbed import vae_counts
from wan_sp.models.catalog import SIZES as CATALOG
from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.models.vae.layers import describe
from wan_sp.ops import norm_silu
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.torch_internals import FakeTensorMode
from wan_sp.tools.planner.counting import PeakMemory
from wan_sp.vae import rows as row_plans
from wan_sp.vae.runner import VaeRunner
from wan_sp.vae.schedule import SplitOptions

SPLITS = ("cache", "rows", "halo")
LONG = (
    47  # Latent frames: the default halo cuts something off, with two blocks in a level as in the real VAEs.
)

# Batch, pixel frames, latent rows, latent columns.
SIZES = {
    "a single frame": (1, 1, 3, 2),
    "batch 2 of 12 frames": (2, 12, 9, 1),
    "21 latents": (1, 81, 2, 1),
}


def inputs(version, batch, frames, rows, columns):
    cell, channels = (8, 16) if version == "2.1" else (16, 48)
    latents = randn(batch, channels, (frames - 1) // 4 + 1, rows, columns)
    return randn(batch, 3, frames, rows * cell, columns * cell).tanh(), latents


def build(mesh, version, split="auto", halo=None, **config):
    vae = models.vae(version, **config)
    for name, x in vae.named_parameters():
        if name.endswith("gamma"):
            x.data.uniform_(0.5, 1.5)
    if mesh:
        warnings.filterwarnings("ignore", "vae_split='halo' gains nothing|.*approximate")
        wan_sp.parallelize_vae(vae, mesh, split, halo)
    return vae


@torch.no_grad()
def code(mesh, version, size, split="auto", dtype=torch.float32):
    vae = build(mesh, version, split).to(dtype)
    video, latents = inputs(version, *size)
    return vae.encode(video.to(dtype)).latent_dist.parameters, vae.decode(latents.to(dtype)).sample


stock_code = functools.cache(functools.partial(code, None))


@matrix(split=SPLITS, version=models.VAES, degree=[2, 3, 4, 8], size=SIZES)
def test_every_rank_gets_the_stock_result(ranks, split, version, degree, size):
    for results in ranks(degree).run(code, version, SIZES[size], split):
        for ours, stock in zip(results, stock_code(version, SIZES[size]), strict=True):
            assert_same(ours, stock)


@pytest.mark.parametrize(("split", "degree"), [("auto", 1), ("auto", 3), ("off", 3)])
@pytest.mark.parametrize("version", models.VAES)
def test_the_other_splits_are_exact_too(ranks, version, split, degree):
    size = SIZES["batch 2 of 12 frames"]
    for ours, stock in zip(
        ranks(degree).run(code, version, size, split)[-1], stock_code(version, size), strict=True
    ):
        assert_same(ours, stock)


@pytest.mark.parametrize("split", ["cache", "rows"])
def test_bf16_is_as_near_to_fp32_as_stock(ranks, split):
    size = SIZES["batch 2 of 12 frames"]
    results = ranks(3).run(code, "2.1", size, split, torch.bfloat16)[0]
    for ours, stock, exact in zip(
        results, code(None, "2.1", size, None, torch.bfloat16), stock_code("2.1", size), strict=True
    ):
        assert distance(ours, exact) <= 2 * distance(stock, exact)


@torch.no_grad()
def encode(mesh, version, video, split="auto", halo=None):
    return build(mesh, version, split, halo).encode(video).latent_dist.parameters


@pytest.mark.parametrize("split", ["cache", "rows"])
def test_pixels_that_fill_no_whole_cell_count_as_in_stock(ranks, split):
    video = randn(1, 3, 6, 31, 13)
    assert_same(ranks(2).run(encode, "2.1", video, split)[0], encode(None, "2.1", video))


def code_with_exchanges_at_a_cost(mesh, version, size, cost):
    """The bias is left to the pass after each convolution, as where Triton is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_plans, "EXCHANGE_COST", cost)
        patch.setattr(norm_silu, "kernel_for", lambda _: norm_silu.in_plain_torch)
        return code(mesh, version, size, "rows")


@matrix(version=models.VAES, cost=[-0.24, 1000.0])
def test_rows_are_exact_with_every_exchange_and_with_none(ranks, version, cost):
    """The bands are thinner than their overlap, and the frame is higher."""
    size = (1, 5, 31, 1)
    results = ranks(4).run(code_with_exchanges_at_a_cost, version, size, cost)[0]
    for ours, stock in zip(results, stock_code(version, size), strict=True):
        assert_same(ours, stock)


# The halo.


@pytest.mark.parametrize("version", models.VAES)
def test_the_receptive_field_of_the_real_vaes(version):
    real = skeleton(AutoencoderKLWan, {**models.VAES[version], "base_dim": 96})
    assert [describe(real, encodes).receptive_field for encodes in (True, False)] == [28, 38]


@torch.no_grad()
def long_clip(mesh, version, nan_at=None, halos=(None, None)):
    video, latents = inputs(version, 1, 4 * LONG - 3, 1, 1)
    if nan_at:
        video[:, :, 4 * nan_at[0]], latents[:, :, nan_at[1]] = torch.nan, torch.nan
    encoder, decoder = (build(mesh, version, "halo", halo, num_res_blocks=2) for halo in halos)
    return encoder.encode(video).latent_dist.mean, decoder.decode(latents).sample


stock_long_clip = functools.cache(functools.partial(long_clip, None))


@pytest.mark.parametrize(
    ("version", "degree"), [("2.1", 2), exhaustive("2.2", 3), exhaustive("2.2", 4), exhaustive("2.1", 8)]
)
def test_the_default_halo_is_exact_where_it_cuts_the_clip(ranks, version, degree):
    for ours, stock in zip(ranks(degree).run(long_clip, version)[-1], stock_long_clip(version), strict=True):
        assert_same(ours, stock)


def last_nan(results):
    """The last latent frame that the NaN reached, in the encoder and in the decoder."""
    latents, video = (x[0, 0, :, 0, 0].isnan().nonzero().max().item() for x in results)
    return latents, (video + 3) // 4


@pytest.mark.parametrize("version", ["2.1", exhaustive("2.2")])
def test_a_nan_reaches_the_end_of_the_default_halo_and_no_further(ranks, version):
    """On random weights a halo that is too short passes any tolerance, but it loses the NaN."""
    # The second rank's window begins at latent 38 for encode, and at 43 for decode.
    nan_at = (38 - 28, 43 - 38)
    assert last_nan(stock_long_clip(version, nan_at)) == (38, 43)
    assert last_nan(ranks(2).run(long_clip, version, nan_at)[0]) == (38, 43)
    encoded, decoded = last_nan(ranks(2).run(long_clip, version, nan_at, (26, 36))[0])
    assert encoded < 38
    assert decoded < 43


@torch.no_grad()
def warnings_of(mesh, halo, latents):
    vae = models.vae()
    wan_sp.parallelize_vae(vae, mesh, "halo", halo)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            vae.decode(randn(1, 16, latents, 1, 1))
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(("halo", "phrase"), [(None, "gains nothing"), (1, "is approximate")])
def test_a_useless_or_short_halo_gets_one_warning(ranks, halo, phrase):
    (warning,) = ranks(2).run(warnings_of, halo, 5)[0]
    assert phrase in warning


# Dividing and saving work.


def flops(mesh, split, size):
    return count_flops(lambda: code(mesh, "2.1", size, split))


@pytest.mark.exhaustive
def test_frames_divide_the_work(ranks):
    size = (1, 81, 2, 2)
    assert max(ranks(4).run(flops, "cache", size)) <= 1.05 * flops(None, None, size) / 4


@pytest.mark.parametrize(
    ("size", "encodes"),
    [("14B", False), exhaustive("14B", True), exhaustive("5B", False), exhaustive("5B", True)],
)
def test_the_counts_at_480p(size, encodes):
    with FakeTensorMode():
        vae = AutoencoderKLWan(**CATALOG[size].vae)
        network = describe(vae, encodes)
        stock = vae_counts.of_stock(vae.encode if encodes else vae.decode, network)
        alone = vae_counts.of_rank(network)
        assert 0.1 < alone.traffic / stock.traffic <= 1 / 3
        for ranks, rank, share in ((2, 0, 0.57), (4, 1, 0.32)):  # Those have the most rows, with the overlap.
            own = vae_counts.of_rank(network, rank, ranks, has_triton=False)
            assert 0.9 / ranks < own.flops / stock.flops <= share
            assert own.exchanges <= 4  # Where each rank wants the whole result, gathering it is one more.
            shape = vae_counts.clip_of(network, 21, 480, 832).shape
            estimate = network.activation_bytes(shape, 4, (1.0,) * ranks, SplitOptions("rows"))
            assert 0.9 < (estimate - HEADROOM_BYTES) / own.peak < 1.4
    assert alone.peak <= stock.peak


def test_memory_is_flat_at_ten_times_the_length():
    vae, peaks = models.vae(num_res_blocks=0), []
    for latents in (randn(1, 16, 3, 4, 4), randn(1, 16, 30, 4, 4)):
        with PeakMemory() as memory:
            assert sum(x.shape[2] for x in wan_sp.stream_decode(vae, latents)) == 4 * latents.shape[2] - 3
        peaks.append(memory.peak)
    assert peaks[1] <= 1.01 * peaks[0]


def still_clip(version, moving, frames=81):
    video = torch.full_like(inputs(version, 1, frames, 3, 1)[0], 0.25)
    for frame in moving:
        video[:, :, frame] = randn(*video[:, :, 0].shape, seed=frame)
    return video


@matrix(split=["rows", "cache"], version=models.VAES, moving=[(0,), (0, 80), (), (0, 37, 38)])
def test_constant_frames_are_encoded_as_in_stock(ranks, split, version, moving):
    video = still_clip(version, moving)
    assert_same(ranks(3).run(encode, version, video, split)[0], encode(None, version, video), 1e-5)


def test_constant_frames_are_exact_in_halo_windows(ranks):
    video = still_clip("2.2", (0, 100), frames=161)
    assert_same(ranks(3).run(encode, "2.2", video, "halo")[0], encode(None, "2.2", video), 1e-5)


def test_constant_frames_are_not_worked_on_again():
    vae, video = models.vae(num_res_blocks=2), still_clip("2.1", (0,))
    stock = count_flops(lambda: vae.encode(video))
    wan_sp.parallelize_vae(vae, wan_sp.init_mesh(devices="cpu"))
    assert count_flops(lambda: vae.encode(video)) <= 0.32 * stock


# Streams, tiles and slices.


def stream(mesh, version, split, video, latents):
    vae = build(mesh, version, split)
    chunks = video.split([2, 0, 1, 8, 100, 4, video.shape[2] - 115], 2), latents.split([1, 2, 30, 0, 1], 2)
    return list(wan_sp.stream_encode(vae, iter(chunks[0]))), list(wan_sp.stream_decode(vae, iter(chunks[1])))


@pytest.mark.parametrize(
    ("split", "version"),
    [
        exhaustive("cache", "2.1"),
        ("cache", "2.2"),
        exhaustive("rows", "2.2"),
        exhaustive("halo", "2.1"),
        exhaustive("auto", "2.1"),
    ],
)
def test_a_stream_of_chunks_equals_the_clip_at_once(ranks, split, version):
    video, latents = inputs(version, 1, 135, 2, 1)
    video[:, :, 60:] = 0.5
    encoded, decoded = ranks(3).run(stream, version, split, video, latents)[-1]
    assert_same(torch.cat(encoded, 2), stock_stream(version)[0])
    assert_same(torch.cat(decoded, 2), stock_stream(version)[1])


@functools.cache
@torch.no_grad()
def stock_stream(version):
    video, latents = inputs(version, 1, 135, 2, 1)
    video[:, :, 60:] = 0.5
    vae = build(None, version)
    return vae.encode(video).latent_dist.mode(), vae.decode(latents).sample


def test_frames_come_before_the_rest_is_read():
    vae, read = models.vae(), []
    chunks = (read.append(index) or randn(1, 16, 1, 2, 2) for index in range(3))
    assert [(len(read), x.shape[2]) for x in wan_sp.stream_decode(vae, chunks)] == [(1, 1), (2, 4), (3, 4)]


@torch.no_grad()
def code_in_tiles_and_slices(mesh, version):
    vae = build(mesh, version)
    vae.enable_tiling(64, 64, 48, 48)
    vae.enable_slicing()
    (video, latents), shapes, run = inputs(version, 2, 5, 10, 3), [], VaeRunner.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VaeRunner, "run", lambda self, task: shapes.append(task.shape) or run(self, task))
        return vae.encode(video).latent_dist.parameters, vae.decode(latents).sample, shapes


@pytest.mark.parametrize("version", models.VAES)
def test_tiling_and_slicing_give_the_stock_tiles_by_bands(ranks, version):
    *ours, shapes = ranks(2).run(code_in_tiles_and_slices, version)[0]
    *stock, _ = code_in_tiles_and_slices(None, version)
    assert_same(ours[0], stock[0])
    assert_same(ours[1], stock[1])
    assert max((batch, rows) for batch, _, _, rows, _ in shapes) == (1, 32 if version == "2.1" else 16)


# Layers that were changed, or offloaded.

CHANGES = {
    "has a hook": lambda x: x.mid_block.register_forward_hook(lambda _, args, output: -output),
    "has had its forward replaced": lambda x: setattr(x.norm_out, "forward", torch.sin),
    "padding mode 'circular'": lambda x: setattr(
        x.up_blocks[0].upsamplers[0].resample[1], "padding_mode", "circular"
    ),
    "is a GELU": lambda x: setattr(x, "nonlinearity", torch.nn.GELU()),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_changed_layer_takes_effect(change):
    vae, latents = models.vae(), randn(1, 16, 2, 2, 2)
    CHANGES[change](vae.decoder)
    stock = vae.decode(latents).sample
    wan_sp.parallelize_vae(vae, wan_sp.init_mesh(devices="cpu"))
    with pytest.warns(UserWarning, match=f"layer 'decoder.*{change}, so each rank runs the whole"):
        assert_same(vae.decode(latents).sample, stock)


@pytest.mark.filterwarnings("ignore:The VAE's layer")
@torch.no_grad()
def test_a_changed_layer_takes_effect_in_streams():
    vae, (video, latents) = models.vae("2.2"), inputs("2.2", 1, 10, 1, 1)
    for network in (vae.encoder, vae.decoder):
        CHANGES["has a hook"](network)
    encoded = torch.cat(list(wan_sp.stream_encode(vae, video.split(3, dim=2))), 2)
    assert_same(encoded, vae.encode(video).latent_dist.mode())
    assert_same(torch.cat(list(wan_sp.stream_decode(vae, latents)), 2), vae.decode(latents).sample)


@torch.no_grad()
def decode_with_a_hook_on_the_leader(mesh):
    vae, calls = build(mesh, "2.1"), []
    if mesh.sp.is_leader:
        vae.decoder.register_forward_pre_hook(lambda *_: calls.append(1))
    return vae.decode(inputs("2.1", *SIZES["a single frame"])[1]).sample, len(calls)


def test_a_hook_on_one_rank_keeps_the_ranks_in_step(ranks):
    for rank, (video, calls) in enumerate(ranks(2).run(decode_with_a_hook_on_the_leader)):
        assert_same(video, stock_code("2.1", SIZES["a single frame"])[1])
        assert calls == (rank == 0)


@torch.no_grad()
def encode_split(vae, video):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The VAE's layer")
        return vae.encode(video).latent_dist.parameters


@torch.no_grad()
def offloaded(mesh, video):
    vae = build(mesh, "2.1", "rows")
    accelerate.cpu_offload(vae, mesh.device)
    return encode_split(vae, video)


def test_a_vae_that_is_offloaded_layer_by_layer_works(ranks):
    video = randn(1, 3, 9, 24, 8)
    assert_same(ranks(2).run(offloaded, video)[0], encode(None, "2.1", video))


@torch.no_grad()
def offloaded_in_groups(mesh, video, kind, folder):
    """Weights that go to disk are really gone while their group is not running."""
    vae = build(mesh, "2.1", "rows")
    path = str(folder / str(mesh.sp.rank))
    vae.enable_group_offload(
        mesh.device, offload_type=kind, num_blocks_per_group=1, offload_to_disk_path=path
    )
    return encode_split(vae, video)


@models.needs_group_offload
@pytest.mark.parametrize("kind", ["block_level", "leaf_level"])
def test_a_vae_that_is_offloaded_in_groups_works(ranks, tmp_path, kind):
    video = randn(1, 3, 9, 24, 8)
    assert_same(ranks(2).run(offloaded_in_groups, video, kind, tmp_path)[0], encode(None, "2.1", video))


def latent_gradient(mesh):
    latents = randn(1, 16, 2, 2, 2).requires_grad_()
    build(mesh, "2.1").decode(latents).sample.square().sum().backward()
    return latents.grad


def test_an_input_that_needs_a_gradient_gets_it(ranks):
    assert_same(ranks(2).run(latent_gradient)[1], latent_gradient(None))


def logged_choice(mesh, latents, rows):
    records = []
    logger = logging.getLogger("wan_sp.vae.stream")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "info", lambda text, *args: records.append(text % args))
        build(mesh, "2.1").decode(randn(1, 16, latents, rows, 1))
    return records


@pytest.mark.parametrize(("latents", "rows", "choice"), [(5, 7, "rows"), (1, 2, "rows"), (9, 2, "cache")])
def test_auto_chooses_from_the_shape_and_says_why(ranks, latents, rows, choice):
    (line,) = ranks(4).run(logged_choice, latents, rows)[0]
    assert f"vae_split={choice!r}, since the busiest of 4 ranks" in line
