import functools
import gc
import importlib.util
import os
import signal
from pathlib import Path

import pytest
import torch

from support import nccl_rules
from support.ranks import Ranks
from wan_sp.sp_backend.devices import resolve_devices

pytest.register_assert_rewrite("support.placement_suite")

if importlib.util.find_spec("hypothesis"):  # The `gpu` tests do without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

# The ranks need the cores, and the models are tiny.
torch.set_num_threads(1)
gc.set_threshold(200_000)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would ignore Ctrl-C.

TESTS = Path(__file__).parent

collect_ignore = ["comfyui"]  # They have an environment of their own: `scripts/dev.py test-comfyui`.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Eight ranks are slow on two cores."""
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("degree") == 8:
            item.add_marker("exhaustive")


def pytest_collection_finish():
    gc.freeze()  # Later collections skip the libraries' objects.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session", autouse=True)
def traces(tmp_path_factory):
    """Every process that a test starts runs under the checker of NCCL's rules, and logs to this folder."""
    folder = tmp_path_factory.mktemp("traces")
    paths = [TESTS / "support" / "site", TESTS, TESTS.parent / "benchmarks"]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_RULES_TRACES", str(folder))
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
        patch.setenv("HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="session")
def referee(traces):
    return nccl_rules.Referee(traces)


@pytest.fixture(autouse=True)
def _nccl_rules_hold(referee):
    yield
    assert referee.violations() == []


@pytest.fixture(scope="session")
def ranks(traces):
    """`ranks(degree)`: started once, and shared by all tests."""
    started = functools.cache(Ranks)
    return lambda degree, devices="cpu": started(resolve_devices(degree, devices))


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """`folder(kind)`: a saved pipeline, tokenizer and text encoder included."""
    from support import models

    @functools.cache
    def save(kind="t2v"):
        path = tmp_path_factory.mktemp(f"{kind} vidéo")
        models.build_pipeline(kind).save_pretrained(path)
        return path

    return save


@pytest.fixture(scope="session")
def stock(folder):
    """`stock(kind)`: the oracle, freshly loaded."""
    from support import models

    return lambda kind="t2v", **options: models.stock_class(kind).from_pretrained(folder(kind), **options)


@pytest.fixture(scope="session")
def video(stock):
    """`video(kind, **changes)`: what the oracle makes of that request."""
    from support import models

    made = {}

    def make(kind="t2v", **changes):
        if (key := repr((kind, changes))) not in made:
            made[key] = stock(kind)(**models.request(kind, **changes)).frames
        return made[key]

    return make


@pytest.fixture
def load(folder, ranks):
    """`load(kind, degree)`: our pipeline on the shared workers, closed after the test."""
    from support import models

    opened = []

    def load(kind="t2v", degree=2, devices="cpu", **options):
        if degree > 1:
            ranks(degree, devices)
        ours = models.our_class(kind)
        opened.append(ours.from_pretrained(folder(kind), sp_degree=degree, devices=devices, **options))
        return opened[-1]

    yield load
    for pipe in opened:
        pipe.close()


@pytest.fixture
def film(tmp_path):
    """`film(frames, name, ...)`: a video file."""
    from support.films import write_film

    return functools.partial(write_film, tmp_path)
