"""Ranks exchange data, and nothing that a peer sends is run."""

import json
import pickle
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import wan_sp
from wan_sp.sp_backend import wire
from wan_sp.sp_backend.consistency import check_same
from wan_sp.sp_backend.errors import InputError, UnsupportedError, WanSPError
from wan_sp.sp_backend.rates import GroupRates

PLAIN = [
    *(None, True, 2**70, 0.1, float("inf"), float("nan"), "", 'a "héron"\n\udc80', b"", b"\n\xff"),
    *((), (1, [2, (3,)]), {1}, frozenset("a"), range(1, 9, 2), {"tuple": [1]}, {(1, 2): 3, None: 4}),
    *(Path("a b/é.mp4"), {Path("a"): InputError("It is damaged.")}, GroupRates(1.0, 2.0, 3.0, 4.0)),
    *(torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1), torch.empty(2, 3, device="meta")),
    *(np.float32(0.1), np.float64(2), np.bool_(True), np.array(3), np.zeros((0, 2)), np.eye(2, 3, 1).T),
]


@pytest.mark.parametrize("value", PLAIN, ids=ascii)
def test_a_value_arrives_as_it_was(value):
    arrived = wire.decode(wire.encode(value) + b"padding")
    assert (type(arrived), repr(arrived)) == (type(value), repr(value))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int16, torch.float8_e4m3fn, torch.bfloat16, torch.cfloat]
)
def test_tensors_keep_their_values_and_their_layout(dtype):
    x = torch.arange(24).view(2, 3, 4).to(dtype)
    sent = [x.permute(2, 0, 1), x[:, 1:, ::2], x[1, 1, 1], x[:0], x[0, 0].expand(2, 4), x]
    arrived = wire.decode(wire.encode([b"odd", *sent]))[1:]
    for ours, theirs in zip(arrived, sent, strict=True):
        assert (ours.dtype, ours.shape, ours.tolist()) == (dtype, theirs.shape, theirs.tolist())
    assert arrived[0].stride() == sent[0].stride()


@pytest.mark.parametrize("value", [print, Fraction(1, 3), np.array([None])], ids=lambda x: type(x).__name__)
def test_other_objects_are_refused_by_name(value):
    with pytest.raises(UnsupportedError, match=f"A {type(value).__name__} cannot be sent"):
        wire.encode({"inside": [value]})


@pytest.mark.parametrize(
    "header",
    [
        {"record": ["pathlib", "Path", "a"]},
        {"record": ["wan_sp.sp_backend.wire", "Path", "a"]},
        {"record": ["wan_sp.sp_backend.wire", "decode", "a"]},
        {"record": ["wan_sp.install", "main"]},
        {"array": ["O", [1], 8]},
        {"tensor": ["load", [2], [0], 8]},
        {"tensor": ["torch.uint8", [2**40], [0], 2**40]},
        {"call": []},
        {},
    ],
    ids=str,
)
def test_a_message_can_name_nothing_but_data(header):
    modules = set(sys.modules)
    with pytest.raises(WanSPError, match="cannot be read"):
        wire.decode(json.dumps(header).encode() + b"\n" + bytes(8))
    assert set(sys.modules) == modules


@pytest.mark.parametrize("protocol", [0, 5])
def test_a_pickle_is_not_read(protocol):
    with pytest.raises(WanSPError, match="same version"):
        wire.decode(pickle.dumps(Fraction(1, 3), protocol))


@torch.inference_mode()
def exchange(mesh):
    group = mesh.sp
    return group.all_gather_object("long" * 999 * group.rank), group.broadcast_object(range(group.rank, 5))


def test_ranks_exchange_values_of_unequal_length(ranks):
    assert ranks(2).run(exchange) == [(["", "long" * 999], range(5))] * 2


def differ_in_an_object(outer):
    with wan_sp.init_mesh(devices="cpu") as mesh:
        check_same("a call", {"share": {"of": Fraction(1, 3)}}, mesh.sp)
        with pytest.raises(InputError, match=r"Fraction\(1, 3\).* but rank 1 has .*Fraction\(2, 3\)"):
            check_same("a call", {"share": {"of": Fraction(1 + mesh.sp.rank, 3)}}, mesh.sp)


def test_settings_that_are_not_data_are_still_compared(ranks):
    ranks(2).run(differ_in_an_object)
