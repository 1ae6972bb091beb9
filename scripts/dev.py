"""Run the demo, the tests or the linters, after setting up all that they need.

python scripts/dev.py COMMAND [arguments]

The commands are demo, lint, test, test-comfyui, test-updates, test-newest, test-gpu, benchmark-comfyui and
benchmark-prompt. A test command passes its arguments to pytest, and a benchmark to its script.
`test-gpu` installs nothing. It uses the Python that runs it, with that Python's own torch.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import comfyui_env

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
TORCH = "torch==2.13.0"
TWO_AT_A_TIME = "--numprocesses=2", "--dist=loadfile"


def run(program: str | Path, *arguments: str | Path, cwd: Path = ROOT) -> None:
    # Each rank imports torch. Only what is imported gets compiled, so it must be kept.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    if status := subprocess.run([BIN / program, *arguments], cwd=cwd, env=env, check=False).returncode:
        sys.exit(status)


def set_up() -> None:
    """Install again only if the requirements have changed, or the clone has moved."""
    wanted = hashlib.sha256(f"{ROOT} {TORCH}".encode() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = VENV / "installed"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Setting up {VENV}. The first time takes a few minutes.", flush=True)
    venv.create(VENV, with_pip=True)
    for requirement in ([TORCH], ["--editable", ".[dev]"]):
        run(
            "python",
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-compile",
            "--disable-pip-version-check",
            *requirement,
        )
    stamp.write_text(wanted)


@contextmanager
def _as_package() -> Iterator[Path]:
    """A folder with a copy of the source. A package is named after its folder, and a clone's may be any."""
    with tempfile.TemporaryDirectory() as folder:
        others = shutil.ignore_patterns(".*", "__pycache__", "benchmarks", "build", "scripts", "tests")
        shutil.copytree(ROOT, Path(folder, "wan_sp"), ignore=others)
        yield Path(folder)


def demo(*arguments: str) -> None:
    set_up()
    run("python", "-m", "wan_sp", "demo", *arguments, cwd=Path.cwd())


def test(*arguments: str) -> None:
    set_up()
    _test("python", *arguments)


def _test(python: str | Path, *arguments: str) -> None:
    if arguments:
        run(python, "-m", "pytest", *arguments)
        return
    # Two at a time, as each often leaves a core idle. The faults run with nothing beside them.
    run(python, "-m", "pytest", *TWO_AT_A_TIME, "--ignore=tests/faults")
    run(python, "-m", "pytest", "tests/faults")


def test_gpu(*arguments: str) -> None:
    with _as_package() as folder:
        _put_on_path(folder)
        ours = (x for x in sorted(ROOT.glob("tests/**/test_*.py")) if x.parent.name != "comfyui")
        marked = (x for x in ours if "mark.gpu" in x.read_text("utf-8"))  # Others need more libraries.
        run(sys.executable, "-m", "pytest", "-m", "gpu", *marked, *arguments)


def test_comfyui(*arguments: str) -> None:
    _test_comfyui(comfyui_env.set_up(), comfyui_env.PYTHON, *arguments)


def test_updates(*arguments: str) -> None:
    """Test the page, the kernels and the formats with the newest frontend and comfy-kitchen."""
    comfyui = comfyui_env.set_up()
    _put_on_path(comfyui_env.newest_frontend_and_kernels())
    files = (f"test_{name}.py" for name in ("one_click", "page_status", "workflows", "formats", "split"))
    one_template = "-k", "not runs_to_a_video or 5B"  # The others would show nothing more of the page.
    _test_comfyui(comfyui, comfyui_env.PYTHON, *(arguments or (*TWO_AT_A_TIME, *one_template, *files)))


def test_newest(*arguments: str) -> None:
    """Run both suites with the newest of all that pip can install. Arguments are for ComfyUI's alone."""
    comfyui, python = comfyui_env.newest_of_everything()
    _test_comfyui(comfyui, python, "-k", "not floors", *(arguments or TWO_AT_A_TIME))
    if not arguments:
        _test(python)


def _test_comfyui(comfyui: Path, python: Path, *arguments: str) -> None:
    """By default there are two servers, since one and its workers mostly wait for each other."""
    os.environ["COMFYUI_DIR"] = str(comfyui)
    folder = ROOT / "tests" / "comfyui"  # Started in the root, Python would take our `nodes` for ComfyUI's.
    run(python, "-m", "pytest", "--confcutdir=.", *(arguments or TWO_AT_A_TIME), cwd=folder)


def _put_on_path(folder: Path) -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def benchmark_comfyui(*arguments: str) -> None:
    os.environ["COMFYUI_DIR"] = str(comfyui_env.set_up())
    run(comfyui_env.PYTHON, ROOT / "benchmarks" / "comfyui.py", *arguments)


def benchmark_prompt(*arguments: str) -> None:
    os.environ["COMFYUI_DIR"] = str(comfyui_env.set_up())
    run(comfyui_env.PYTHON, ROOT / "benchmarks" / "prompt.py", *arguments)


def lint() -> None:
    set_up()
    run("ruff", "check")
    run("ruff", "format", "--check")
    with _as_package() as folder:
        config = ROOT / "pyproject.toml"
        run("mypy", "--config-file", config, "--cache-dir", ROOT / ".mypy_cache", "wan_sp", cwd=folder)
        run("lint-imports", "--no-cache", config, cwd=folder)


if __name__ == "__main__":
    tests = test, test_gpu, test_comfyui, test_updates, test_newest
    functions = demo, *tests, benchmark_comfyui, benchmark_prompt, lint
    commands = {x.__name__.replace("_", "-"): x for x in functions}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    if sys.version_info < (3, 10):  # noqa: UP036 - this script meets whatever Python the machine has
        sys.exit("wan-sp needs Python 3.10 or later; run this script with one.")
    commands[sys.argv[1]](*sys.argv[2:])
