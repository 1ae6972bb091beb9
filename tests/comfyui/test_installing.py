"""A clone in custom_nodes, and requirements.txt."""

import json
import re
import shutil
import sys
from importlib.metadata import version

import pytest

from support.processes import python
from testbed.comfyui.graphs import Ours, Stock, assert_same, decode, sample, t2v
from testbed.comfyui.server import ROOT, NodeError, Server

NODES = {
    "WanSPSettings": (
        ["sp_degree"],
        [
            "devices",
            "attention_backend",
            "compute_dtype",
            "weight_placement",
            "fp8_matmul",
            "cfg_parallel",
            "device_speeds",
            "fp8_exchange",
        ],
        "WAN_SP_SETTINGS",
    ),
    "WanSPParallelize": (["model"], ["settings"], "MODEL"),
    "WanSPParallelizeVAE": (["vae"], ["split", "halo_latents", "settings"], "VAE"),
    "WanSPModelLoader": (["unet_name", "weight_dtype"], ["settings"], "MODEL"),
    "WanSPVAELoader": (["vae_name"], ["split", "halo_latents", "settings"], "VAE"),
}


def test_requirements_left_torch_and_transformers_alone_and_we_run_on_the_floors():
    assert sys.version_info[:2] == (3, 10)
    floors = {"torch": "2.10", "transformers": "4.57", "diffusers": "0.36"}
    assert {name: version(name).rpartition(".")[0] for name in floors} == floors
    assert version("huggingface-hub").startswith("0."), "transformers 4 refuses to start with a later one"


def test_the_script_that_comfyui_manager_runs_changes_nothing_that_is_sound(tmp_path):
    done = python(ROOT / "install.py", cwd=tmp_path, env={"PIP_NO_INDEX": "1", "PIP_DRY_RUN": "1"})
    assert "already satisfied: torch==2.10" in done.stdout
    assert "Would install" not in done.stdout


def test_loading_imports_no_library_and_changes_no_setting_and_a_second_copy_is_refused(base, tmp_path):
    clone = base / "custom_nodes/wan-sp"
    done = python(
        ROOT / "benchmarks/testbed/comfyui/load_plugin.py",
        clone,
        shutil.copytree(clone, tmp_path / "copy"),
        cwd=tmp_path,
    )
    first, second = map(json.loads, done.stdout.splitlines())
    assert (first["loaded"], first["changed settings"]) == (True, False)
    assert set(first["imported"]) - {"tomli"} == {"wan_sp"}  # With that, ComfyUI reads our pyproject.toml.
    assert not second["loaded"]
    assert "Another copy of wan-sp is already loaded" in done.stderr


def test_a_missing_library_is_named_on_the_loader_with_the_command_that_installs_it(base, tmp_path):
    (tmp_path / "gguf.py").write_text("raise ModuleNotFoundError(\"No module named 'gguf'\")")
    with Server(base, libraries=tmp_path) as server, pytest.raises(NodeError) as raised:
        server.run(t2v(Ours()))
    assert raised.value.node == "WanSPModelLoader"
    assert "'gguf'" in raised.value.message
    assert f'-r "{base}/custom_nodes/wan-sp/requirements.txt"' in raised.value.message


def test_a_torch_that_is_too_old_is_named_on_the_loader(server):
    real = server.ask_workers("swap torch version", "2.9.1+cu130")
    try:
        with pytest.raises(NodeError, match=r"PyTorch 2\.10 or later, not 2\.9\.1"):
            server.run(t2v(Ours(5)))
    finally:
        server.ask_workers("swap torch version", real)


@pytest.mark.parametrize("name", NODES)
def test_a_node_keeps_its_inputs_in_order_and_explains_each(server, name):
    """Saved workflows hold the widgets' values by position."""
    info = server.get(f"/object_info/{name}")[name]
    assert (info["input_order"]["required"], info["input_order"]["optional"], *info["output"]) == NODES[name]
    page = server.get(f"/extensions/wan-sp/docs/{name}.md")
    for input_name, (_, options) in {**info["input"]["required"], **info["input"]["optional"]}.items():
        assert options["tooltip"]
        assert f"`{input_name}`" in page


def test_the_model_loader_offers_what_the_stock_one_does_and_gguf(server):
    stock, ours = (
        server.get(f"/object_info/{name}")[name]["input"]["required"]
        for name in ("UNETLoader", "WanSPModelLoader")
    )
    assert ours["weight_dtype"][1]["options"] == stock["weight_dtype"][0]
    assert ours["unet_name"][1]["options"] == sorted([*stock["unet_name"][0], "q8.gguf", "vace q8.gguf"])


def install_broken(folder, name, version):
    (folder / name).mkdir(parents=True)
    (folder / name / "__init__.py").write_text(f"raise ImportError('DLL load failed importing {name}_cuda')")
    (folder / f"{name}-{version}.dist-info").mkdir()
    (folder / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def run_with_decode(server, loaders):
    return server.run(decode(loaders.vae(), t2v(loaders)))


@pytest.fixture
def crowded(base, tmp_path):
    """A ComfyUI with one more pack, which puts a folder of well-known names at the front of the path."""
    copy = shutil.copytree(base, tmp_path / "ComfyUI", ignore=shutil.ignore_patterns("*.log"))
    (pack := copy / "custom_nodes/Crowding").mkdir()
    start = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\nNODE_CLASS_MAPPINGS = {}"
    (pack / "__init__.py").write_text(start)
    for name in ("random", "utils", "torch", "comfy", "folder_paths", "diffusers", "gguf"):
        (pack / f"{name}.py").write_text(f"raise RuntimeError('the pack has a {name} of its own')")
    return copy


def test_workers_start_on_windows_among_other_packs_and_broken_kernels(crowded, tmp_path, monkeypatch):
    monkeypatch.setenv("SIMULATE", "windows")
    for name, release in {"flash_attn": "2.8.3", "sageattention": "2.2.0", "xformers": "0.0.33"}.items():
        install_broken(tmp_path / "libraries", name, release)
    with Server(crowded, libraries=tmp_path / "libraries") as server:
        assert_same(run_with_decode(server, Ours(2)), run_with_decode(server, Stock()))
        assert len(server.workers) == 2
    assert "flash_attn is installed but cannot be imported (DLL load failed" in server.log


@pytest.mark.exhaustive
def test_a_broken_library_that_we_do_not_need_is_named_in_place_of_our_requirements(base, tmp_path):
    install_broken(tmp_path, "bitsandbytes", "0.48.0")
    with Server(base, libraries=tmp_path) as server, pytest.raises(NodeError) as raised:
        server.run(sample(Ours().model("q8.gguf")))
    assert "bitsandbytes is installed but broken (DLL load failed" in raised.value.message
    assert "requirements.txt" not in raised.value.message


@pytest.mark.exhaustive
def test_without_torch_distributed_one_rank_works_and_two_say_why_they_are_one(base, monkeypatch):
    monkeypatch.setenv("SIMULATE", "windows no-distributed")
    with Server(base) as server:
        assert_same(run_with_decode(server, Ours(1)), run_with_decode(server, Stock()))
        assert_same(server.run(t2v(Ours(2))), server.run(t2v(Stock())))
        assert re.search(r"On one GPU.*needs torch\.distributed", server.log)
