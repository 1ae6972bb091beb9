"""Traces are held against arithmetic done by hand and against real tensors, and times against sums."""

import math
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from support import models
from support.flops import count_flops
from support.matrix import exhaustive
from wan_sp.models.source import assemble
from wan_sp.models.transformer.weight_placement import placement_of
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.planner.advice import advice
from wan_sp.tools.planner.baseline import Baseline
from wan_sp.tools.planner.counting import PeakMemory, Work, WorkCounter
from wan_sp.tools.planner.hardware import Link, Rates, named_machine
from wan_sp.tools.planner.planner import Planner, choose
from wan_sp.tools.planner.predictor import Predictor, group_rates
from wan_sp.tools.planner.simulator import Step, Trace, play
from wan_sp.tools.planner.tracing import DecoderTracer, TransformerTracer
from wan_sp.tools.planner.workload import ForwardWorkload, VideoWorkload
from wan_sp.weights import PLACEMENTS

SMALL = ForwardWorkload(
    {"num_attention_heads": 12, "attention_head_dim": 32, "ffn_dim": 1536, "num_layers": 2},
    (8, 48, 64),
    torch.float32,
)
CORE = Rates(matmul=5e10, attention=5e10, convolution=5e10, elementwise=5e9, from_host=5e9)
INSTANT = Link(math.inf, 0.0)


def flops(trace):
    return trace.work.total() - trace.work["elementwise"]


@pytest.fixture(scope="module")
def small():
    return Predictor(TransformerTracer(SMALL))


@pytest.mark.parametrize(
    ("name", "teraflops", "gpus", "gigabytes"),
    [("1.3B", 283, 2, 3.0), exhaustive("5B", 517, 8, 2.2), exhaustive("14B", 6523, 2, 31)],
)
def test_a_full_size_trace_has_the_known_work_and_traffic(name, teraflops, gpus, gigabytes):
    trace = TransformerTracer(VideoWorkload.of(name).forward).trace((1.0,) * gpus)
    assert flops(trace) * gpus / 1e12 == pytest.approx(teraflops, rel=0.01)
    assert trace.sent / 1e9 == pytest.approx(gigabytes, rel=0.01)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["flf2v", "vace", "animate"])
def test_a_trace_of_two_blocks_counts_what_a_real_forward_does(kind, monkeypatch):
    monkeypatch.setattr("wan_sp.tools.planner.tracing._IMAGE_TOKENS", models.IMAGE_TOKENS)
    model = models.transformer(kind, num_layers=4, **({"vace_layers": [0, 1, 3]} if kind == "vace" else {}))
    inputs = models.transformer_inputs(kind, 1, 3, 8, 12)
    inputs.pop("control_hidden_states_scale", None)
    text = inputs["encoder_hidden_states"].shape[1]
    forward = ForwardWorkload(
        dict(model.config), (3, 8, 12), torch.float32, text_tokens=text, model_cls=type(model)
    )
    traces = (TransformerTracer(replace(forward, in_comfyui=each)).trace() for each in (False, True))
    assert set(map(flops, traces)) == {count_flops(lambda: model(**inputs))}


@torch.no_grad()
def test_the_traced_peak_is_that_of_real_tensors():
    model = models.transformer(num_layers=4)
    inputs = models.transformer_inputs("t2v", 1, 4, 32, 32)
    with PeakMemory() as memory:
        model(**inputs)
    forward = ForwardWorkload(dict(model.config), (4, 32, 32), torch.float32, text_tokens=7)
    assert TransformerTracer(forward).trace().peak == pytest.approx(memory.peak, rel=0.1)


def test_element_wise_work_is_the_bytes_read_and_written():
    x, row = torch.ones(100, 10), torch.ones(10)
    with WorkCounter() as counter:
        torch.empty(100, 10).copy_((x + row.expand(100, 10)).view(10, 100).t())
    assert counter.work == Work(elementwise=(4000 + 40 + 4000) + (4000 + 4000))


def test_a_norm_counts_as_one_kernel_and_sage_attention_pays_for_quantizing():
    x = torch.ones(1, 2, 8, 16, dtype=torch.bfloat16)
    with WorkCounter(is_sage=True) as counter:
        F.scaled_dot_product_attention(F.rms_norm(x, [16]), x, x)
    assert counter.work == Work(sage=4 * x.numel() * 8, elementwise=(2 + 7.5) * x.nbytes)


FP8_BLOCK = ForwardWorkload(
    {"num_attention_heads": 4, "ffn_dim": 1024, "num_layers": 1}, (4, 32, 32), weights="fp8", text_tokens=16
)


def test_fp8_matmul_takes_the_blocks_layers_and_a_lora_costs_what_its_path_does():
    def tracer(**changes):
        return TransformerTracer(replace(FP8_BLOCK, fp8_matmul=True, **changes))

    tokens, plain = 4 * 16 * 16, tracer().trace().work
    assert plain["fp8_matmul"] == 2 * 512 * (tokens * (6 * 512 + 2 * 1024) + 16 * 2 * 512)
    beside = tracer(lora_rank=8)
    assert (beside.trace().work - plain)["matmul"] == 2 * 8 * (tokens * (7 * 512 + 1024) + 16 * 2 * 512)
    assert beside.merging == Work()
    merged = tracer(lora_rank=8, in_comfyui=True)
    assert flops(merged.trace()) == plain.total() - plain["elementwise"]
    assert merged.merging["matmul"] == 2 * 8 * 512 * (8 * 512 + 2 * 1024)


@pytest.mark.parametrize(("weights", "bits"), [(None, 16), ("fp8", 8), ("Q4_K", 4.5)])
def test_weights_take_what_their_placement_takes(weights, bits):
    config = {"num_attention_heads": 4, "ffn_dim": 1024, "num_layers": 3}
    forward = ForwardWorkload(config, (1, 4, 4), weights=weights)
    tracer, placement = (
        TransformerTracer(forward),
        placement_of(assemble(forward.checkpoint(), forward.dtype)),
    )
    assert tracer.blocks[0] == pytest.approx((8 * 512**2 + 2 * 512 * 1024) * bits / 8, rel=0.02)
    assert len({tracer.weights(each, 1) - placement.size(each) for each in PLACEMENTS}) == 1
    assert tracer.trace().peak > (512 * 4096 * 2 if weights else 0)  # A layer, dequantized.


def test_a_decode_has_the_known_work_of_each_frame():
    trace = DecoderTracer({}, (21, 60, 104)).trace()
    stocks, after_upsampling = 13.6, 1.126  # Those convolutions need 4 products where stock's take 9.
    assert flops(trace) / 1e12 == pytest.approx(20 * (stocks - after_upsampling * 5 / 9), rel=0.02)


def seconds_of(*events, placement="replicate", **options):
    """On two ranks that do one FLOP a second. Each event is its work, its name and its details."""
    trace = Trace([Step(Work(matmul=work), *rest) for work, *rest in events], 0)
    link = options.pop("link", Link(10.0, 0.0))
    return play([trace] * 2, [Rates(1, 1, 1, 1, from_host=5)] * 2, link, placement, **options)


def test_an_exchange_costs_only_what_work_does_not_hide():
    def exchange(size, **options):
        return seconds_of((1, "post", 0, size, size), (4, "wait", 0), (1, "end"), **options)

    assert exchange(30) == (6, 0)
    assert exchange(70) == (9, 3)
    assert exchange(30, is_hidden=False) == (9, 3)
    assert exchange(30, link=Link(10.0, 0.0, is_shared=True)) == (8, 2)
    assert exchange(30, link=Link(10.0, 2.0)) == (7, 1)
    assert seconds_of((0, "post", 0, 30, 30), (1, "post", 1, 30, 30), (0, "wait", 1)) == (6, 5)  # In turn.


def test_weights_come_one_block_ahead_after_self_attention():
    block = [(0, "block"), (10, "prefetch"), (3, "end")]
    assert seconds_of(*block * 3, blocks=[40] * 3) == (39, 0)
    assert seconds_of(*block * 3, blocks=[40] * 3, placement="shard") == (41, 2)
    assert seconds_of(*block * 3, blocks=[40] * 3, placement="offload") == (57, 8 + 5 + 5)
    assert seconds_of(*block * 3, blocks=[0, 0, 75], placement="offload") == (39, 0)  # Behind a whole block.
    assert seconds_of(*block * 3, blocks=[0, 0, 160], placement="shard") == (44, 5)


def test_a_block_takes_no_less_than_the_host_needs_to_launch_it():
    trace = Trace([Step(Work(), "block"), Step(Work(matmul=1), "end")] * 10, 0)
    rates = Rates(1, 1, 1, 1, 1, launches=1 / 3)
    seconds = [play([trace] * ranks, [rates] * ranks, INSTANT).seconds for ranks in (1, 2)]
    assert seconds == pytest.approx([9 * 3 + 1, 9 * 6 + 1])


@pytest.mark.parametrize("in_comfyui", [False, True])
def test_a_trace_takes_the_exchange_that_the_planned_link_calls_for(in_comfyui):
    predictor = Predictor(
        TransformerTracer(replace(FP8_BLOCK, fp8_matmul=True, is_sage=True, in_comfyui=in_comfyui))
    )
    rates = [CORE._replace(fp8_matmul=1e11, sage=1e11)] * 2
    output, values = 16 * 4 * 32 * 32, 4 * 16 * 16 * 512  # A rank's half, in bf16; one whole activation.
    assert predictor.tracer.trace((1, 1), 0, group_rates(rates, INSTANT)).sent == 2 * values + output
    assert predictor.step(rates, Link(1.0, 0.0)).seconds == pytest.approx(values / 2 + output, rel=1e-4)


def test_a_step_is_bound_by_work_on_a_fast_link_and_by_bytes_on_a_slow_one(monkeypatch):
    monkeypatch.setenv("WAN_SP_EXCHANGE", "ulysses")
    small = Predictor(TransformerTracer(SMALL))
    alone = small.step([CORE], INSTANT).seconds
    assert 1.9 < alone / small.step([CORE] * 2, INSTANT).seconds < 2
    exchanged = 2 * 4 * 6144 * 384 * 4 / 4 + 16 * 8 * 48 * 64 * 4 / 2  # Attention's four tensors, the output.
    assert small.step([CORE] * 2, Link(1e4, 0.0)).seconds == pytest.approx(exchanged / 1e4, rel=0.01)
    held = Link(450e6 / 8, is_shared=True)
    hidden, plain = (small.step([CORE] * 2, held, is_hidden=each) for each in (True, False))
    assert plain.waiting == pytest.approx(2 * exchanged / held.rate, rel=0.02)
    assert hidden.waiting < plain.waiting / 4


def test_cfg_groups_of_one_rank_send_nothing_and_hold_every_token(small):
    alone = small.step([CORE], INSTANT)
    cfg_parallel = small.step([CORE] * 2, Link(1.0), is_guided=True, cfg_parallel=True)
    assert cfg_parallel == (alone.seconds, 0, alone.memory * 2)
    with pytest.raises(InputError, match="even number"):
        small.step([CORE] * 3, INSTANT, is_guided=True, cfg_parallel=True)


def test_a_rank_at_half_speed_gets_a_third_of_the_work(small):
    rates, alone = [CORE, CORE.scaled(0.5)], small.step([CORE], INSTANT).seconds
    assert small.speeds(rates) == (1, 0.5)
    assert 1.35 < alone / small.step(rates, INSTANT).seconds < 1.5
    assert 0.95 < alone / small.step(rates, INSTANT, speeds=[1, 1]).seconds < 1


def test_gpus_are_read_by_name_or_by_numbers():
    mixed = named_machine("2x RTX 4090, h100,165.2/24/1008")
    assert [gpu.name for gpu in mixed.gpus] == ["4090", "4090", "H100", "165.2/24/1008"]
    assert mixed.gpus[3][1:3] == mixed.gpus[0][1:3]
    assert mixed.link == named_machine("2x4090").link
    assert named_machine("2xH100").link.rate > 10 * mixed.link.rate


def test_a_link_is_that_of_the_narrowest_slot_among_the_gpus_in_use():
    def links(*words):
        machine = named_machine(*words)
        return [round(machine.link_among(machine.gpus[:count]).rate / 1e9, 3) for count in (1, 2, 3)]

    assert links("3x4090", "x16,x8,x4") == [12, 6, 3]
    assert links("3x4090", "16", "5,4.0,3") == [12, 12, 6]  # The card itself is PCIe 4.0.
    assert links("5090,4090,4060Ti") == [24, 12, 6]
    assert links("3xH100", "x4") == links("3xH100")


@pytest.fixture(scope="module")
def planner():
    """The 14B's blocks, with a VAE that is quick to trace."""
    vae = {"base_dim": 4, "num_res_blocks": 0}
    video = replace(VideoWorkload.of("14B", width=832, height=480), vae=vae)
    config = {"num_attention_heads": 4, "attention_head_dim": 1280}  # Fewer exchanges to trace.
    return Planner(replace(video, forward=ForwardWorkload(config, video.forward.latents)))


def test_the_choice_follows_memory_and_the_link(planner):
    def options(gpus, **changes):
        best = choose(planner.candidates(replace(named_machine(gpus), **changes)))
        return best.options["sp_degree"], best.options["cfg_parallel"], best.division.placement

    assert options("2xH100")[::2] == (2, "replicate")
    assert options("2xH100", link=Link(1e8)) == (2, True, "replicate")
    assert options("4090") == (1, False, "offload")
    # With fast memory too, packing for the exchange costs under the 1% by which CFG parallel must win.
    assert options("2x165/24/3000", link=Link(1e12)) == (2, False, "shard")
    with pytest.raises(InputError, match="transformer is predicted to lack"):
        options("2x165/4/1008")


def test_experts_share_the_memory_in_a_short_run_and_evict_each_other_in_a_long_one(planner, monkeypatch):
    (gpu,) = named_machine("H100").gpus

    def candidate(gib, steps):
        monkeypatch.setattr(planner, "video", replace(planner.video, experts=2, is_guided=False, steps=steps))
        slow = gpu._replace(rates=gpu.rates._replace(from_host=1e9), memory=gib * GIB)
        return planner.predict([(1, slow)], INSTANT, False)

    roomy, short, long = candidate(79, 4), candidate(40, 4), candidate(40, 6)
    assert [(x.division.placement, x.is_cold) for x in (roomy, short, long)] == [
        ("replicate", False),
        ("offload", False),
        ("replicate", True),
    ]
    step, block = roomy.denoising.seconds / 4, planner.tracer.blocks[0]
    assert short.denoising.seconds == pytest.approx(4 * len(short.division.streamed) * block / 1e9, rel=0.05)
    evicted = 2 * planner.tracer.weights("replicate", 1) - 40 * GIB + HEADROOM_BYTES
    evicted += planner.tracer.trace().peak
    assert long.denoising.seconds == pytest.approx(4 * step + 2 * evicted / 1e9, rel=0.01)


def test_the_plan_is_near_what_was_measured_on_an_h100():
    """The figures are those of docs/performance.md. A half that works alone has 55% of the card's rates."""
    how = {"weights": "fp8", "fp8_matmul": True, "lora_rank": 64, "in_comfyui": True}
    planner = Planner(VideoWorkload.of("A14B", width=640, height=640, steps=4, guidance=1, **how))
    (whole,) = named_machine("H100").gpus

    def half(share):
        rates = whole.rates.scaled(share)._replace(launches=whole.rates.launches, fill=whole.rates.fill)
        return whole._replace(rates=rates, memory=23 * GIB)

    ours = planner.predict([(1.0, half(0.5))] * 2, Link(12e9), False)
    assert ours.division.placement == "shard"
    plans = planner.stock(whole), planner.stock(half(0.55)), ours
    assert [x.seconds for x in plans] == pytest.approx([18.1, 31.9, 13.8], rel=0.15)
    assert [x.seconds + x.loading for x in plans] == pytest.approx([26.5, 40.6, 31.0], rel=0.2)


def test_stock_comfyui_hides_the_weights_that_it_streams_until_the_slot_is_too_slow(planner):
    video = replace(planner.video, experts=2, is_guided=False, steps=4)
    baseline, (gpu,) = Baseline(video, planner.tracer), named_machine("H100").gpus
    weights, trace = baseline.tracer.weights("replicate", 1), baseline.tracer.trace()
    work, gpu = gpu.rates.seconds(trace.work), gpu._replace(stock_attention=1)

    def denoising(room, loads_in):
        """`room` is in experts, and `loads_in` the forwards' time in which a whole one arrives."""
        rates = gpu.rates._replace(from_host=weights / (loads_in * work))
        memory = round(room * weights) + trace.peak + HEADROOM_BYTES
        seconds, *rest, _ = baseline.denoising(gpu._replace(rates=rates, memory=memory))
        return seconds / work, *rest

    assert denoising(2, 8) == pytest.approx((4, 0, False))
    assert denoising(1.5, 8) == pytest.approx((4 + 1 + 4 + 1, 0, True))
    assert denoising(0.5, 8) == pytest.approx((8 + 4 + 8 + 4, 0.5, True))
    assert denoising(0.5, 0.9) == pytest.approx((4, 0.5, True))


def test_gpus_that_lose_to_one_are_told_what_would_help(planner, monkeypatch):
    monkeypatch.setattr(planner, "video", replace(planner.video, is_guided=False))

    def lines(rate):
        machine = replace(named_machine("2xH100"), link=Link(rate))
        candidates = planner.candidates(machine)
        return "\n".join(advice(planner, machine, candidates, candidates[0].seconds))

    assert lines(1e11) == ""
    assert re.match(
        r"Several GPUs would lose to one: 2 give 0\.\d+x.*\n.*A link of \d GB/s .* 1\.", lines(2e9)
    )


@pytest.mark.exhaustive
def test_unequal_gpus_are_sorted_into_equal_cfg_groups(planner):
    *_, whole, cfg_parallel = planner.candidates(named_machine("2x50/80/500,2x100/80/1000"))
    assert whole.options["devices"] == "cuda:2,cuda:3,cuda:0,cuda:1"
    assert cfg_parallel.options["devices"] == "cuda:2,cuda:0,cuda:3,cuda:1"
    assert cfg_parallel.options["device_speeds"] == (1, 0.5, 1, 0.5)
    assert cfg_parallel.memory[0] > cfg_parallel.memory[1] > 26 * GIB


def test_a_folder_is_planned_as_its_pipeline_would_run(folder):
    five, animate = VideoWorkload.of(str(folder("5b"))), VideoWorkload.of(str(folder("animate")), frames=154)
    assert (five.forward.latents, five.forward.timestep_per_token, five.is_guided) == (
        (31, 44, 80),
        True,
        True,
    )
    assert (animate.forward.latents[0], animate.segments, animate.is_guided) == (21, 3, False)
