"""The ranks take the same steps in probing a node's attention, whatever each has seen before."""

import torch

from wan_sp.nodes.worker.split.probes import Prober, Site, Verdicts
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.sharded.sharding import Sharding


def forward(group, verdicts, kernel):
    """Probe two blocks. Return their verdicts, and the code for which a wrong one was assumed."""
    prober, x = Prober(group, verdicts), torch.zeros(1, 8, 2, 4)
    sharding = Sharding.by_frame(8, 4, group)
    sites = [Site(kernel, "a node", ("a run",), block) for block in range(2)]
    return [prober.treats_queries_alone(site, x, x, sharding) for site in sites], prober.wrongly_assumed()


def after_one_half_saw_a_change(mesh):
    def steady(q, k, v, mask):
        return q

    def changed(q, k, v, mask):
        raise ValueError("It counts on another length.")

    verdicts, half = Verdicts(), Group(mesh.device, (mesh.sp.rank,))
    forward(half, verdicts, steady)
    _, seen = forward(half, verdicts, changed if mesh.sp.is_leader else steady)
    return seen, [forward(mesh.sp, verdicts, steady) for _ in range(2)]


def test_what_one_cfg_half_has_learnt_does_not_put_the_whole_group_out_of_step(ranks):
    together = [([True, True], [])] * 2
    assert ranks(2).run(after_one_half_saw_a_change) == [(["a node"], together), ([], together)]
