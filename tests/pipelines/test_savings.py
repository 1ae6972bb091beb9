"""What each rank saves: the 5B model's timestep table, rotary tables, and waiting."""

import copy

import pytest
import torch
from diffusers import WanTransformer3DModel
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import wan_sp
from support import models
from support.models import assert_same, distance
from wan_sp.models.catalog import SIZES
from wan_sp.sp_backend.attention import ulysses
from wan_sp.sp_backend.group import Group, Transfer
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.tools.planner.counting import PeakMemory

SOLO = Mesh.solo(torch.device("cpu"))


def build(mesh, kind="5b", **options):
    model = models.transformer(kind)
    if mesh:
        wan_sp.parallelize_transformer(model, mesh, **options)
    return model


def by_frame(batch=2, frames=3, height=6, width=10):
    inputs = models.transformer_inputs("5b", batch, frames, height, width)
    timestep = 300 * models.randn(batch, frames).abs()
    return inputs | {"timestep": timestep.repeat_interleave((height // 2) * (width // 2), dim=1)}


def train(mesh, size):
    model, rows = build(mesh), []
    model.enable_gradient_checkpointing()
    model.condition_embedder.time_proj.register_forward_hook(lambda *x: rows.append(x[2].shape[:-1].numel()))
    outputs = [model(**inputs).sample for inputs in (by_frame(*size), by_frame(1, 2, 4, 4))]
    sum(output.square().mean() for output in outputs).backward()
    return rows[0], outputs[0], [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("degree", "size"), [(1, (2, 3, 7, 10)), (3, (2, 3, 6, 10)), (4, (2, 3, 2, 4))], ids=str
)
def test_the_timestep_table_has_a_row_for_each_frame(ranks, degree, size):
    _, expected, gradients = train(None, size)
    rows, outputs, shares = zip(*ranks(degree).run(train, size), strict=True)
    assert rows == (2 * 3,) * degree
    assert_same(outputs[-1], expected)
    torch.testing.assert_close([sum(x) for x in zip(*shares, strict=True)], gradients, rtol=1e-4, atol=1e-6)


@torch.no_grad()
def test_at_full_size_one_rank_needs_a_quarter_less_memory_than_stock():
    peaks = []
    with FakeTensorMode():
        model = WanTransformer3DModel(**{**SIZES["5B"].config, "num_layers": 1})
        for name, x in model.named_parameters():
            if not {*name.split(".")} & {*model._keep_in_fp32_modules}:
                x.data = x.data.bfloat16()
        video, text = (torch.empty(x, dtype=torch.bfloat16) for x in ((1, 48, 31, 44, 80), (1, 512, 4096)))
        for _ in range(2):
            with PeakMemory() as memory:
                model(video, torch.empty(1, 27_280), text)
            peaks.append(memory.peak)
            wan_sp.parallelize_transformer(model, SOLO)
    assert peaks[1] < 0.75 * peaks[0]


@torch.no_grad()
@pytest.mark.parametrize("where", ["", "blocks.1", "blocks.0.attn1", "proj_out"])
def test_on_one_rank_a_scripts_hook_sees_the_stock_shapes(where):
    shapes = []
    for model in (build(None), build(SOLO)):
        model.get_submodule(where).register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
        model(*by_frame().values())
    assert shapes[0] == shapes[1]


@pytest.mark.exhaustive
@torch.no_grad()
@pytest.mark.parametrize("what", ["whole", "blocks"])
def test_on_one_rank_it_still_compiles_to_one_graph(what):
    model = build(SOLO)
    if what == "whole":
        model = torch.compile(model, backend="eager", fullgraph=True)
    else:
        model.compile_repeated_blocks(backend="eager", fullgraph=True)
    for inputs in (by_frame(), models.transformer_inputs("5b", 2, 3, 6, 10)):
        assert_same(model(**inputs).sample, build(None)(**inputs).sample)
    torch.compiler.reset()


def test_a_model_of_one_rank_can_still_be_handed_to_workers(ranks, stock, video):
    ranks(2)
    with (
        wan_sp.WanSPPipeline.from_pipe(stock("5b"), sp_degree=1, devices="cpu") as alone,
        wan_sp.WanSPPipeline.from_pipe(alone, sp_degree=2) as pipe,
    ):
        assert_same(pipe(**models.request("5b")).frames, video("5b"))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.append(func.overloadpacket.__name__)
        self.shapes.append(getattr(result, "shape", None))
        return result


@torch.no_grad()
def tables_made(mesh):
    """For the same video again, another, the first, and after a change to the angles."""
    model, made, outputs = build(mesh, "t2v"), [], []
    for turn, (frames, width) in enumerate([(3, 10), (3, 10), (5, 6), (3, 10), (3, 10)]):
        if turn == 4:
            model.rope.freqs_sin.neg_()
        with Operators() as seen:
            outputs.append(model(**models.transformer_inputs("t2v", 1, frames, 6, width)).sample)
        made.append((frames, 3, width // 2, 12) in seen.shapes)
    return made, outputs


@pytest.mark.parametrize("degree", [1, 2])
def test_a_rotary_table_is_made_once_for_each_video(ranks, degree):
    always, expected = tables_made(None)
    assert always == [True] * 5
    for made, outputs in ranks(degree).run(tables_made):
        assert made == [True, False, True, True, True]
        torch.testing.assert_close(outputs, expected, rtol=0, atol=models.TOLERANCE)


def test_a_table_made_for_inference_is_not_used_in_training():
    model, inputs = build(SOLO, "t2v"), models.transformer_inputs("t2v", 1, 3, 6, 10)
    with torch.inference_mode():
        model(**inputs)
    for each in (model, copy.deepcopy(model)):
        each(**inputs).sample.sum().backward()
        assert each.blocks[0].attn1.to_q.weight.grad.any()


WAITING = {"_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "index", "lift_fresh"}
"""On a GPU, these read a value from it, or copy one from the host."""


@torch.no_grad()
def waits(mesh, kind, fp8):
    model = build(mesh, kind, fp8_exchange=fp8)
    inputs = by_frame(1) if kind == "5b" else models.transformer_inputs(kind, 1, 3, 6, 10)
    if kind == "vace":
        inputs["control_hidden_states"] = inputs["control_hidden_states"][..., :4, :]
    with Operators() as seen:
        model(**inputs)
    first_work = seen.names.index("convolution")
    return [
        [name for name in part if name in WAITING]
        for part in (seen.names[:first_work], seen.names[first_work:])
    ]


@pytest.mark.parametrize(("kind", "fp8"), [("t2v", True), ("i2v", False), ("vace", False), ("5b", False)])
def test_a_forward_never_waits_for_its_device_once_it_has_given_it_work(ranks, kind, fp8):
    assert ranks(3).run(waits, kind, fp8) == [[["equal"] * (kind == "5b"), []]] * 3


@torch.no_grad()
def order_of_events(mesh, speeds):
    """In the first block: q and o are projections, > is a message's start, and < the wait for one."""
    model, events = build(mesh and mesh.at_speeds(speeds), "t2v"), []
    start, wait = Group.start_all_to_all, Transfer.wait
    attn = model.blocks[0].attn1
    for layer, letter in ((attn.to_q, "q"), (attn.to_out[0], "o"), (model.blocks[0].attn2, "|")):
        layer.register_forward_pre_hook(lambda *_, letter=letter: events.append(letter))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ulysses, "PIECE_TOKENS", 5)
        patch.setattr(Group, "start_all_to_all", lambda *args: events.append(">") or start(*args))
        patch.setattr(Transfer, "wait", lambda transfer: events.append("<") or wait(transfer))
        output = model(**models.transformer_inputs("t2v", 2, 3, 6, 10)).sample
    return "".join(events).partition("|")[0], output


@pytest.mark.parametrize("speeds", [(1, 1), (1, 0.07, 0.001)], ids=str)
def test_the_first_queries_and_the_last_results_travel_behind_their_projections(ranks, speeds):
    results = ranks(len(speeds)).run(order_of_events, speeds)
    assert results[0][0].startswith(">>" + "q>" * 4)
    assert results[0][0].endswith("<o" * 4)
    for _, output in results:
        assert_same(output, order_of_events(None, None)[1])


def in_fp8(mesh, fp8):
    model = build(mesh, "t2v", fp8_exchange=fp8).bfloat16()
    inputs = {name: x.bfloat16() for name, x in models.transformer_inputs("t2v", 1, 3, 6, 10).items()}
    if fp8:
        with pytest.raises(wan_sp.WanSPError, match="fp8_exchange has no gradient"):
            model(**inputs)
    sent, start = [], Group.start_all_to_all
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(Group, "start_all_to_all", lambda *args: sent.append(args[1].nbytes) or start(*args))
        return model(**inputs).sample, sum(sent[:-1])  # The last is the output.


def test_fp8_exchange_halves_the_bytes_and_stays_near(ranks, load, video):
    (exact, _), (_, full), (rough, half) = (
        in_fp8(None, False),
        *(ranks(3).run(in_fp8, x)[0] for x in (False, True)),
    )
    assert half / full == 13 / 24  # A head of 12 values has one more byte.
    assert 0 < distance(rough, exact) < exact.abs().max() / 16
    ours = load(degree=3, fp8_exchange=True)(**models.request()).frames
    assert models.TOLERANCE < distance(ours, video()) < 1 / 16
