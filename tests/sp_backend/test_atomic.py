"""A file is replaced whole, or not at all."""

import pytest

from wan_sp.sp_backend.atomic import atomic_write


def write(file, text, fails=False):
    with atomic_write(file) as draft:
        draft.write_text(text)
        if fails:
            raise KeyboardInterrupt


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write(tmp_path / "file", "old")
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "file", "new", fails=True)
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"file": "old"}


def test_a_symbolic_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    write(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").read_text() == "new"
