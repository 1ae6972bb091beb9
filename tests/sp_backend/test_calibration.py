"""The rates that a group measures."""

from itertools import cycle
from unittest import mock

from wan_sp.sp_backend import calibration
from wan_sp.sp_backend.link_check import ALL_TO_ALL


def link_where_ranks_take_turns_to_end_first(mesh):
    group = mesh.sp
    rates = cycle([2e6, 1e6] if group.is_leader else [1e6, 2e6])
    with (
        mock.patch.object(calibration, "check_links", side_effect=({ALL_TO_ALL: x} for x in rates)),
        mock.patch.object(group.state, "rates", None),
    ):
        calibration.calibrate(group)
        return group.state.rates.link


def test_a_shared_link_is_as_slow_as_the_rank_that_ends_last(ranks):
    assert ranks(2).run(link_where_ranks_take_turns_to_end_first) == [1e6, 1e6]
