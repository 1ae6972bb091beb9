"""A hub cache of a test's own, so that hub ids load offline."""

import shutil

from huggingface_hub import constants


def publish(monkeypatch, cache, name, revision, folder):
    """Make a copy of `folder` the current revision of the hub id `name`, and return the copy."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = cache / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / "main").write_text(revision)
    return shutil.copytree(folder, repository / "snapshots" / revision)
