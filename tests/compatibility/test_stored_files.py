"""The training checkpoints, latent caches and saved pipelines of earlier releases still open."""

import hashlib
import json
import os
import shutil

import pytest
import torch
from compatibility import scenarios
from compatibility.releases import RELEASES, incompatibilities, read_json
from safetensors.torch import load_file


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def cache_files(folder):
    files = (folder / "run" / "cache").rglob("*.safetensors")
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


def relocate_format_1_cache(folder, keys):
    """Rename a cache's entries as format 1, whose keys hold absolute paths, would name them here."""

    def entry(key):
        name = hashlib.sha256(key.encode()).hexdigest()
        return folder / "run" / "cache" / name[:2] / f"{name[2:32]}.safetensors"

    for key in keys:
        os.renames(entry(key), entry(key.replace("<folder>", json.dumps(str(folder))[1:-1])))


def test_a_run_resumes_on_the_same_curve_and_encodes_nothing_again(release, tmp_path, capsys):
    folder, recorded = tmp_path.resolve(), read_json(release / "training.json")
    shutil.unpack_archive(release / "training.zip", folder)
    scenarios.add_model(folder)
    if "cache keys" in recorded:
        relocate_format_1_cache(folder, recorded["cache keys"])
    cached = cache_files(folder)
    assert cached

    curves = scenarios.train(folder)

    assert cache_files(folder) == cached
    assert "than before" not in capsys.readouterr().err  # The warning that settings have changed.
    for name, curve in recorded["resumed"].items():
        assert curves[name] == pytest.approx(curve, rel=1e-4), name

    # Once it has been opened, the cache survives a copy, which changes every path and date.
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name} copy"), copy_function=shutil.copy)
    cached = cache_files(copy)
    scenarios.train(copy)
    assert cache_files(copy) == cached


def test_a_saved_causal_pipeline_keeps_its_recipe(release, tmp_path):
    scenarios.add_model(tmp_path)
    shutil.copy(release / "causal.json", tmp_path / "toy" / "transformer")

    latents = scenarios.stream_and_save(tmp_path / "toy", tmp_path / "saved")

    old, new = (read_json(folder / "causal.json") for folder in (release, tmp_path / "saved" / "transformer"))
    assert incompatibilities(old, new) == []
    expected = load_file(release / "causal_latents.safetensors")["latents"]
    torch.testing.assert_close(latents, expected, atol=1e-4, rtol=0)
