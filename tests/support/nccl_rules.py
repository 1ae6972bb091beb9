"""Holds gloo to NCCL's rules, so that what would fail only on GPUs fails here.

In each rank, `install` wraps torch.distributed. On a data group it requires contiguous tensors,
batched point-to-point calls without tags, a first call that all ranks join, and a wait on
every handle. Like a CUDA stream, it gives no result before the wait: buffers hold NaN until then.
No group may carry a pickle. Each rank also logs its calls, and a `Referee` compares the logs for order
and size.
"""

import json
import uuid
from collections import defaultdict, deque
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

UNCHECKED = (
    "all_gather_into_tensor",
    "all_to_all",
    "reduce",
    "gather",
    "scatter",
)
# Where each takes its group.
CONTROL = {"all_gather": 2, "all_reduce": 2, "barrier": 0}


class RuleError(AssertionError):
    pass


def is_data(group):
    return getattr(group, "group_desc", None) == "wan_sp_data"


class Checker:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.log = None
        self.warm = set()
        self.has_lost_a_peer = False  # It then drops the transfers that are in flight.

    def write(self, **entry):
        if self.log is None:
            world = dist.distributed_c10d._get_default_store().compare_set("world", "", uuid.uuid4().hex)
            self.log = (self.folder / f"{world.decode()}.{dist.get_rank()}").open("a", buffering=1)
        self.log.write(json.dumps(entry) + "\n")

    def require(self, holds, rule):
        if not holds:
            self.write(broken=rule)
            raise RuleError(rule)

    def record(self, kind, group, sent=None, received=None):
        """Log one event for each peer: the kind, and the bytes each way."""
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        peers = [rank for rank in ranks if rank != dist.get_rank()]
        if kind == "swap":
            peers = sorted({*sent, *received})
        sizes = {peer: [(sent or {}).get(peer, 0), (received or {}).get(peer, 0)] for peer in peers}
        self.write(call=f"{kind} on {getattr(group, 'group_desc', 'world')}{ranks}", sizes=sizes)

    def start(self, launch, reads, writes):
        """Run `launch(reads, writes)` on private copies, and release the results only at the wait."""
        for tensor in (*reads, *writes):
            self.require(tensor.is_contiguous(), "a tensor is not contiguous")
        if any(
            x.is_cuda for x in (*reads, *writes)
        ):  # Real NCCL. Copying and comparing would hide its races.
            return Handle(self, launch(reads, writes), lambda: None)
        with _disable_current_modes():  # A test that watches operators is not to see these.
            copies, landings = [x.clone() for x in reads], [torch.empty_like(x) for x in writes]
            for tensor in writes:
                tensor.view(torch.uint8).fill_(255)

        def finish():
            with _disable_current_modes():
                unchanged = all(torch.equal(x, copy) for x, copy in zip(reads, copies, strict=True))
                self.require(unchanged, "a buffer changed while it was being sent")
                for tensor, landing in zip(writes, landings, strict=True):
                    tensor.copy_(landing)

        return Handle(self, launch(copies, landings), finish)

    def all_to_all_single(self, real, output, source, output_sizes, source_sizes, group, async_op):
        ranks = dist.get_process_group_ranks(group)
        sent = {rank: size * source.itemsize for rank, size in zip(ranks, source_sizes, strict=True)}
        received = {rank: size * output.itemsize for rank, size in zip(ranks, output_sizes, strict=True)}
        self.record("all_to_all", group, sent, received)
        self.warm.add(group.group_name)
        return self.start(
            lambda reads, writes: [real(*writes, *reads, output_sizes, source_sizes, group, async_op)],
            [source],
            [output],
        )

    def broadcast(self, real, tensor, source, group, async_op):
        everyone = dict.fromkeys(dist.get_process_group_ranks(group), tensor.nbytes)
        self.record(f"broadcast from {source}", group, everyone, everyone)
        self.warm.add(group.group_name)
        buffers = ([tensor], []) if source == dist.get_rank() else ([], [tensor])
        return self.start(lambda reads, writes: [real(*reads, *writes, source, group, async_op)], *buffers)

    def batch_isend_irecv(self, real, operations):
        group = operations[0].group
        self.require(group.group_name in self.warm, "a group's first call is point to point")
        self.require(all(operation.tag == 0 for operation in operations), "NCCL has no tags")
        self.require(all(operation.group is group for operation in operations), "a batch spans groups")
        sends = [operation for operation in operations if operation.op.__name__ == "isend"]
        receives = [operation for operation in operations if operation.op.__name__ == "irecv"]
        sizes = [
            {operation.peer: operation.tensor.nbytes for operation in side} for side in (sends, receives)
        ]
        self.record("swap", group, *sizes)

        def launch(reads, writes):
            pairs = zip(sends + receives, reads + writes, strict=True)
            return real([dist.P2POp(each.op, tensor, each.peer, group) for each, tensor in pairs])

        return [self.start(launch, [each.tensor for each in sends], [each.tensor for each in receives])]


class Handle:
    def __init__(self, checker, works, finish):
        self.checker, self.works, self.finish = checker, works, finish

    def wait(self):
        works, self.works = self.works, None
        try:
            for work in works:
                work.wait()
        except RuntimeError:
            self.checker.has_lost_a_peer = True
            raise
        self.finish()

    def __del__(self):
        if self.works is not None and not self.checker.has_lost_a_peer:
            self.checker.write(broken="a handle was never waited on")


def install(folder):
    checker = Checker(folder)

    def wrap(name, check):
        real = getattr(dist, name)

        def wrapper(*args, **kwargs):
            is_traced = dist.is_initialized() and dist.get_backend() != "fake"
            return check(real, *args, **kwargs) if is_traced else real(*args, **kwargs)

        setattr(dist, name, wrapper)

    def on_data(args, kwargs):
        return any(is_data(x) for x in (*args, *kwargs.values()))

    def checked(name):
        def check(real, *args, **kwargs):
            if name == "batch_isend_irecv" or on_data(args, kwargs):
                return getattr(checker, name)(real, *args, **kwargs)
            if name == "broadcast":
                checker.record(name, kwargs.get("group", [*args, None][2]))
            return real(*args, **kwargs)

        return check

    def forbidden(name):
        def check(real, *args, **kwargs):
            checker.require(not on_data(args, kwargs), f"{name} on a data group")
            if name in CONTROL:
                checker.record(name, kwargs.get("group", [*args, None, None, None][CONTROL[name]]))
            return real(*args, **kwargs)

        return check

    for name in ("all_to_all_single", "broadcast", "batch_isend_irecv"):
        wrap(name, checked(name))
    for name in (*UNCHECKED, "send", "recv", "broadcast_object_list", *CONTROL):
        wrap(name, forbidden(name))
    for name in ("isend", "irecv"):
        wrap_unbatched(checker, name)
    # Each of torch's object collectives goes through both, whoever calls it.
    for name in ("_object_to_tensor", "_tensor_to_object"):
        assert hasattr(dist.distributed_c10d, name)
        setattr(dist.distributed_c10d, name, lambda *_: checker.require(False, "a pickle between ranks"))


def wrap_unbatched(checker, name):
    """`dist.isend` may only be named in a batch, where torch checks that it is its own function."""
    real = getattr(dist, name)

    def alone(*args, **kwargs):
        checker.require(False, "a point-to-point call outside a batch")

    alone.real = real
    setattr(dist, name, alone)
    operation = dist.P2POp
    dist.P2POp = lambda op, *args, **kwargs: operation(getattr(op, "real", op), *args, **kwargs)


class Referee:
    """Reads logs that may still grow, or stop short: a test may leave a job running, or kill a rank."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.read = defaultdict(int)
        self.unanswered = defaultdict(deque)  # By world, rank and peer: calls that the peer has yet to log.

    def new_entries(self, file):
        with file.open("rb") as log:
            log.seek(self.read[file])
            *lines, _unfinished = log.read().split(b"\n")
        self.read[file] += sum(len(line) + 1 for line in lines)
        return map(json.loads, lines)

    def violations(self):
        """The rules broken since the last look, with the first disagreement of each two ranks."""
        found, disagreements = [], {}
        for file in sorted(self.folder.iterdir()):
            world, rank = file.name.split(".")
            for entry in self.new_entries(file):
                if "broken" in entry:
                    found.append(f"rank {rank}: {entry['broken']}")
                for peer, sizes in entry.get("sizes", {}).items():
                    if not (waiting := self.unanswered[world, peer, rank]):
                        self.unanswered[world, rank, peer].append((entry["call"], sizes))
                    elif (theirs := waiting.popleft()) != (ours := (entry["call"], sizes[::-1])):
                        line = f"ranks {peer} and {rank}: {theirs} met {ours}"
                        disagreements.setdefault((world, frozenset((rank, peer))), line)
        if disagreements:  # Or the logs would stay out of step, and fail every later test.
            self.unanswered.clear()
        return [*found, *disagreements.values()]

    def forgive(self):
        """All so far, with the calls that a rank which failed will never answer."""
        self.violations()
        self.unanswered.clear()
