"""Use All GPUs (VAE), in this process and with real workers, against ComfyUI's own VAE."""

import copy
import functools
import logging
from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import torch

import testbed.comfyui.in_process  # noqa: F401

# isort: split
import comfy.ldm.wan.vae
import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.utils
import comfy_aimdo.host_buffer

from support.comfyui import vae_jobs
from support.matrix import exhaustive
from testbed.comfyui import vae_models
from testbed.comfyui.graphs import assert_differ, assert_same, distance
from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.host import next_vae, plugins, vae_engine
from wan_sp.nodes.host.settings import Settings
from wan_sp.nodes.host.vae import parallelize
from wan_sp.sp_backend.pool import channel

FILES = {
    "wan": vae_models.wan,
    "h3": vae_models.h3,
    "h3 int8": functools.partial(vae_models.h3, is_int8=True),
    "ltx": vae_models.ltx,
    "noisy ltx": functools.partial(vae_models.ltx, is_noisy=True),
    "ltx 2.5": vae_models.ltx25,
    "hunyuan": vae_models.hunyuan,
    "seedvr2": vae_models.seedvr2,
}
needs_newer = pytest.mark.skipif(not vae_models.HAS_NEWER_VAES, reason="It needs ComfyUI 0.33.")


def load(name):
    torch.manual_seed(0)
    return vae_models.load(FILES[name]())


@pytest.fixture(autouse=True)
def _as_in_a_prompt(caplog):
    caplog.set_level(logging.INFO, "wan_sp")
    with torch.inference_mode():
        yield


@pytest.fixture
def on(workers):
    """`on(vae, degree, ...)`: the node's output, on a pool that the module's tests share."""

    def make(vae, degree=2, split="auto", **settings):
        workers(degree)
        return parallelize(vae, split, None, Settings(sp_degree=degree, **settings))

    return make


def latents(channels, *size, batch=1):
    return torch.randn(batch, channels, *size, generator=torch.Generator().manual_seed(1))


def pixels(*size):
    return torch.rand(*size, 3, generator=torch.Generator().manual_seed(1))


def tiles(side, overlap, frames=None, overlap_t=None):
    return {"tile_x": side, "tile_y": side, "overlap": overlap, "tile_t": frames, "overlap_t": overlap_t}


def seeded(vae, method, x, **options):
    """The result, and the next random number."""
    torch.manual_seed(5)
    return [getattr(vae, method)(x, **options), torch.randn(4)]


@contextmanager
def never_here(vae):
    """Fail if this process loads the VAE, as stock does before each call."""
    comfy.model_management.unload_all_models()
    yield
    assert vae.patcher not in comfy.model_management.loaded_models()


CALLS = {
    "Wan, a batch of odd size": ("wan", "decode", latents(16, 2, 5, 3, batch=2), {}),
    "Wan, cropped": ("wan", "encode", pixels(6, 43, 26), {}),
    "Wan, tiles": ("wan", "decode_tiled", latents(16, 3, 5, 7), tiles(4, 1, 2, 1)),
    "Wan, encoding tiles": ("wan", "encode_tiled", pixels(5, 40, 56), tiles(32, 8)),
    "Wan, tiles that cut latents": ("wan", "encode_tiled", pixels(1, 16, 56), tiles(36, 8)),
    "H3": ("h3", "decode", latents(24, 8, 5, 7), {}),
    "H3, a batch of pictures": ("h3", "decode_tiled", latents(24, 1, 3, 9, batch=2), tiles(32, 4)),
    "H3, encoding": ("h3", "encode", pixels(5, 32, 80), {}),
    "H3, encoding a picture": ("h3", "encode", pixels(1, 80, 112), {}),
    "LTX": ("ltx", "decode_tiled", latents(128, 3, 3, 5, batch=2), tiles(3, 1, 2, 1)),
    "LTX, encoding": ("ltx", "encode_tiled", pixels(9, 96, 160), tiles(96, 32)),
    "LTX with noise": ("noisy ltx", "decode_tiled", latents(128, 2, 5, 6), tiles(3, 1)),
    "LTX-2.5": ("ltx 2.5", "decode_tiled", latents(128, 2, 2, 4), tiles(3, 1)),
    "HunyuanVideo": ("hunyuan", "decode_tiled", latents(32, 2, 2, 4), tiles(3, 1)),
    "SeedVR2": ("seedvr2", "decode_tiled", latents(16, 2, 5, 7), tiles(4, 1)),
    "SeedVR2, encoding": ("seedvr2", "encode_tiled", pixels(5, 40, 56), tiles(32, 8)),
}


MARKS = dict.fromkeys(("HunyuanVideo", "H3, encoding", "Wan, encoding tiles"), pytest.mark.exhaustive)
MARKS["LTX-2.5"] = needs_newer


@pytest.mark.parametrize("call", [pytest.param(x, marks=MARKS.get(x, ())) for x in CALLS])
@pytest.mark.parametrize(("degree", "speeds"), [(2, "2,3"), exhaustive(3, "1,3,1"), exhaustive(4, "")])
def test_the_workers_give_stocks_result_and_random_state(on, call, degree, speeds):
    name, method, x, options = CALLS[call]
    vae = load(name)
    with never_here(vae):
        ours = seeded(on(vae, degree, device_speeds=speeds), method, x, **options)
    assert_same(ours, seeded(vae, method, x, **options))


@needs_newer
def test_h3_in_int8_is_within_its_own_rounding(on):
    vae, z = load("h3 int8"), latents(24, 2, 5, 7)
    with never_here(vae):
        ours = on(vae).decode(z)
    stock = vae.decode(z)
    assert distance(ours, stock) <= distance(vae.decode(z * (1 + 1e-6)), stock) + 1e-4


def test_under_dynamic_vram_the_workers_cast_the_files_weights_as_stock_does(on, monkeypatch):
    class Dynamic(comfy.model_patcher.ModelPatcherDynamic):
        def __new__(cls, *args, **kwargs):
            return object.__new__(cls)  # Stock's would be a plain patcher, on a CPU.

    tensors, header = vae_models.h3()
    file, z = ({key: x.half() for key, x in tensors.items()}, header), latents(24, 2, 4, 5)
    with monkeypatch.context() as patch:
        patch.setattr(comfy.model_patcher, "CoreModelPatcher", Dynamic)
        patch.setattr(comfy.memory_management, "aimdo_enabled", True)
        patch.setattr(comfy_aimdo.host_buffer, "HostBuffer", MagicMock())
        vae = vae_models.load(file)
    assert next(vae.first_stage_model.parameters()).dtype != vae.vae_dtype
    with never_here(vae):
        ours = on(vae).decode(z)
    assert_same(ours, vae_models.load(file).decode(z))


def test_tiles_are_dealt_by_speed_and_no_frame_goes_through_a_pipe(on, workers, monkeypatch):
    ours, z, pool = on(load("ltx"), device_speeds="1,3"), latents(128, 1, 4, 8), workers(2).pool
    ours.decode_tiled(z, **tiles(2, 0))
    sent, read = [], channel._read
    monkeypatch.setattr(channel, "_read", lambda pipe, size: sent.append(size) or read(pipe, size))
    ours.engine.remote.handle.submit(vae_jobs.count_decodes).result()
    frames = ours.decode_tiled(z, **tiles(2, 0))
    assert sum(sent) < frames.nbytes / 8
    assert pool.submit(vae_jobs.decodes).result() == [2, 6]


# It stays ComfyUI's own VAE.


def test_it_can_be_read_copied_and_saved_and_is_sent_once(on):
    vae, z = load("wan"), latents(16, 2, 4, 3)
    ours = on(vae)
    frames, handle = ours.decode(z), ours.engine.remote.handle
    assert next(ours.first_stage_model.parameters()) is next(vae.first_stage_model.parameters())
    assert ours.get_sd().keys() == vae.get_sd().keys()

    twin = copy.deepcopy(ours)
    twin.first_stage_model.conv2.bias.data += 1
    with never_here(twin):
        assert_differ(twin.decode(z), frames)
    assert_same(vae.decode(z), frames)  # Nor is what stock's loading leaves on it a change.
    assert_same(copy.copy(ours).decode(z), frames)
    assert ours.engine.remote.handle is handle


def circular(vae):
    for layer in vae.first_stage_model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"


def edit_a_weight(vae):
    vae.first_stage_model.conv2.weight.data *= 2


def hook(vae):
    vae.first_stage_model.conv2.register_forward_hook(lambda layer, args, x: 2 * x)


def replace_a_forward(vae):
    layer = vae.first_stage_model.conv2
    layer.forward = functools.wraps(layer.forward)(lambda x, stock=layer.forward: 2 * stock(x))


def patch_a_weight(vae):
    vae.patcher.add_patches({"conv2.weight": (vae.first_stage_model.conv2.weight.clone(),)})


def invert(vae):
    vae.process_output = lambda x: x.neg_()


@pytest.mark.parametrize(
    ("change", "method", "reason"),
    [
        (circular, "decode", "padding"),
        (circular, "decode_tiled", None),
        (edit_a_weight, "decode", None),
        (hook, "decode_tiled", "code of its own"),
        (replace_a_forward, "decode_tiled", "code of its own"),
        (patch_a_weight, "decode", "patched its weights"),
        (invert, "decode", "code of its own"),
    ],
)
def test_a_nodes_change_takes_effect_on_one_gpu_if_need_be(on, caplog, change, method, reason):
    vae, expected = load("wan"), load("wan")
    run = functools.partial(
        seeded, method=method, x=latents(16, 1, 5, 3), **tiles(4, 1) if "tiled" in method else {}
    )
    before = run(ours := on(vae))
    change(vae)
    change(expected)
    after = run(ours)
    assert_same(after, run(expected))
    assert_differ(after[0], before[0])
    notes = [x for x in caplog.messages if "The decode runs on one GPU" in x]
    assert [reason in x for x in notes] == ([True] if reason else [])


@pytest.mark.parametrize(
    ("owner", "name"), [(comfy.ldm.wan.vae.RMS_norm, "forward"), (comfy.utils, "tiled_scale_multidim")]
)
def test_a_plugins_patch_to_comfyuis_code_takes_effect(on, caplog, monkeypatch, owner, name):
    vae, z, stock = load("wan"), latents(16, 1, 5, 3), getattr(owner, name)
    monkeypatch.setattr(plugins, "is_plugins", lambda module: module.__name__ == __name__)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: stock(*args, **kwargs) / 2)
    assert_same(on(vae).decode_tiled(z, **tiles(4, 1)), vae.decode_tiled(z, **tiles(4, 1)))
    assert "test_vae.py" in caplog.messages[-1]


@pytest.mark.parametrize(
    ("method", "options", "reason"),
    [("decode", {}, "only the tiled node divides"), ("decode_tiled", tiles(8, 1), "only one tile")],
)
def test_what_cannot_be_divided_runs_in_stock_and_says_so(on, caplog, method, options, reason):
    vae, z = load("ltx"), latents(128, 1, 2, 3)
    assert_same(seeded(on(vae), method, z, **options), seeded(vae, method, z, **options))
    assert reason in caplog.messages[-1]


def test_on_comfyuis_own_device_a_vae_without_our_kernels_passes_through():
    assert parallelize(vae := load("ltx"), "auto", None, Settings(sp_degree=1)) is vae


# Loading.


def test_a_small_first_call_runs_in_stock_while_the_workers_load(on, caplog, monkeypatch):
    monkeypatch.setitem(vae_engine.MAX_PIXELS_IN_STOCK, "cpu", (5000, 5000))
    vae, picture = load("wan"), pixels(1, 32, 24)
    ours = on(vae)
    first = ours.encode(picture)
    assert "sooner" in caplog.messages[-1]
    ours.engine.remote._loading.result().restore()
    with never_here(vae):
        assert_same(ours.encode(picture), first)


def test_it_loads_beside_the_last_sampler_and_leaves_when_comfyui_asks(on, monkeypatch):
    prompt = {"1": {"class_type": "WanSPVAELoader", "inputs": {}}}
    prompt["2"] = {"class_type": "VAEDecode", "inputs": {"vae": ["1", 0]}}
    monkeypatch.setattr(comfy_server, "running", lambda: comfy_server.Running(prompt, [], "1", "a", None))
    ours = on(load("wan"))
    next_vae.give_head_start(ours.engine.pool)
    ours.engine.remote._copier.submit(int).result()

    def resident():
        return ours.engine.remote.handle.submit(vae_jobs.resident_bytes).result()

    assert resident() == [ours.model_size()] * 2
    comfy.model_management.unload_all_models()
    assert resident() == [0, 0]
    with never_here(ours):
        ours.decode(latents(16, 1, 4, 3))
    assert resident() == [ours.model_size()] * 2


@pytest.mark.exhaustive
def test_if_the_workers_run_out_of_memory_stock_takes_over(on, caplog):
    vae, z = load("ltx"), latents(128, 1, 2, 4)
    frames = (ours := on(vae)).decode_tiled(z, **tiles(3, 1))
    ours.engine.remote.handle.submit(vae_jobs.exhaust_memory).result()
    assert_same(ours.decode_tiled(z, **tiles(3, 1)), frames)
    assert "out of memory" in caplog.messages[-1]
