"""On real GPUs: `python scripts/dev.py test-gpu`. One GPU is enough, since NCCL ranks can share it."""

import functools
import gc

import pytest
import torch
import torch.distributed as dist

import wan_sp
from support import models
from support.models import assert_same, distance, request
from support.processes import python
from support.ranks import Ranks
from support.training import curve, write_clips, write_config
from testbed import files
from wan_sp.models.attention_backends import kernel_for
from wan_sp.models.transformer.weight_placement import placement_of
from wan_sp.sp_backend import gpu_visibility
from wan_sp.sp_backend.devices import CPU, resolve_devices
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.torch_internals import cuda_sleep
from wan_sp.tools.measure.delays import delayed
from wan_sp.training import loop
from wan_sp.training.config import read_config
from wan_sp.training.run_spec import RunSpec
from wan_sp.weights import upload

pytestmark = pytest.mark.gpu
several = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
nccl = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs NCCL")
LINKS = [
    pytest.param(("cuda:0,cuda:0", "gloo"), id="one GPU through host memory"),
    pytest.param(("cuda:0,cuda:0", "shm"), id="one GPU over shared memory"),
    pytest.param(("cuda:0,cuda:0", "nccl"), id="one GPU over NCCL", marks=nccl),
    pytest.param(("cuda:0,cuda:1", "auto"), id="two GPUs", marks=several),
]


@pytest.fixture(scope="module", params=LINKS)
def link(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WAN_SP_TRANSPORT", request.param[1])
        yield request.param


@pytest.fixture
def devices(link):
    return link[0]


@pytest.fixture(scope="module")
def ranks(traces, link):
    """Workers keep the transport that they started with, so each link has its own."""
    started = []

    @functools.cache
    def start(devices):
        started.append(Ranks(devices))
        return started[-1]

    yield lambda degree, devices="cpu": start(resolve_devices(degree, devices))
    for each in started:
        each.pool.close()


@pytest.fixture(autouse=True)
def _full_fp32(monkeypatch):
    """TF32 rounds more than we may differ. Workers follow the caller's setting."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def link_of(mesh):
    if mesh.sp.transport != "nccl":
        return mesh.sp.transport
    return (
        "urgent nccl"
        if mesh.sp.device_group._get_backend(mesh.device).options.is_high_priority_stream
        else "nccl"
    )


def test_ranks_use_nccl_on_a_stream_of_high_priority(ranks, link):
    best = "urgent nccl" if dist.is_nccl_available() else "shm"
    expected = link[1] if link[1] in ("gloo", "shm") else best
    assert ranks(2, link[0]).run(link_of) == [expected] * 2


@pytest.mark.parametrize("degree", [2, 4])
def test_the_selftest_passes(devices, degree, tmp_path):
    """It has real widths, fp16, fp8_matmul, fp8_exchange, CFG parallel, compiled blocks and training."""
    words = "-m", "wan_sp", "selftest", "--devices", ",".join([devices] * (degree // 2))
    report = python(*words, cwd=tmp_path, timeout=480).stdout
    print(report)
    assert "the time was up" not in report


@pytest.mark.parametrize(("degree", "placement"), [(2, "offload"), (4, "shard")])
def test_a_video_long_enough_for_pieces_survives_delays(ranks, load, stock, devices, degree, placement):
    devices, call = ",".join([devices] * (degree // 2)), request(height=464, width=848, output_type="latent")
    config = {"num_attention_heads": 6, "attention_head_dim": 128, "num_layers": 3}
    options = {"weight_placement": placement, "cfg_parallel": False}
    ours = load("t2v", degree, devices, transformer=models.transformer(**config), **options).to("cuda")
    with delayed(ranks(degree, devices).pool):
        latents = ours(**call).frames.cpu()
    call["generator"].manual_seed(7)
    assert_same(latents, stock(transformer=models.transformer(**config)).to("cuda")(**call).frames.cpu())


def test_an_upload_waits_for_the_gpu_in_its_own_thread_and_in_pinned_memory():
    device = torch.device("cuda", torch.cuda.device_count() - 1)  # Not a new thread's, if there are two.
    source = torch.randn(upload.PIECES * upload.PIECE_BYTES)  # Four times round the ring.
    with torch.cuda.device(device):
        target, uploader = torch.zeros_like(source, device=device), upload.Uploader(device)
        before = target.clone()  # Allocating may wait for the GPU.
        cuda_sleep(3 * 10**9)
        before.copy_(target)
        coming = uploader.start([(target, source)])
        assert not coming.done()
        assert not torch.cuda.current_stream().query()
        uploader.wait(coming)
        assert [piece.is_pinned() for piece, _ in uploader._open[1]._pieces] == [True] * upload.PIECES
        assert torch.equal(target.cpu(), source)
        assert not before.any()
        uploader.start([(target.neg_(), copy := torch.empty_like(source))], to_host=True).result()
        assert torch.equal(copy, -source)
        uploader.close()


@pytest.mark.parametrize("placement", ["replicate", "shard", "offload"])
def test_experts_that_load_as_they_run_give_the_stock_video_and_their_memory_back(load, stock, placement):
    pipe, held = load("a14b", 1, "cuda:0", weight_placement=placement).to("cuda"), []
    expected = stock("a14b").to("cuda")(**request("a14b", num_inference_steps=6)).frames.cpu()
    for _ in range(2):
        for expert in (pipe.transformer, pipe.transformer_2):
            placement_of(expert).evict()
        assert_same(pipe(**request("a14b", num_inference_steps=6)).frames.cpu(), expected)
        gc.collect()
        held.append(torch.cuda.memory_allocated())
    assert held[1] <= held[0]


def test_a_rank_that_is_confined_as_on_windows_sees_its_own_gpu_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_visibility, "is_nccl_built", lambda: False)
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    source = "import torch; print(torch.cuda.device_count(), torch.cuda.get_device_properties(0).uuid)"
    seen = python("-c", source, cwd=tmp_path, env=gpu_visibility.confining_variables(device)).stdout
    assert seen.split() == ["1", str(torch.cuda.get_device_properties(device).uuid)]


SCRIPT = """
import os, sys, torch, wan_sp
from support.models import request
torch.backends.cudnn.allow_tf32 = False
pipe = wan_sp.WanSPPipeline.from_pretrained(sys.argv[1], cfg_parallel=False).to("cuda")
torch.save(pipe(**request()).frames, os.environ["RANK"] + ".pt")
"""


def test_a_script_under_wan_sp_run_makes_the_stock_video(folder, stock, devices, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    script = "script.py", folder()
    python("-m", "wan_sp", "run", "--sp-degree", 2, "--devices", devices, *script, cwd=tmp_path)
    expected = stock().to("cuda")(**request()).frames.cpu()
    for rank in (0, 1):
        assert_same(torch.load(tmp_path / f"{rank}.pt", "cpu"), expected)


@pytest.mark.parametrize(("split", "cfg_parallel"), [("rows", False), ("cache", "auto")])
@pytest.mark.parametrize("kind", models.TRANSFORMERS)
def test_the_video_is_the_stock_one(load, stock, devices, kind, split, cfg_parallel):
    ours = load(kind, 2, devices, vae_split=split, cfg_parallel=cfg_parallel).to("cuda")
    theirs = stock(kind).to("cuda")
    assert_same(ours(**request(kind)).frames, theirs(**request(kind)).frames)


@pytest.mark.parametrize("version", models.VAES)
@torch.no_grad()
def test_a_vae_that_is_wide_enough_for_the_fused_kernel_is_as_near_to_fp32_as_stock(version):
    def code(vae, dtype):
        vae.to("cuda", dtype)
        latents = models.randn(2, vae.config.z_dim, 3, 3, 5).to("cuda", dtype)
        video = models.randn(2, 3, 9, 48, 80).to("cuda", dtype)
        return vae.decode(latents).sample, vae.encode(video).latent_dist.mean

    widths = {"base_dim": 32, "decoder_base_dim": 32}
    stock, ours = (models.vae(version, **widths) for _ in range(2))
    wan_sp.parallelize_vae(ours, Mesh.solo(torch.device("cuda:0")))
    exact = code(stock, torch.float32)
    for own, theirs, right in zip(
        code(ours, torch.bfloat16), code(stock, torch.bfloat16), exact, strict=True
    ):
        assert distance(own, right) <= 2 * distance(theirs, right)


def test_bf16_with_offloading_is_as_near_to_fp32_as_stock(load, stock, devices):
    exact = stock("a14b").to("cuda")(**request("a14b")).frames
    pipes = load("a14b", 2, devices, torch_dtype=torch.bfloat16), stock("a14b", torch_dtype=torch.bfloat16)
    for pipe in pipes:
        pipe.enable_model_cpu_offload()
    ours, theirs = (distance(pipe(**request("a14b")).frames, exact) for pipe in pipes)
    assert ours <= 2 * theirs


@pytest.mark.parametrize("placement", ["replicate", "shard", "offload"])
@pytest.mark.parametrize("form", ["scaled fp8", "gguf", *files.LOW_BIT_FORMATS])
def test_quantized_weights_with_a_lora_under_each_placement(load, stock, tmp_path, devices, form, placement):
    model = models.transformer(**files.REAL_HEADS)
    path = files.write_transformer(tmp_path / "wan", model, form)
    lora, added = files.distillation_lora(model)
    ours = load("t2v", 2, devices, transformer=path, weight_placement=placement, cfg_parallel=False)
    ours.to("cuda")
    ours.load_lora_weights(lora)
    theirs = stock(transformer=files.changed(model, (1, added))).to("cuda")
    assert_same(ours(**request()).frames, theirs(**request()).frames)


@pytest.mark.parametrize("how", ["step aside", "enable_sequential_cpu_offload"])
@pytest.mark.parametrize("degree", [1, 2])
def test_encoders_that_leave_the_gpu_come_back(load, stock, devices, degree, how):
    pipe = load("i2v", degree, devices if degree == 2 else "cuda:0").to("cuda")
    if how == "step aside":
        pipe._executor.memory.evict_until(2**50)
        assert pipe.text_encoder.device.type == "cpu"
    else:
        pipe.enable_sequential_cpu_offload()
    assert_same(pipe(**request("i2v")).frames, stock("i2v").to("cuda")(**request("i2v")).frames)


def generate(mesh, folder, devices):
    torch.backends.cudnn.allow_tf32 = False
    with wan_sp.WanSPPipeline.from_pretrained(folder, devices=devices, cfg_parallel=False).to("cuda") as pipe:
        generator = torch.Generator("cuda").manual_seed(mesh.sp.rank)
        return pipe(**request(generator=generator)).frames


def test_ranks_that_run_the_script_follow_the_leaders_gpu_generator(ranks, folder, stock, devices):
    expected = stock().to("cuda")(**request(generator=torch.Generator("cuda").manual_seed(0))).frames
    for ours in ranks(2, devices).run(generate, folder(), devices):
        assert_same(ours, expected.cpu())


def train(mesh, config):
    loop.train(RunSpec.of(read_config(config)), mesh)


@pytest.mark.parametrize("settings", [{}, {"causal": True, "block_frames": 1}], ids=["whole", "causal"])
def test_training_in_bf16_follows_the_curve_of_fp32_on_a_cpu(ranks, folder, tmp_path, devices, settings):
    write_clips(tmp_path / "clips")
    base = files.write_transformer(tmp_path / "wan", models.transformer(**files.REAL_HEADS), "bf16")
    settings = {**settings, "transformer": str(base), "steps": 4, "batch_size": 2, "learning_rate": 1e-3}
    settings |= {"sharding": "none" if devices == "cuda:0,cuda:0" else "full", "sample_prompts": "a heron"}
    ranks(2, devices).run(train, write_config(tmp_path, folder(), "ours", **settings))
    train(Mesh.solo(CPU), write_config(tmp_path, folder(), "exact", **settings))
    assert dict(curve(tmp_path / "ours")) == pytest.approx(dict(curve(tmp_path / "exact")), rel=2e-2)


def test_a_stream_is_that_of_the_cpu(folder, devices):
    def video(on):
        with wan_sp.WanSPCausalPipeline.from_pretrained(folder(), devices=on).to(on[:4]) as pipe:
            return pipe(**request(prompt={0: "a", 2: "b"}, num_frames=57), recipe="longlive").frames.cpu()

    assert_same(video(devices), video("cpu"))


@pytest.mark.parametrize(("name", "tolerance"), [("auto", 0.01), ("cudnn", 0.01), ("int8", 0.1)])
@torch.no_grad()
def test_a_kernel_attends_rightly_to_the_strided_views_of_a_message(name, tolerance):
    inputs = models.randn(4100, 3, 1, 3, 128).cuda().bfloat16().transpose(0, 2).unbind(1)
    exact = kernel_for("native")(*(x.float() for x in inputs))
    output = kernel_for(None if name == "auto" else name)(*inputs)
    assert (output - exact).norm() / exact.norm() < tolerance
