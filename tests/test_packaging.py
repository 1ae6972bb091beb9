"""The package works outside the checkout, however it is installed."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from support.matrix import exhaustive
from support.processes import python

ROOT = Path(__file__).parents[1]

# Python starts with no site (-S), so that the install under test comes before the one in use.
USE_IT = """
import importlib.metadata, site, sys
for folder in sys.argv[1:]:
    site.addsitedir(folder)
import wan_sp
assert "torch" not in sys.modules
print(wan_sp.__file__)
print(importlib.metadata.version("wan-sp"))
(command,) = importlib.metadata.distribution("wan-sp").entry_points
command.load()(["--version"])
"""


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the source as it is now, in a folder whose name is no Python name."""
    clone = tmp_path_factory.mktemp("clones") / "wan-sp"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        subprocess.run(["git", *words], cwd=clone, check=True, capture_output=True)
    return clone


def modules_in(package):
    files = (
        file.relative_to(package) for file in (*package.rglob("*.py"), *package.glob("pipelines/toy/**/*.*"))
    )
    return {file for file in files if file.parts[0] not in ("benchmarks", "build", "scripts", "tests")}


@pytest.mark.parametrize("route", ["a wheel built from a git URL", exhaustive("editable")])
def test_an_install_has_every_module_and_the_command(clone, tmp_path, route):
    what = ["--editable", clone] if route == "editable" else [f"git+{clone.as_uri()}"]
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"]
    python("-m", "pip", "install", *flags, *what, cwd=tmp_path)

    done = python("-S", "-c", USE_IT, tmp_path / "site", sysconfig.get_path("purelib"), cwd=tmp_path)
    file, declared, version = done.stdout.splitlines()
    assert Path(file).parent == (clone if route == "editable" else tmp_path / "site" / "wan_sp")
    assert modules_in(Path(file).parent) == modules_in(clone)
    assert version == f"wan-sp {declared}"
