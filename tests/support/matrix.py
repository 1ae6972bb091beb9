"""Parametrize a test over a matrix, of which only a few cases run by default."""

import itertools

import pytest


def matrix(every=1, **axes):
    """Parametrize over the product of the axes, and mark most of it `exhaustive`.

    With three axes or more, the other cases hold every pair of values. With two, they hold every value.
    Where those are many and slow, only `every` so many of them run.
    """
    cases = list(itertools.product(*axes.values()))
    at_once = min(2, len(axes) - 1)
    covers = {
        index: set(itertools.combinations(enumerate(map(repr, case)), at_once))
        for index, case in enumerate(cases)
        if dict(zip(axes, case, strict=True)).get("degree") != 8  # Always exhaustive.
    }
    uses, chosen = dict.fromkeys(set().union(*covers.values()), 0), set()

    def merit(index):
        return sum(not uses[x] for x in covers[index]), -sum(uses[x] for x in covers[index])

    while not all(uses.values()):
        chosen.add(best := max(covers, key=merit))
        for combination in covers[best]:
            uses[combination] += 1
    chosen = sorted(chosen)[::every]
    marks = [() if index in chosen else pytest.mark.exhaustive for index in range(len(cases))]
    params = [pytest.param(*case, marks=mark) for case, mark in zip(cases, marks, strict=True)]
    return pytest.mark.parametrize(tuple(axes), params, ids=lambda x: getattr(x, "__name__", str(x)))


def exhaustive(*values, **options):
    """One case of a parametrized test that runs only under `-m exhaustive`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)
