"""The planner traces ComfyUI's own block."""

import os

import pytest

from support.processes import python

LATENTS = (4, 32, 32)
SIZE = {"dim": 512, "ffn_dim": 1024, "num_heads": 4, "num_layers": 4, "text_dim": 4096}
CONFIG = {"num_attention_heads": 4, "ffn_dim": 1024, "num_layers": 4}


def stock_and_planned(mesh):
    from testbed.comfyui.split_cost import on_meta, work_of
    from wan_sp.tools.planner.tracing import TransformerTracer
    from wan_sp.tools.planner.workload import ForwardWorkload

    forward = ForwardWorkload(CONFIG, LATENTS, in_comfyui=True, has_comfyui=True)
    stock = work_of(on_meta("t2v", LATENTS, **SIZE))[0].trace
    return dict(stock.work), dict(TransformerTracer(forward).trace().work)


def test_one_rank_does_the_work_of_stock_comfyui(workers):
    stock, planned = workers(1).run(stock_and_planned)[0]
    assert planned == pytest.approx(stock, rel=0.01)


def bytes_sent(mesh, link):
    import testbed.comfyui.split  # noqa: F401 - it imports ComfyUI
    from wan_sp.sp_backend.rates import GroupRates
    from wan_sp.tools.planner.tracing import TransformerTracer
    from wan_sp.tools.planner.workload import ForwardWorkload

    how = {"fp8_matmul": True, "is_sage": True, "in_comfyui": True, "has_comfyui": True}
    tracer = TransformerTracer(ForwardWorkload(CONFIG, LATENTS, weights="fp8", **how))
    return tracer.trace((1.0, 1.0), 0, GroupRates(link=link, from_host=5e9, matmul=5e10, attention=5e10)).sent


@pytest.mark.parametrize(("link", "bytes_a_value"), [(1e15, 2), (1.0, 0.5)], ids=["Ulysses", "8-bit input"])
def test_two_ranks_take_the_exchange_that_the_link_calls_for(workers, link, bytes_a_value):
    output, values = 16 * 4 * 32 * 32, 4 * 16 * 16 * 512  # A rank's half, in bf16; one whole activation.
    assert workers(1).run(bytes_sent, link)[0] == 4 * values * bytes_a_value + output


@pytest.mark.exhaustive
def test_the_command_finds_the_comfyui_that_it_is_run_in(base):
    words = [
        "plan",
        "--model",
        "1.3B",
        "--comfyui",
        "--weights",
        "Q4_K",
        "--lora-rank",
        "8",
        "--cards",
        "2x4090",
        "--frames",
        "5",
    ]
    printed = python(base / "custom_nodes/wan-sp", *words, cwd=os.environ["COMFYUI_DIR"]).stdout
    assert "Predicted best" in printed
    assert "stands in" not in printed
