"""No file of a checkpoint runs code."""

import io
import os
import pickle
import pickletools
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from support.training import write_clips, write_config
from wan_sp.cli.main import main
from wan_sp.training.checkpoint_reader import SafeReader


class Payload:
    """Unpickling it makes the folder `marker`."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def train(config):
    return main(["train", str(config), "--devices", "cpu"])


@pytest.fixture(scope="module")
def trained(folder, tmp_path_factory):
    here = tmp_path_factory.mktemp("trained")
    write_clips(here / "clips")
    assert train(write_config(here, folder(), steps=1)) == 0
    return here


@pytest.mark.parametrize("place", ["index", "in the index", "rank's index", "tensor", "bytes", "nowhere"])
def test_a_pickle_in_a_checkpoint_is_refused_and_does_not_run(trained, folder, tmp_path, capsys, place):
    tensors = shutil.copytree(trained / "run", tmp_path / "run") / "checkpoints/step-000001/tensors"
    payload, index = Payload(tmp_path / "marker"), pickle.loads((tensors / ".metadata").read_bytes())
    if place == "index":
        index = payload
    elif place == "nowhere":
        index = {"not": "an index"}
    elif place == "in the index":
        index.planner_data = payload
    elif place in ("tensor", "bytes"):
        torch.save(payload, saved := io.BytesIO())
        (tensors / "more.distcp").write_bytes(saved.getvalue())
        key, where = next(iter(index.storage_data.items()))
        where.relative_path, where.offset, where.length = "more.distcp", 0, len(saved.getvalue())
        if place == "bytes":  # torch unpickles such an entry in full.
            index.state_dict_metadata[key.fqn] = dcp.BytesStorageMetadata()
            index.storage_data[dcp.metadata.MetadataIndex(key.fqn)] = where
    (tensors / ".metadata").write_bytes(pickle.dumps(index))
    if place == "rank's index":  # torch falls back on it.
        (tensors / ".metadata").unlink()
        (tensors / "__0.metadata").write_bytes(pickle.dumps(payload))

    places = {"data": str(trained / "clips"), "cache": str(trained / "run/cache")}
    status = train(write_config(tmp_path, folder(), **places))
    assert not payload.marker.exists()
    assert status == 2
    said = capsys.readouterr().err.splitlines()[-1]
    assert "step-000001' is damaged" in said
    assert ("No such file" if place == "rank's index" else "was refused") in said


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "path_class", ["pathlib PosixPath", "pathlib WindowsPath", "pathlib._local PosixPath"]
)
def test_an_index_opens_whichever_python_and_system_noted_its_path(tmp_path, path_class):
    saved, loaded = ({"x": make(3, dtype=torch.bfloat16)} for make in (torch.ones, torch.zeros))
    dcp.save(saved, storage_writer=dcp.FileSystemWriter(tmp_path), no_dist=True)
    index = pickle.loads((tmp_path / ".metadata").read_bytes())
    index.storage_meta.checkpoint_id = Path("tensors")
    data = pickle.dumps(index, protocol=2)  # It spells out each class as two lines.
    (own,) = (x for op, x, _ in pickletools.genops(data) if op.name == "GLOBAL" and "pathlib" in x)
    own, other = (name.replace(" ", "\n").encode() for name in (own, path_class))
    (tmp_path / ".metadata").write_bytes(data.replace(own, other))
    dcp.load(loaded, storage_reader=SafeReader(tmp_path), no_dist=True)
    torch.testing.assert_close(loaded, saved)
