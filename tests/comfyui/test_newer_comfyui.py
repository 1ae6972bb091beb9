"""What ComfyUI's process does in versions that are too new to run here, rebuilt on one that runs."""

import torch

import testbed.comfyui.in_process  # noqa: F401 - before ComfyUI

# isort: split
import comfy.sd
import comfy.utils
from comfy.cli_args import args

from testbed.comfyui.graphs import assert_same
from wan_sp.nodes.comfy import stock as comfy_stock
from wan_sp.nodes.host.model import parallelize
from wan_sp.nodes.host.settings import Settings


def test_no_allocation_graph_is_open_while_the_workers_run(base, monkeypatch):
    """H3's `forward` opens one around its wrappers, unless a flag forbids it. A hook decides the same."""
    monkeypatch.setattr(args, "disable_comfy_compiler", False, raising=False)
    stock = comfy.sd.load_diffusion_model(str(base / "models/diffusion_models/t2v.safetensors"))
    opens = []
    model = stock.model.diffusion_model
    model.register_forward_pre_hook(lambda *_: opens.append(not args.disable_comfy_compiler))
    generator = torch.Generator().manual_seed(0)
    noise, texts = (torch.randn(x, generator=generator) for x in ((1, 16, 3, 6, 10), (2, 1, 7, 4096)))
    ours = parallelize(stock, Settings(sp_degree=2))
    try:
        results = [comfy_stock.sample_one_step(x, [noise], texts, {}, 1.0) for x in (ours, stock)]
    finally:
        ours.pool.close()
    assert opens == [False, True]
    assert_same(*results)
