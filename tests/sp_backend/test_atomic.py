"""Files and model folders are replaced whole, or not at all, and keep their permissions."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from diffusers import WanPipeline

from support import models
from support.permissions import mode, umask
from wan_sp import WanSPError
from wan_sp.sp_backend.atomic import atomic_save, atomic_write


@pytest.fixture
def other_disk(tmp_path):
    if not os.access("/dev/shm", os.W_OK) or Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second disk")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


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


def save(folder, files):
    with atomic_save(folder, {}) as draft:
        for name, text in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text)
            (draft / name).chmod(0o600)  # As safetensors leaves its files.


def contents(*folders):
    """Every file and folder, hidden ones too. Links to folders are not followed."""
    return {x: x.read_text() if x.is_file() else None for folder in folders for x in folder.rglob("*")}


@pytest.mark.parametrize("is_atomic_write", [False, True])
def test_a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_mode(tmp_path, is_atomic_write):
    def put(text):
        return write(tmp_path / "file", text) if is_atomic_write else save(tmp_path, {"file": text})

    with umask(0o027):
        put("old")
        assert mode(tmp_path / "file") == 0o640
        for kept in (0o600, 0o664, 0o444):
            (tmp_path / "file").chmod(kept)
            put(str(kept))
            assert (mode(tmp_path / "file"), (tmp_path / "file").read_text()) == (kept, str(kept))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_root_leaves_a_replaced_file_with_its_owners(tmp_path):
    write(file := tmp_path / "file", "old")
    os.chown(file, 1234, 5678)
    write(file, "new")
    assert (file.stat().st_uid, file.stat().st_gid) == (1234, 5678)


def test_saving_over_a_snapshot_of_the_hub_leaves_its_blobs_alone(tmp_path):
    save(tmp_path, {"blobs/1": "weights", "blobs/2": "config"})
    (tmp_path / "blobs/1").chmod(0o640)
    (part := tmp_path / "snapshot/vae").mkdir(parents=True)
    links = {"model.safetensors": 1, "config.json": 2, "model-00001-of-00002.safetensors": 1, "broken": 3}
    for name, blob in links.items():
        (part / name).symlink_to(f"../../blobs/{blob}")
    blobs, new = contents(tmp_path / "blobs"), ("model.safetensors", "config.json", "broken")
    save(part.parent, {f"vae/{name}": "new" for name in new})
    assert contents(tmp_path / "blobs") == blobs
    assert contents(part) == {part / name: "new" for name in new}
    assert mode(part / "model.safetensors") == 0o640


def test_a_part_on_another_disk_is_drafted_there(tmp_path, other_disk):
    (tmp_path / "vae").symlink_to(other_disk)
    with atomic_save(tmp_path, {}) as draft:
        (draft / "vae/file").write_text("new")
        assert (draft / "vae/file").stat().st_dev == other_disk.stat().st_dev
    assert contents(tmp_path, other_disk) == {tmp_path / "vae": None, other_disk / "file": "new"}


def test_a_link_to_another_disk_may_lie_deeper(tmp_path, other_disk):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/vae").symlink_to(other_disk)
    save(tmp_path, {"model/index": "new", "model/vae/file": "new"})
    assert contents(other_disk) == {other_disk / "file": "new"}


@pytest.mark.parametrize("obstacle", ["a disk that is gone", "a file", "a folder", "a lock"])
def test_a_save_that_cannot_finish_changes_nothing(tmp_path, other_disk, monkeypatch, obstacle):
    (tmp_path / "b").symlink_to(other_disk)
    save(tmp_path, {"a/file": "old", "b/file": "old"})
    if obstacle == "a disk that is gone":
        (tmp_path / "z").symlink_to(tmp_path / "unmounted")
    elif obstacle == "a file":
        (tmp_path / "z").write_text("the user's")
    elif obstacle == "a folder":
        (tmp_path / "z/file").mkdir(parents=True)
    else:  # The last rename fails, as Windows has it for a file that is in use.
        (tmp_path / "z").mkdir()
        replace = Path.replace

        def replace_or_fail(new, old):
            if old == tmp_path / "z/file":
                raise PermissionError(old)
            return replace(new, old)

        monkeypatch.setattr(Path, "replace", replace_or_fail)
    before = contents(tmp_path, other_disk)
    with pytest.raises(WanSPError, match="Saving to"):
        save(tmp_path, dict.fromkeys(("a/file", "a/more", "b/file", "c/file", "z/file"), "new"))
    assert contents(tmp_path, other_disk) == before


@pytest.mark.parametrize("degree", [1, 2])
def test_a_pipeline_is_saved_over_a_part_on_another_disk(load, folder, tmp_path, other_disk, degree):
    saved = shutil.copytree(folder(), tmp_path / "saved", ignore=shutil.ignore_patterns("vae", "transformer"))
    models.transformer(seed=1).save_pretrained(other_disk, max_shard_size="20KB")
    (saved / "transformer").symlink_to(other_disk)
    old = dict.fromkeys((saved / "text_encoder/model.safetensors", other_disk / "config.json"), 388)
    for file, kept in old.items():
        file.chmod(kept)
    pipe = load(degree=degree)
    with umask(0o002):
        pipe.save_pretrained(saved)

    new = [*(saved / "vae").iterdir(), other_disk / "diffusion_pytorch_model.safetensors"]
    assert {file: mode(file) for file in (*old, *new)} == old | dict.fromkeys(new, 0o664)
    assert (saved / "transformer").is_symlink()
    assert len(list(other_disk.iterdir())) == 2
    again = WanPipeline.from_pretrained(saved).transformer.state_dict()
    torch.testing.assert_close(again, models.transformer().state_dict(), rtol=0, atol=0)
