"""These tests run in `.comfyui/env`, where wan-sp is not installed: the server has only its clone."""

import functools
import json
import os
import shutil
from pathlib import Path

import pytest

from support import nccl_rules
from testbed.comfyui.graphs import ROUTES, Stock, assert_same
from testbed.comfyui.server import ROOT, Server, install

SUPPORT = Path(nccl_rules.__file__).parent

pytest.register_assert_rewrite("support.placement_suite")


@pytest.fixture(scope="session")
def traces(tmp_path_factory):
    """The workers run under the checker of NCCL's rules, and log to this folder."""
    folder = tmp_path_factory.mktemp("traces")
    os.environ["NCCL_RULES_TRACES"] = str(folder)
    paths = SUPPORT / "site", os.environ.get("PYTHONPATH"), ROOT / "tests", ROOT / "benchmarks"
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    return folder


@pytest.fixture(scope="session")
def referee(traces):
    return nccl_rules.Referee(traces)


@pytest.fixture(autouse=True)
def _nccl_rules_hold(referee):
    yield
    assert referee.violations() == []


@pytest.fixture(scope="session")
def base(tmp_path_factory, traces):
    base = install(tmp_path_factory.mktemp("Comfy UI v0.30 é"))
    shutil.copytree(SUPPORT / "comfyui/patch_pack", base / "custom_nodes/Patch-Pack")
    return base


@pytest.fixture(scope="session")
def server(base):
    with Server(base) as server:
        yield server


@pytest.fixture(scope="module")
def _browser_page(server):
    from support.comfyui.page import Page  # The other tests need no browser.

    with Page.of(server) as page:
        yield page


@pytest.fixture
def page(_browser_page):
    """ComfyUI's page, which a module's tests share. An uncaught error in it fails the test."""
    _browser_page.errors.clear()
    yield _browser_page
    assert _browser_page.errors == []


@pytest.fixture(scope="module")
def workers(traces):
    """`workers(degree)`: a pool that runs the tests' own functions, with no server."""
    import testbed.comfyui.in_process  # noqa: F401
    from support.ranks import Ranks
    from wan_sp.sp_backend.devices import resolve_devices

    started = []

    @functools.cache
    def start(degree):
        started.append(Ranks(resolve_devices(degree, "cpu")))
        return started[-1]

    yield start
    for ranks in started:
        ranks.pool.close()


def _remembered(run):
    results = {}

    def on_stock_loaders(graph):
        output = graph(Stock())
        if (key := json.dumps(output.prompt())) not in results:
            results[key] = run(output)
        return results[key]

    return on_stock_loaders


@pytest.fixture(scope="session")
def stock(server):
    """`stock(graph)`: the oracle, `graph` on the stock loaders. ComfyUI drops our models as it runs."""
    return _remembered(server.run)


@pytest.fixture(scope="session")
def stock_twice(server):
    """`stock_twice(graph)`: the oracle of `server.run_twice`."""
    return _remembered(server.run_twice)


@pytest.fixture(scope="session")
def assert_parity(server, stock_twice):
    """`assert_parity(graph, route)`: two runs in a row on three ranks give the stock results."""

    def check(graph, route, **settings):
        expected = stock_twice(graph)
        assert_same(server.run_twice(ROUTES[route](graph, **settings)), expected)
        assert len(server.workers) == 3

    return check
