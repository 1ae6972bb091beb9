import hashlib
import os
import shutil

import pytest

from wan_sp.models.loading import digests
from wan_sp.models.loading.digests import describe_lora, describe_model, describe_weights, remembered_digest
from wan_sp.sp_backend.errors import InputError


@pytest.fixture
def large(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    file = tmp_path / "m.pt"
    file.write_bytes(bytes(5_000_000))
    os.utime(file, (1e9, 1e9))
    return file


@pytest.fixture
def reads(monkeypatch):
    files, read = [], digests.content_digest
    monkeypatch.setattr(digests, "content_digest", lambda file: files.append(file) or read(file))
    return files


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def append(file):
    file.write_bytes(file.read_bytes() + b" ")


def test_a_large_file_is_read_once_until_a_byte_changes(large, reads):
    assert remembered_digest(large) == remembered_digest(large) == sha256(large)
    assert len(reads) == 1
    with large.open("r+b") as stream:
        stream.seek(4_500_001)
        stream.write(b"1")
    assert remembered_digest(large) == sha256(large)


def test_a_file_that_may_still_change_within_its_time_is_not_remembered(large, reads, monkeypatch):
    monkeypatch.setattr(digests.time, "time", lambda: 1e9 + 1)
    assert remembered_digest(large) == remembered_digest(large)
    assert len(reads) == 2


@pytest.mark.parametrize("damage", [b"", b'{"stamp": [5', b"[]", b"\xff", None])
def test_a_damaged_or_unwritable_memory_costs_only_time(large, damage):
    remembered_digest(large)
    (entry,) = (large.parent / "cache/wan-sp/digests").iterdir()
    if damage is None:
        shutil.rmtree(large.parent / "cache")
        (large.parent / "cache").touch()
    else:
        entry.write_bytes(damage)
    assert remembered_digest(large) == sha256(large)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.pt.* cannot be read"):
        describe_weights(tmp_path / "gone.pt")


def test_the_key_of_a_torch_file_counts_and_its_name_does_not(large):
    described = [
        describe_weights(large.with_name(x)) for x in ("m.pt", "m.pt:generator", "m.pt:generator_ema")
    ]
    assert len({x["digest"] for x in described}) == 3
    large.rename(large.with_name("n.pt"))
    assert describe_weights(large.with_name("n.pt:generator")) == {**described[1], "name": "n.pt:generator"}


@pytest.mark.parametrize("given", ["", "adapter_model.safetensors"])
def test_a_lora_is_its_file_and_its_config(tmp_path, given):
    (tmp_path / "adapter_model.safetensors").write_bytes(b"weights")
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 4}')
    before = describe_lora(tmp_path / given)
    (tmp_path / "notes.json").write_text("{}")
    assert describe_lora(tmp_path / given) == before
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 8}')
    assert describe_lora(tmp_path / given) != before


def test_every_file_of_a_model_counts(folder, tmp_path):
    model = shutil.copytree(folder(), tmp_path / "model")
    seen = [describe_model(str(model), {})["model"]["digest"]]
    for file in (x for x in model.rglob("*") if x.is_file()):
        append(file)
        seen.append(describe_model(str(model), {})["model"]["digest"])
    assert len(set(seen)) == len(seen) > 8
    (model / "vae" / "Thumbs.db").touch()
    assert describe_model(str(model), {})["model"]["digest"] == seen[-1]


def test_of_a_replaced_component_only_the_config_counts(folder, tmp_path, large):
    model = shutil.copytree(folder(), tmp_path / "model")
    arguments = str(model), {"transformer": large}
    before = describe_model(*arguments)
    assert before["transformer"] == {"name": "m.pt", "digest": sha256(large)}
    append(model / "transformer/diffusion_pytorch_model.safetensors")
    assert describe_model(*arguments) == before
    append(model / "transformer/config.json")
    assert describe_model(*arguments) != before
