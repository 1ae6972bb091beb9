"""A call by copy and restore does what the same call does on the caller's own objects."""

import collections
import dataclasses
import importlib
import itertools
import random
import sys
import threading
import types
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from wan_sp import WanSPError
from wan_sp.nodes.mirror import baseline
from wan_sp.nodes.mirror.callee import Incoming
from wan_sp.nodes.mirror.caller import Outgoing
from wan_sp.nodes.mirror.policy import Policy
from wan_sp.nodes.mirror.stand_ins import Interrupted, RetryState
from wan_sp.nodes.mirror.tensors import SMALL_BYTES, RemoteTensor, TensorRegistry, TensorStore
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.pool.serialization import pack, unpack
from wan_sp.weights.edits import digest

LARGE = SMALL_BYTES


def copied(value):
    return unpack([bytearray(each) for each in pack(value)])


class Link:
    """Both ends in one process. Only bytes pass between them."""

    def __init__(self, **policy):
        self.store, self.sent, self.fetched, self.attempts = TensorStore(), 0, 0, 0
        self.registry = TensorRegistry(self.fetch)
        self.policy = Policy(
            lambda module: module.__name__.startswith(("plugin", "test_", "tests")), **policy
        )

    def fetch(self, key):
        self.fetched += 1
        return self.store[key].clone()

    def __call__(self, function, *args):
        answers = []
        while True:
            self.attempts += 1
            outgoing = Outgoing((function, args, answers), self.policy, self.registry, CPU)
            for payloads, dropped in outgoing.updates():
                self.sent += len(payloads)
                self.store.update_from(copied(payloads), dropped, CPU)
            incoming = Incoming(outgoing.body, self.store, CPU)
            incoming.watch()
            retry = RetryState(list(incoming.value[2]))
            with retry.active(), suppress(Interrupted):
                result = incoming.value[0](*incoming.value[1])
            if not retry.question:
                return outgoing.read(copied(incoming.reply(result)))
            answers = [*answers, *outgoing.answer(copied(incoming.ask(retry.question)))]


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Log(list):
    pass


def holdings():
    held = types.SimpleNamespace(by_name={"a": 1, "b": 2}, seen={1}, recent=collections.deque(maxlen=2))
    held.slotted, held.log, held.array, held.bytes = Slotted(), Log(), np.zeros(3), bytearray(b"a")
    held.generators = random.Random(1), np.random.default_rng(2), torch.Generator().manual_seed(3)
    held.small, held.large, held.same = torch.zeros(2), torch.zeros(LARGE), held.by_name
    return held


def draw(held):
    own, of_numpy, of_torch = held.generators
    held.log.append((own.random(), of_numpy.random(), torch.rand((), generator=of_torch).item()))


STEPS = [
    draw,
    lambda held: held.by_name.update(a=held.by_name.pop("a") + 1),
    lambda held: held.same.setdefault(len(held.same), held.seen),
    lambda held: held.seen.add(len(held.seen) + 1),
    lambda held: held.recent.append(len(held.log)),
    lambda held: setattr(held.slotted, "count", held.slotted.count + 1),
    lambda held: setattr(held.log, "note", Slotted(len(held.log))),
    lambda held: vars(held.log).pop("note", None),
    lambda held: held.array.__iadd__(1),
    lambda held: held.bytes.append(len(held.log)),
    lambda held: held.small.data.add_(1),
    lambda held: held.large[len(held.log)].add_(held.small.sum() + 1).item(),
    lambda held: held.large.copy_(held.large.roll(1)),
    lambda held: setattr(held, "large", held.large * 2 + 1),
    lambda held: setattr(held, "small", held.large[:2].clone()),
]


def contents(held):
    tensors = held.small.tolist(), held.large[:40].tolist(), held.large.sum().item()
    containers = list(held.by_name.items()), held.seen, list(held.recent), held.log, vars(held.log)
    return tensors, containers, held.slotted, held.array.tolist(), held.bytes, held.same is held.by_name


@given(st.lists(st.tuples(st.integers(0, len(STEPS) - 1), st.booleans()), max_size=12))
def test_any_mix_of_calls_here_and_there_leaves_the_state_of_calls_here(steps):
    ours, right, link = holdings(), holdings(), Link()
    for index, is_there in steps:
        link(STEPS[index], ours) if is_there else STEPS[index](ours)
        STEPS[index](right)
    assert contents(ours) == contents(right)


def test_a_large_tensor_travels_once_and_comes_back_only_when_used():
    link, state = Link(), {"given": torch.ones(LARGE)}

    def step(state):
        state["made"] = state["given"] + state.get("made", 0)

    for _ in range(3):
        link(step, state)
    assert (type(state["made"]), state["made"].shape) == (RemoteTensor, (LARGE,))
    assert (link.sent, link.fetched, len(link.store)) == (1, 0, 3)
    assert torch.equal(state["made"], torch.full((LARGE,), 3.0))
    state["given"].numpy()[7] = 5
    link(step, state)
    assert (state["made"][7].item(), link.sent) == (8, 3)


def test_state_that_was_lost_with_its_workers_says_so_and_does_not_stop_other_calls():
    first, second, state = Link(), Link(), {}
    first(lambda state: state.update(made=torch.ones(LARGE)), state)
    first.registry.abandon()
    assert second(len, state) == 1
    with pytest.raises(WanSPError, match="was lost with the workers"):
        state["made"].sum()
    with pytest.raises(WanSPError, match="uses a tensor that has no values"):
        second(lambda state: state["made"].sum(), state)


@given(st.integers(1, 5000), st.data())
def test_a_digest_shows_any_one_change_and_any_swap(size, data):
    x = torch.arange(1, size + 1).to(data.draw(st.sampled_from([torch.float32, torch.int16])))
    i, j = (data.draw(st.integers(0, size - 1)) for _ in range(2))
    changed = x.clone()
    changed[i], changed[j] = x[j], x[i] if i != j else 0
    assert not torch.equal(digest(changed), digest(x))


def test_what_cannot_be_followed_is_refused():
    whole, lock = torch.zeros(4), threading.Lock()
    for message, call in {
        "changes a count": (next, itertools.count()),
        "also keeps a view": (lambda a, b: a.add_(1), whole, whole[:2]),
        r"<lambda> \(.*test_mirror.py\) uses a lock": (lambda: lock.acquire(),),
    }.items():
        with pytest.raises(WanSPError, match=message):
            Link()(*call)
    assert Link()(lambda held: held, lock) is lock


class Codec:
    def __init__(self):
        self.scale, self.calls, self.lock = 3, 0, threading.Lock()

    def encode(self, x):
        self.calls += 1
        return x * self.scale


def test_an_object_that_stays_runs_its_methods_once_in_the_caller():
    link, codec = Link(staying={Codec: ()}), Codec()
    result = link(lambda codec: codec.encode(codec.encode(torch.ones(LARGE)))[0] + codec.scale, codec)
    assert (result.item(), codec.calls) == (12, 2)
    link.attempts = 0
    assert link(lambda codec: (codec.scale, hasattr(codec, "absent")), codec) == (3, False)
    assert link.attempts == 1


PLUGIN = """
def first():
    from .late import advance
    return advance()

def missing():
    try:
        from . import absent
    except ImportError:
        return "none"

def dynamic(module):
    return getattr(module, "val" + "ue")

value = 5
"""


def test_a_plugins_modules_are_sent_as_they_are_needed(tmp_path, monkeypatch):
    (tmp_path / "plugin").mkdir()
    (tmp_path / "plugin/__init__.py").write_text(PLUGIN)
    (tmp_path / "plugin/late.py").write_text(
        "n = 0\ndef advance():\n    global n\n    n += 1\n    return n\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    plugin, link = importlib.import_module("plugin"), Link()
    try:
        assert [link(plugin.first), link(plugin.first), plugin.first()] == [1, 2, 3]
        assert (link(plugin.missing), link(plugin.dynamic, plugin)) == ("none", 5)
    finally:
        del sys.modules["plugin"], sys.modules["plugin.late"]


def test_a_workers_layers_follow_the_callers_and_are_fresh_again_afterwards():
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Sequential(nn.GELU()))

    def is_watched(layer, name, value):
        return name != "_parameters"

    theirs, ours, x, own_calls = network(), network(), torch.tensor([1.0, 3.0]), []
    layers = dict(ours.named_modules())
    callers = baseline.Baseline(
        dict(theirs.named_modules()), baseline.marks_of(layers, is_watched), is_watched
    )
    ours[0].register_forward_hook(lambda *_: own_calls.append(1))
    fresh = ours(x)
    theirs[0].forward = theirs[0].forward
    assert callers.deltas() == {}

    theirs[0].register_forward_hook(lambda layer, args, output: output + torch.tensor([0.0, 1.0]))
    theirs[1].eps, theirs[2][0] = 0.5, nn.GELU("tanh")
    with baseline.applied(layers, callers.deltas(), is_watched) as changes:
        assert torch.equal(ours(x), theirs(x))
        ours[1].cached = 1
        assert changes() == {"1": ({"cached": 1}, [])}
    assert torch.equal(ours(x), fresh)
    assert not torch.equal(fresh, theirs(x))
    assert (len(own_calls), hasattr(ours[1], "cached")) == (3, False)


def test_a_tensor_of_one_element_has_a_digest_whatever_its_stride():
    assert torch.equal(digest(torch.tensor(2.0).expand(1)), digest(torch.tensor([2.0])))
