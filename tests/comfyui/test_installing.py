"""A clone in custom_nodes, and requirements.txt."""

import json
import shutil
import sys
from importlib.metadata import version

import pytest

from support.comfyui.graphs import Ours, t2v
from support.comfyui.server import ROOT, NodeError, Server
from support.processes import PROGRAMS, python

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
    done = python(PROGRAMS / "load_plugin.py", clone, shutil.copytree(clone, tmp_path / "copy"), cwd=tmp_path)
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
