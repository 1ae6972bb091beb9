"""Every name, argument, flag and key of the latest release is still there, with the same default."""

import pytest
from compatibility.interface import describe
from compatibility.releases import LATEST, incompatibilities, read_json


def test_nothing_public_was_removed_or_changed():
    recorded = read_json(LATEST / "interface.json")
    assert incompatibilities(recorded, describe(with_stock_signatures=True)) == []


@pytest.mark.parametrize(
    ("key", "old", "allowed", "refused"),
    [
        ("flags", {"--a": {}}, {"--a": {}, "--b": {}}, {"--b": {}}),
        ("default", "1", "1", "2"),
        ("choices", ["a", "b"], ["c", "b", "a"], ["a", "c"]),
        ("order", ["a", "b"], ["a", "b", "c"], ["a", "c", "b"]),
        ("required", ["a"], [], ["a", "b"]),
        ("min", 1, 0, 2),
        ("max", 1, 2, 0),
    ],
)
def test_the_comparison_allows_only_additions(key, old, allowed, refused):
    assert incompatibilities({key: old}, {key: allowed}) == []
    assert len(incompatibilities({key: old}, {key: refused})) == 1
