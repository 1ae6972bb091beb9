"""Find out by trial whether a node's attention may be given only some queries, or only some heads.

A probe calls it on made-up tensors, whole and in parts, and compares. It may act only in some blocks or
steps, so each call is probed. In a run's first forward the host waits for each verdict. Later forwards assume
the same verdicts, and check them all at once when they have ended.

The made-up values are all 1 or -1, which a low-bit kernel rounds alike however it groups them.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.sharded.attention import Kernel
from wan_sp.sp_backend.sharded.sharding import Sharding

_SHORT = 128
"""The most tokens in the probe of all the heads."""
_LOW_BIT_ERROR = 0.3
"""How far from exact attention a kernel may be, which one in 4 bits must pass."""
MAX_VERDICTS = 4096
_SHAPE_ERRORS = (RuntimeError, ValueError, LookupError, AssertionError, ArithmeticError)
"""What code raises when a tensor is not of the size that it counts on."""

Probe = Callable[[], Tensor | bool]
"""Returns whether the parts differ from the whole."""


class Site(NamedTuple):
    """One call of a node's attention."""

    kernel: Kernel
    name: str
    run: tuple[Hashable, ...]
    """The same for the forwards of one run of a sampler, and empty outside one."""
    block_index: int | None


@dataclass
class Verdicts:
    """What the probes of earlier forwards have found."""

    passed: OrderedDict[Hashable, bool] = field(default_factory=OrderedDict)
    changeable: set[tuple[tuple[int, ...], str]] = field(default_factory=set)
    """The code whose verdicts have changed within a run, and so are never assumed, by the ranks that saw it.

    Under CFG parallel only one half may have. It must not vote alone when the halves work together again.
    """


class Prober:
    """The probes of one forward. Tensors are (B, L, H, D), and only their shapes are read."""

    def __init__(self, group: Group, verdicts: Verdicts) -> None:
        self._group, self._verdicts = group, verdicts
        self._calls: Counter[Hashable] = Counter()
        self._assumed: list[tuple[str, Tensor | bool]] = []
        self._signs: dict[Hashable, Tensor] = {}
        self._this_forward = object()

    def is_attention(self, site: Site, q: Tensor, settings: Hashable) -> bool:
        """Whether a function that has these other arguments gives softmax attention, on a few tokens."""

        def probe() -> Tensor | bool:
            inputs = self._inputs(q, _SHORT, _SHORT, heads=2)
            queries, keys, values = (x.transpose(1, 2).float() for x in inputs)
            exact = F.scaled_dot_product_attention(queries, keys, values)
            if (output := site.kernel(*inputs, None)) is None or output.shape != inputs[0].shape:
                return True
            return ~((output.transpose(1, 2) - exact).norm() <= _LOW_BIT_ERROR * exact.norm())

        return self.holds(("attention", self._run_of(site), q.shape[3], settings), _or_else(True, probe))

    def treats_queries_alone(self, site: Site, q: Tensor, k: Tensor, sharding: Sharding) -> bool:
        """Whether a query's result is the same among only its rank's queries."""

        def probe() -> Tensor | bool:
            queries, keys, values = self._inputs(q, q.shape[1], k.shape[1], heads=1)
            own = sharding.cut(queries, 1), keys.clone(), values.clone()  # A kernel may write to its inputs.
            whole = site.kernel(queries, keys, values, None)
            return bool(own[0].numel()) and _differ(site.kernel(*own, None), sharding.cut(whole, 1))

        return self._passes(site, ("queries", q.shape, k.shape, sharding.owners), _or_else(True, probe))

    def treats_heads_alone(self, site: Site, q: Tensor, k: Tensor) -> bool:
        """Whether a head's result is the same without the other heads.

        Attention at the true length is slow, so that is probed with two heads, once in a run.
        """

        def probe(queries: int, keys: int, heads: int) -> Tensor:
            inputs = self._inputs(q, queries, keys, heads)
            parts = zip(*(x.split([1, heads - 1], 2) for x in inputs), strict=True)
            by_parts = [site.kernel(a.clone(), b.clone(), c.clone(), None) for a, b, c in parts]
            return _differ(torch.cat(by_parts, 2), site.kernel(*inputs, None))

        queries, keys, heads = q.shape[1], k.shape[1], q.shape[2]
        if heads == 1:
            return True
        key = ("two heads", self._run_of(site), q.shape, k.shape)
        # Overrides tell self-attention from cross-attention by whether the two lengths are equal.
        short = (_SHORT, _SHORT if queries == keys else _SHORT // 2)
        return self.holds(key, _or_else(True, lambda: probe(queries, keys, 2))) and self._passes(
            site, ("heads", q.shape, k.shape), _or_else(False, lambda: probe(*short, heads))
        )

    def holds(self, key: Hashable, probe: Probe) -> bool:
        """Whether a probe finds no difference on any rank. It runs only once for each key."""
        if key not in self._verdicts.passed:
            self._decide(key, probe)
        return self._verdicts.passed[key]

    def wrongly_assumed(self) -> list[str]:
        """Name the code for which this forward has assumed a wrong verdict. A collective."""
        if not self._assumed:
            return []
        flags = [x for _, x in self._assumed if isinstance(x, Tensor)]
        is_wrong = any(x is True for _, x in self._assumed) or (
            bool(flags) and bool(torch.stack(flags).any())
        )
        if not self._group.any(is_wrong):
            return []
        own = {name for name, differs in self._assumed if differs}
        names = set().union(*self._group.all_gather_object(own))
        self._verdicts.changeable |= {(self._group.ranks, name) for name in names}
        return sorted(names)

    def _run_of(self, site: Site) -> Hashable:
        """Return the key under which a verdict holds: for this code, on these ranks, in this run."""
        return site.name, self._group.ranks, site.run or self._this_forward

    def _passes(self, site: Site, question: Hashable, probe: Probe) -> bool:
        place = self._run_of(site), site.block_index, question
        self._calls[place] += 1
        key = place, self._calls[place]
        if key not in self._verdicts.passed or (self._group.ranks, site.name) in self._verdicts.changeable:
            self._decide(key, probe)
        elif self._verdicts.passed[key]:
            self._assumed.append((site.name, probe()))
        return self._verdicts.passed[key]

    def _decide(self, key: Hashable, probe: Probe) -> None:
        passed = self._verdicts.passed
        passed[key] = not self._group.any(bool(probe()))
        if len(passed) > MAX_VERDICTS:
            passed.popitem(last=False)

    def _inputs(self, like: Tensor, queries: int, keys: int, heads: int) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (
            self._random_signs((len(like), length, heads, like.shape[3]), seed, like)
            for seed, length in enumerate((queries, keys, keys))
        )
        return q, k, v

    def _random_signs(self, shape: Sequence[int], seed: int, like: Tensor) -> Tensor:
        """Return a new tensor, since a kernel may write to it, from a generator of our own."""
        if (key := (shape, seed, like.dtype)) not in self._signs:
            generator = torch.Generator(like.device).manual_seed(seed)
            bits = torch.randint(2, shape, generator=generator, dtype=like.dtype, device=like.device)
            self._signs[key] = 2 * bits - 1
        return self._signs[key].clone()


def _or_else(on_error: bool, probe: Probe) -> Probe:
    def guarded() -> Tensor | bool:
        try:
            return probe()
        except _SHAPE_ERRORS:
            return on_error

    return guarded


def _differ(parts: Tensor, whole: Tensor) -> Tensor:
    """Whether they differ by more than rounding. The answer stays on the device."""
    tolerance = max(2e-5, 4 * torch.finfo(whole.dtype).eps)
    return ~((parts - whole).abs().amax() <= tolerance * whole.abs().amax())
