"""The stock results depend on nothing but the graph: not on chance, and not on what ran before."""

import pytest
import torch

from support.comfyui.changes import FORMATS, PATCHES
from testbed.comfyui.graphs import Stock
from testbed.comfyui.server import Server
from testbed.comfyui.variants import VARIANTS


@pytest.mark.exhaustive
def test_another_server_gives_the_same_results_in_another_order(base, stock_twice):
    graphs = VARIANTS | {case: graph for case, (graph, _) in FORMATS.items()} | PATCHES
    expected = {case: torch.stack(stock_twice(graph)) for case, graph in graphs.items()}
    with Server(base) as other:
        results = {case: torch.stack(other.run_twice(graphs[case](Stock()))) for case in reversed(graphs)}
    assert [case for case in graphs if not torch.equal(results[case], expected[case])] == []
