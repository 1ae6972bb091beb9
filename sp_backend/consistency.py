"""Keep ranks in step that each run their own script, so that one's mistake is an error on all.

A rank that fails and goes on would hand the others the next job's data, with no error anywhere.
Workers of a pool need little of this: all get the same job, and a failure that is not of them all ends them.
"""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta

import torch

from wan_sp.sp_backend import wire
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.group import CAUSE_KEY, Group

_PATIENCE_SECONDS = 3.0
"""How long a rank that failed waits to hear that the others failed at the same point."""


@torch.compiler.disable
def check_same(call: str, settings: Mapping[str, object], group: Group) -> None:
    """Raise on every rank, unless all are making `call` with equal `settings`.

    A setting that is not data, such as a user's own object, is compared by its `repr`.
    """
    if not _is_unsupervised(group):
        return
    own = wire.encode({"the call": call, **settings}, as_text_if_unknown=True)
    first, *others = map(wire.decode, group.all_gather_object(own))
    for rank, theirs in zip(group.ranks[1:], others, strict=True):
        for name in {**first, **theirs}:
            if theirs.get(name) != first.get(name):
                raise InputError(
                    f"Rank {group.ranks[0]} has {name}={first.get(name)!r} but rank {rank} has "
                    f"{theirs.get(name)!r}; give every rank the same calls, shapes and settings."
                )


@contextlib.contextmanager
def abort_on_error(group: Group) -> Iterator[None]:
    """Wrap collective work, so that an error on this rank becomes an error on the others."""
    try:
        yield
    except GeneratorExit:  # The reader of a stream has had enough, between two rounds.
        raise
    except BaseException as error:
        propagate_failure(group, error)
        raise


@torch.compiler.disable
def propagate_failure(group: Group, error: BaseException) -> None:
    """Abort the group after `error` on this rank, unless all ranks failed at the same point."""
    if not _is_unsupervised(group):
        return
    assert group.cpu_group is not None
    if not group.state.failure:
        with contextlib.suppress(torch.distributed.DistError):  # The store may have gone with a rank.
            if have_all_failed_here(group):
                return
        group.state.failure = f"Rank {group.ranks[group.rank]} raised {type(error).__name__}: {error}"
        with contextlib.suppress(torch.distributed.DistError):
            group.cpu_group.get_group_store().compare_set(CAUSE_KEY, "", group.state.failure)
    # Also after another's failure: a third rank may be waiting for this one alone.
    if group.rings:
        group.rings.close()
    for process_group in (group.cpu_group, group.device_group):
        if process_group is not None and torch.distributed.get_backend(process_group) == "gloo":
            # gloo has no abort, but it hangs up on every peer once a wait has timed out.
            for peer in set(range(group.size)) - {group.rank}:  # Some are gone, and raise at once.
                with contextlib.suppress(RuntimeError):
                    process_group.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))


def _is_unsupervised(group: Group) -> bool:
    """Whether these are several real ranks that no pool supervises."""
    cpu_group = group.cpu_group
    return (
        not group.is_supervised
        and cpu_group is not None
        and torch.distributed.get_backend(cpu_group) == "gloo"
    )


def have_all_failed_here(group: Group) -> bool:
    """Whether all ranks have failed, each having posted as many exchanges to a peer as that peer to it."""
    assert group.cpu_group is not None
    store, ranks = group.cpu_group.get_group_store(), range(group.size)
    keys = [f"wan_sp/exchanges/{rank}" for rank in ranks]
    store.set(keys[group.rank], json.dumps([group.state.exchanges[peer] for peer in ranks]))
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < give_up and not store.check([CAUSE_KEY]):
        if store.check(keys):
            counts = [json.loads(store.get(key)) for key in keys]
            if all(counts[a][b] == counts[b][a] for a in ranks for b in ranks):
                return True
        time.sleep(0.01)
    return False
