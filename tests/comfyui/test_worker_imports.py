"""A worker starts sooner for each library that it does without."""

import torch

import testbed.comfyui.in_process  # noqa: F401 - before ComfyUI

# isort: split
import comfy.utils

from support.ranks import execute
from testbed.comfyui.graphs import assert_same
from wan_sp.nodes.comfy.stock import load_stock, sample_one_step
from wan_sp.nodes.host.model import parallelize
from wan_sp.nodes.host.settings import Settings


def test_workers_behind_a_stock_loader_do_not_import_diffusers(base):
    lora = comfy.utils.load_torch_file(str(base / "models/loras/distilled.safetensors"))
    stock = load_stock(base / "models/diffusion_models/t2v fp8.safetensors", lora)
    generator = torch.Generator().manual_seed(0)
    noise, texts = (torch.randn(x, generator=generator) for x in ((1, 16, 3, 6, 10), (2, 1, 7, 4096)))
    ours = parallelize(stock, Settings(sp_degree=2))
    try:
        result = sample_one_step(ours, [noise], texts, {}, 1.0)
        check = "import sys; assert 'comfy' in sys.modules and 'diffusers' not in sys.modules"
        ours.pool.submit(execute, check, local=True).result()
    finally:
        ours.pool.close()
    assert_same(result, sample_one_step(stock, [noise], texts, {}, 1.0))
