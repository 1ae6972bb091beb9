"""These tests run in `.comfyui/env`, where wan-sp is not installed: the server has only its clone."""

import json
import os
from pathlib import Path

import pytest

from support import nccl_rules
from support.comfyui.graphs import Stock
from support.comfyui.server import Server, install


@pytest.fixture(scope="session")
def traces(tmp_path_factory):
    """The workers run under the checker of NCCL's rules, and log to this folder."""
    folder = tmp_path_factory.mktemp("traces")
    os.environ["NCCL_RULES_TRACES"] = str(folder)
    os.environ["PYTHONPATH"] = str(Path(nccl_rules.__file__).with_name("site"))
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
    return install(tmp_path_factory.mktemp("Comfy UI v0.30 é"))


@pytest.fixture(scope="session")
def server(base):
    with Server(base) as server:
        yield server


@pytest.fixture(scope="session")
def stock(server):
    """`stock(graph)`: the oracle, `graph` on the stock loaders. ComfyUI drops our models as it runs."""
    results = {}

    def run(graph):
        output = graph(Stock())
        if (key := json.dumps(output.prompt())) not in results:
            results[key] = server.run(output)
        return results[key]

    return run
