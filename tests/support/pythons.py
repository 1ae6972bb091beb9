"""Installations of Python like those that Windows users have, made from the running one."""

import shutil
import sys
import sysconfig
from pathlib import Path

import wan_sp

TESTS = Path(__file__).parents[1]


def embedded(folder):
    """As in ComfyUI's portable build: a `._pth` file is the whole path, with the standard library first."""
    folder.mkdir()
    (folder / "wan_sp").symlink_to(Path(wan_sp.__file__).parent)
    standard = sysconfig.get_path("stdlib")
    path = [
        standard,
        f"{standard}/lib-dynload",
        folder,
        TESTS / "support/site",
        TESTS,
        TESTS.parent / "benchmarks",
    ]
    lines = [*path, sysconfig.get_path("purelib"), "import site"]
    (folder / "python._pth").write_text("".join(f"{line}\n" for line in lines))
    return shutil.copy(sys._base_executable, folder / "python")


def redirecting(folder):
    """As a virtual environment on Windows: its Python only starts the real one, and waits for it."""
    (folder / "bin").mkdir(parents=True)
    (folder / "lib").symlink_to(Path(sys.prefix, "lib"))
    (folder / "pyvenv.cfg").write_text(f"home = {Path(sys._base_executable).parent}\n")
    launcher = folder / "bin" / Path(sys._base_executable).name
    launcher.write_text(f'#!/bin/sh\n__PYVENV_LAUNCHER__="$0" "{sys._base_executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    return launcher
