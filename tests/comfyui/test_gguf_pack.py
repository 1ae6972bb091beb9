"""A model from a loader that, like ComfyUI-GGUF's, names no file. The pack here is a small imitation."""

import gguf
import pytest
import torch
from safetensors.torch import load_file

import testbed.comfyui.in_process  # noqa: F401

# isort: split
import comfy.lora
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.utils

from support.comfyui.placed import placed
from wan_sp.nodes.comfy.weights import loading as comfy_loading
from wan_sp.nodes.common import watched
from wan_sp.nodes.common.weights.loading import loader_of, sample_weights
from wan_sp.nodes.common.weights.patches import patches_of
from wan_sp.nodes.host.model import parallelize
from wan_sp.nodes.host.settings import Settings
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.weights.placement_choice import Demand


class Marked(torch.Tensor):
    tensor_type = gguf.GGMLQuantizationType.F32


class Operations(comfy.ops.manual_cast):
    class Linear(comfy.ops.manual_cast.Linear):
        def _load_from_state_dict(self, tensors, prefix, *_):
            self._parameters.update({leaf: tensors[prefix + leaf] for leaf in ("weight", "bias")})

        def forward(self, x):
            weight = self.weight.as_subclass(torch.Tensor).clone()
            weight = comfy.lora.calculate_weight(getattr(self.weight, "patches", []), weight, "")
            return torch.nn.functional.linear(x, weight, self.bias.as_subclass(torch.Tensor))


class GGUFModelPatcher(comfy.model_patcher.ModelPatcher):
    """It leaves a matrix's patches on the tensor, for each call to apply, and merges the others."""

    def patch_weight_to_device(self, key, *args, **kwargs):
        weight = comfy.utils.get_attr(self.model, key)
        if isinstance(weight, Marked) and weight.ndim == 2:
            weight.patches = self.patches.get(key, [])
        else:
            super().patch_weight_to_device(key, *args, **kwargs)

    def unpatch_model(self, device_to=None, unpatch_weights=True):
        for weight in self.model.parameters() if unpatch_weights else ():
            vars(weight).pop("patches", None)
        super().unpatch_model(device_to, unpatch_weights)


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
    monkeypatch.setattr(comfy_loading, "gguf_files", lambda: sorted(tmp_path.glob("*.gguf")))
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


@torch.inference_mode()
def test_it_goes_from_stock_with_a_lora_to_the_workers_and_back(base, files):
    """The LoRA changes biases too, which stock has merged by the time that the file is looked for."""

    def forward(patcher):
        return patcher.model.diffusion_model(x, torch.tensor([500.0]), text)

    def in_stock(patcher):
        comfy.model_management.load_models_gpu([patcher])
        return forward(patcher)

    def in_a_worker(patcher):
        comfy.model_management.load_models_gpu([patcher])
        weights = placed(own := patcher.engine._loader.load())
        samples = (sample_weights(watched.layers_of(x.model.diffusion_model)) for x in (patcher, own))
        assert next(samples) == next(samples)
        weights.set_patches(patches_of(patcher))
        weights.prepare(Group(CPU), "replicate", None, Demand(0))
        return forward(own)

    x, text = torch.randn(1, 16, 2, 4, 6), torch.randn(1, 8, 4096)
    plain, adapter = load(files["high"]), load_file(base / "models/loras/distilled q8.safetensors")
    distilled = comfy.sd.load_lora_for_models(plain, None, adapter, 1.0, 0)[0]
    without, expected = in_stock(plain), in_stock(distilled)
    assert not torch.allclose(without, expected, atol=0.01)
    embedded = plain.model.diffusion_model.text_embedding(text)

    torch.testing.assert_close(in_a_worker(ours := parallelize(distilled, Settings(sp_degree=2))), expected)
    assert torch.equal(ours.model.diffusion_model.text_embedding(text), embedded)
    assert torch.equal(in_stock(distilled), expected)
    torch.testing.assert_close(in_a_worker(parallelize(plain, Settings(sp_degree=2))), without)
    assert torch.equal(in_stock(plain), without)
    comfy.model_management.unload_all_models()
