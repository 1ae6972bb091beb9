"""A library that is put off is imported when it is first used, in any of the ways that code uses one."""

import sys

import pytest

from wan_sp.sp_backend.deferred_imports import deferring

IMPORTS = "import large.part\nfrom large.part import Thing\n"
USES = {
    "a call": "Thing().size == 3",
    "an attribute of the module": "large.part.Thing.size == 3",
    "a base class": "__import__('types').new_class('Own', (Thing,)).size == 3",
    "a check of a type": "isinstance(large.part.Thing(), Thing) and not isinstance(3, Thing)",
    "an annotation": "isinstance(None, Thing | None) and isinstance(3, int | Thing)",
}


@pytest.fixture(autouse=True)
def _large_library(tmp_path, monkeypatch):
    (tmp_path / "large").mkdir()
    (tmp_path / "large/part.py").write_text("class Thing:\n    size = 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("large", "large.part"):
        sys.modules.pop(name, None)


def imported_by(module):
    names = {"__name__": module}
    with deferring(["large"], "host."):
        exec(IMPORTS, names)
    return names


@pytest.mark.parametrize("use", USES)
def test_it_is_imported_at_its_first_use(use):
    names = imported_by("host.text")
    assert "large" not in sys.modules
    assert eval(USES[use], names)


def test_other_packages_get_the_library_itself():
    assert imported_by("other")["Thing"] is sys.modules["large.part"].Thing
