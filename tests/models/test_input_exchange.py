"""Self-attention by the input exchange, against the stock model, and the choice between it and Ulysses."""

import contextlib
import logging
from unittest import mock

import pytest
import torch
from diffusers.models import attention_dispatch

import wan_sp
from support import models
from support.matrix import exhaustive, matrix
from support.models import assert_same, distance
from wan_sp.models.layers.formats import Format, Scales
from wan_sp.models.layers.linear import QuantizedLinear
from wan_sp.models.transformer import partial_attention
from wan_sp.ops.fused import FP8
from wan_sp.sp_backend.attention import input_exchange
from wan_sp.sp_backend.attention.choice import AttentionSize, choose_exchange
from wan_sp.sp_backend.attention.vote import Kernels
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.group import Group, GroupState
from wan_sp.sp_backend.rates import GroupRates

SIZE = (2, 3, 6, 10)
"""A batch of 2, with 45 tokens."""


@contextlib.contextmanager
def exchanging(group, exchange, rates=None):
    """Yield the sizes of what this rank sends in attention, which is cut into pieces however short."""
    sent = []
    all_to_all, send_recv = Group.start_all_to_all, Group.start_send_recv

    def by_all_to_all(group, send, sizes, *rest):
        sent.append(send.nbytes - sizes[group.rank] * send.itemsize)
        return all_to_all(group, send, sizes, *rest)

    def by_send_recv(group, send, receive):
        sent.append(sum(x.nbytes for x in send.values()))
        return send_recv(group, send, receive)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group.state, "exchange", exchange)
        patch.setattr(group.state, "rates", rates)
        patch.setattr(input_exchange, "PIECE_TOKENS", 1)
        patch.setattr(Group, "start_all_to_all", by_all_to_all)
        patch.setattr(Group, "start_send_recv", by_send_recv)
        yield sent
    del sent[-1]  # The output's gather.


@torch.no_grad()
def run(model, mesh, kind="t2v", exchange="input", size=SIZE, rates=None):
    """Return the output, and the bytes that attention sent."""
    inputs = models.transformer_inputs(kind, *size)
    inputs = {name: x if name == "timestep" else x.to(model.dtype) for name, x in inputs.items()}
    if mesh is None:
        return model(**inputs).sample, 0
    wan_sp.parallelize_transformer(model, mesh)
    with exchanging(mesh.sp, "ulysses"):
        model(**inputs)  # The next forward finds the rotary table cached.
    with exchanging(mesh.sp, exchange, rates) as sent:
        output = model(**inputs).sample
    return output, sum(sent)


def checked(model, mesh, kind="t2v", size=SIZE, takes_input=True):
    """Return the output, once it is clear which exchange gave it."""
    init = input_exchange.InputExchange.__init__
    with mock.patch.object(input_exchange.InputExchange, "__init__", autospec=True, side_effect=init) as made:
        output, _ = run(model, mesh, kind, size=size)
    assert made.called == bool(mesh and takes_input)
    return output


def forward(mesh, kind, backend="native", dtype=torch.float32, speeds=(1, 1, 1, 1)):
    model = models.transformer(kind).to(dtype)
    with attention_dispatch.attention_backend(backend):
        return checked(model, mesh and mesh.at_speeds(speeds[: mesh.size]), kind)


@matrix(kind=["t2v", "i2v", "5b", "vace", "animate"], degree=[2, 3, 4], backend=["native", "_native_math"])
def test_the_output_is_stocks_with_or_without_a_log_sum_exp(ranks, kind, degree, backend):
    for output in ranks(degree).run(forward, kind, backend, torch.float32, (1, 0.4, 1, 0.7)):
        assert_same(output, forward(None, kind))


def test_bf16_is_as_near_to_fp32_as_stock(ranks):
    exact, stock = forward(None, "t2v"), forward(None, "t2v", dtype=torch.bfloat16)
    ours = ranks(2).run(forward, "t2v", "native", torch.bfloat16)[0]
    assert distance(ours, exact) <= 2 * distance(stock, exact)


def unusual(mesh, case):
    model = models.transformer()
    if case == "a hooked rope":
        model.rope.register_forward_hook(lambda *call: tuple(x.flip(1) for x in call[2]))
    elif case == "compiled" and mesh:
        wan_sp.parallelize_transformer(model, mesh)
        model.compile_repeated_blocks(backend="eager")
    elif case == "one rank's layers take no pieces" and mesh and mesh.sp.rank:
        layer = model.blocks[0].attn1.to_k
        layer.forward = layer.forward
    elif case == "one rank has another kernel" and mesh and mesh.sp.rank:
        model.blocks[0].attn1.set_attention_backend("_native_math")
    elif case == "fused":
        model.fuse_qkv_projections()
    size = (1, 3, 2, 2) if case == "a rank with no token" else SIZE
    return checked(model, mesh, size=size, takes_input=case not in ("fused", "a rank with no token"))


@pytest.mark.parametrize(
    "case",
    [
        "a hooked rope",
        exhaustive("compiled"),
        "fused",
        "a rank with no token",
        "one rank's layers take no pieces",
        "one rank has another kernel",
    ],
)
def test_unusual_models_and_sizes_give_stocks_output(ranks, case):
    assert_same(ranks(2).run(unusual, case)[0], unusual(None, case))


def in_fp8(mesh, exchange, case):
    model = models.transformer()
    for attn in (block.attn1 for block in model.blocks):
        for name in ("to_k", "to_v"):
            scale = torch.tensor([0.003 if case == "two scales" and name == "to_v" else 0.002])
            stored_as, linear = Format(FP8, Scales(input=scale), allows_matmul=True), getattr(attn, name)
            setattr(attn, name, QuantizedLinear(linear, linear.weight.to(FP8).view(torch.uint8), stored_as))
            getattr(attn, name).low_bit_matmul = not (case == "one rank cannot" and mesh.sp.rank == 1)
    if case == "hooked after the vote":
        hook_while_it_runs(model.blocks[-1], lambda _, args: args[0] / 2)
    if case == "one rank is hooked after the vote" and mesh.sp.rank == 0:
        hook_while_it_runs(model.blocks[-1], lambda _, args: None)
    return run(model, mesh, exchange=exchange, size=(2, 3, 4, 8))


def hook_while_it_runs(block, hook):
    handles, to_k = [], block.attn1.to_k
    block.register_forward_pre_hook(lambda *_: handles.append(to_k.register_forward_pre_hook(hook)))
    block.register_forward_hook(lambda *_: handles.pop().remove())


@pytest.mark.parametrize(
    ("case", "share"), [("one scale", 1 / 8), ("two scales", 1 / 2), ("one rank cannot", 1 / 2)]
)
def test_two_ranks_send_half_and_fp8_only_where_it_changes_nothing(ranks, case, share):
    (ulysses, all_bytes), (output, sent) = (ranks(2).run(in_fp8, x, case)[0] for x in ("ulysses", "input"))
    assert sent == share * all_bytes
    if case != "one rank cannot":  # Then it matters which rank projects a key.
        assert_same(output, ulysses)


@pytest.mark.parametrize("case", ["hooked after the vote", "one rank is hooked after the vote"])
def test_a_layer_that_is_hooked_after_the_vote_gets_its_input_unrounded(ranks, case):
    ulysses, output = (ranks(2).run(in_fp8, x, case)[0][0] for x in ("ulysses", "input"))
    assert_same(output, ulysses)


def count_votes(mesh):
    with mock.patch.object(Group, "all", autospec=True, side_effect=Group.all) as vote:
        checked(models.transformer(num_layers=3), mesh)
    return vote.call_count


def test_the_ranks_vote_once_in_a_forward(ranks):
    assert ranks(2).run(count_votes) == [1, 1]


def order_of_events(mesh):
    events, model, wait = [], models.transformer(num_layers=1), input_exchange.InputExchange.pieces
    kernel = partial_attention._partial_kernel("native", CPU, torch.float32, model.config.attention_head_dim)

    def pieces(exchange):
        for piece in wait(exchange):
            events.append("arrives")
            yield piece

    with (
        mock.patch.object(input_exchange.InputExchange, "pieces", pieces),
        mock.patch.object(partial_attention, "_partial_kernel") as found,
    ):
        found.return_value = lambda *inputs: events.append("attend") or kernel(*inputs)
        run(model, mesh)
    return events


def test_attention_runs_on_what_is_there_while_the_rest_travels(ranks):
    assert ranks(2).run(order_of_events)[0] == ["attend"] + ["arrives", "attend"] * 4


@pytest.mark.parametrize(
    ("lse", "is_used"),
    [(lambda x: x, True), (lambda x: x.transpose(1, 2), True), (lambda x: x * 1.4427, False), (None, False)],
    ids=["heads first", "tokens first", "to base 2", "none"],
)
def test_a_kernels_log_sum_exp_is_tried_before_it_is_trusted(monkeypatch, lse, is_used):
    stock, keys = partial_attention.dispatch_attention_fn, []

    def sage(query, key, value, attention_kwargs=None, backend=None):
        keys.append(key.shape[1])
        output, scores = stock(query, key, value), torch.einsum("bqhd,bkhd->bhqk", query, key) / 8
        return (output, lse(scores.logsumexp(-1))) if attention_kwargs else output

    monkeypatch.setattr(partial_attention, "dispatch_attention_fn", sage)
    monkeypatch.setattr(partial_attention, "_partial_kernel", partial_attention._partial_kernel.__wrapped__)
    query, key, value = (models.randn(1, 9, 3, 64, seed=seed) for seed in range(3))
    pieces = zip(key.split(5, 1), value.split(5, 1), strict=True)
    assert_same(partial_attention.attend_in_pieces(query, pieces, "sage"), stock(query, key, value))
    assert keys[-1] == (4 if is_used else 9)


def test_keys_with_a_large_mean_cost_sage_no_accuracy(monkeypatch):
    def sage(query, key, value):
        """It takes the keys' mean out, and puts it back into the log-sum-exp in bf16."""
        mean = key.mean(1, keepdim=True)
        scores = torch.einsum("bqhd,bkhd->bqhk", query, key - mean) / 8
        correction = (query * mean).sum(-1).bfloat16().float() / 8
        return torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), value), scores.logsumexp(-1) + correction

    monkeypatch.setattr(partial_attention, "_partial_kernel", lambda *_: sage)
    query, key, value = (models.randn(1, 400, 2, 64, seed=seed) + 3 * (seed < 2) for seed in range(3))
    pieces, whole = list(zip(key.split(100, 1), value.split(100, 1), strict=True)), sage(query, key, value)[0]
    centred, plain = (partial_attention.attend_in_pieces(query, pieces, name) for name in ("sage", "flash"))
    assert distance(centred, whole) < distance(plain, whole) / 20


def choice(link, agree=lambda: Kernels(is_8_bit=True), tokens=32760, ranks=2, **more):
    """For the 14B model on RTX 4090s."""
    state = GroupState(rates=GroupRates(link * 1e9, 12e9, 165e12, 165e12))
    group = Group(CPU, tuple(range(ranks)), state=state)
    return choose_exchange(AttentionSize(1, (tokens // ranks,) * ranks, 40, 5120, 2, **more), group, agree)


def test_the_choice_follows_the_link():
    assert [choice(link) for link in (25, 12, 3)] == ["ulysses", "ulysses", "input"]
    assert choice(3, lambda: Kernels(rounds_input=True)) == "8-bit input"
    assert choice(12, lambda: Kernels(True, True, rounds_input=True)) == "ulysses"
    assert choice(25, lambda: pytest.fail("It cannot matter.")) == "ulysses"
    assert choice(3, ranks=8) == choice(3, tokens=100) == choice(3, None) == "ulysses"


def test_fp8_exchange_gives_way_to_an_input_of_half_its_bytes():
    assert choice(3, in_fp8=True) == "ulysses"
    assert choice(3, lambda: Kernels(True, rounds_input=True), in_fp8=True) == "8-bit input"


def test_heads_that_travel_all_at_once_give_way_to_the_input_on_a_faster_link():
    assert [choice(12, is_staged=x) for x in (True, False)] == ["ulysses", "input"]


def test_a_link_that_loses_to_one_gpu_is_said_once_with_what_would_help(caplog):
    with caplog.at_level(logging.WARNING):
        for link in (3, 0.5, 0.5):
            choice(link)
        choice(1.5)
        choice(1.5, None)  # Ulysses alone loses sooner.
    message, other = caplog.messages
    assert "only 1.5 GB/s" in other
    assert "only 0.5 GB/s, so for this video 2 are likely to be slower than one. Put each card in" in message


def rates_and_bytes(mesh):
    slow = GroupRates(1e3, 1e9, 1e12, 1e12)
    return mesh.sp.state.rates, [
        run(models.transformer(), mesh, "t2v", "auto", SIZE, x)[1] for x in (None, slow)
    ]


def test_ranks_agree_on_their_measured_rates_and_act_on_a_slow_link(ranks):
    (rates, (usual, on_slow_link)), (others, _) = ranks(2).run(rates_and_bytes)
    assert rates == others
    assert min(rates) > 1e6
    assert on_slow_link < 0.6 * usual
