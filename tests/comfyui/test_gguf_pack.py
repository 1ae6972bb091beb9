"""A model from a loader that, like ComfyUI-GGUF's, names no file. The pack here is a small imitation."""

import gguf
import pytest
import torch
from safetensors.torch import load_file

import support.comfyui.in_process  # noqa: F401

# isort: split
import comfy.model_patcher
import comfy.ops
import comfy.sd

from wan_sp.nodes import watched
from wan_sp.nodes.weights import comfy_weights
from wan_sp.nodes.weights.loading import loader_of, sample_weights
from wan_sp.sp_backend.errors import UnsupportedError


class Marked(torch.Tensor):
    tensor_type = gguf.GGMLQuantizationType.F32


class Operations(comfy.ops.manual_cast):
    class Linear(comfy.ops.manual_cast.Linear):
        def _load_from_state_dict(self, tensors, prefix, *_):
            self._parameters.update({leaf: tensors[prefix + leaf] for leaf in ("weight", "bias")})


class GGUFModelPatcher(comfy.model_patcher.ModelPatcher):
    pass


def gguf_sd_loader(path):
    return {x.name: torch.tensor(x.data).as_subclass(Marked) for x in gguf.GGUFReader(path).tensors}, {}


def load(*paths):
    tensors = {key: x for path in paths for key, x in gguf_sd_loader(path)[0].items()}
    patcher = comfy.sd.load_diffusion_model_state_dict(tensors, {"custom_operations": Operations})
    patcher.__class__ = GGUFModelPatcher
    return patcher


@pytest.fixture
def files(base, tmp_path, monkeypatch):
    """Two experts with one header, a VACE module for them, and a download that was cut short."""
    whole = load_file(base / "models/diffusion_models/vace q8 dequantized.safetensors")
    high = {key: x for key, x in whole.items() if not key.startswith("vace")}
    contents = {"high": high, "low": high | {"blocks.2.ffn.0.weight": -high["blocks.2.ffn.0.weight"]}}
    contents["module"] = {key: x for key, x in whole.items() if key not in high}
    for name, tensors in contents.items():
        writer = gguf.GGUFWriter(tmp_path / f"{name}.gguf", "wan")
        for key, x in tensors.items():
            writer.add_tensor(key, x.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    (tmp_path / "cut short.gguf").write_bytes(b"GGUF")
    monkeypatch.setattr(comfy_weights, "gguf_files", lambda: sorted(tmp_path.glob("*.gguf")))
    return {name: tmp_path / f"{name}.gguf" for name in contents}


@pytest.mark.parametrize("names", [["high"], ["low"], ["low", "module"]], ids=" and ".join)
def test_its_files_are_found_by_their_bytes_and_loaded_alike(files, names):
    paths = [files[name] for name in names]
    loader = loader_of(patcher := load(*paths))
    assert loader.files == paths
    ours, again = (
        sample_weights(watched.layers_of(x.model.diffusion_model)) for x in (patcher, loader.load())
    )
    assert again == ours


def test_it_is_refused_if_only_the_other_experts_file_is_there(files):
    patcher = load(files["low"])
    files["low"].unlink()
    with pytest.raises(UnsupportedError, match="No GGUF file"):
        loader_of(patcher)
