"""The nodes keep the inputs of earlier releases, and those releases' workflows open."""

import shutil

import pytest
from compatibility.releases import RELEASES, describe_node, incompatibilities, read_json
from playwright.sync_api import sync_playwright

# As shipped, most widgets say "auto", and could change places unseen. No two of a node's are alike here.
DISTINCT = {
    "sp_degree": 2,
    "devices": "cpu",
    "attention_backend": "native",
    "compute_dtype": "bf16",
    "weight_placement": "shard",
    "fp8_matmul": "off",
    "cfg_parallel": "on",
    "device_speeds": "1,0.5",
    "fp8_exchange": True,
    "weight_dtype": "fp8_e5m2",
    "split": "halo",
    "halo_latents": 3,
}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def page(server):
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert chromium, "These tests need Chromium or Chrome on the PATH."
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.goto(server.url)
        page.wait_for_function("window.app?.graph && 'WanSPSettings' in LiteGraph.registered_node_types")
        page.wait_for_function("!document.querySelector('#splash-loader')")
        yield page


def test_no_node_or_input_was_removed_or_changed(server, release):
    recorded = read_json(release / "nodes.json")
    infos = {name: info for each in recorded for name, info in server.get(f"/object_info/{each}").items()}
    assert incompatibilities(recorded, {name: describe_node(info) for name, info in infos.items()}) == []


@pytest.mark.parametrize("changes", [{}, DISTINCT], ids=["as shipped", "distinct values"])
def test_a_workflows_values_and_links_reach_the_same_inputs(page, release, changes):
    recorded, workflow = read_json(release / "nodes.json"), read_json(release / "workflow.json")
    ours = [node for node in workflow["nodes"] if node["type"] in recorded]
    assert {node["type"] for node in ours} >= {"WanSPSettings", "WanSPModelLoader", "WanSPVAELoader"}
    sources = {link: [str(node), slot] for link, node, slot, *_ in workflow["links"]}
    expected = {}
    for node in ours:
        saved = zip(recorded[node["type"]]["widgets"]["order"], node["widgets_values"], strict=True)
        values = {name: changes.get(name, value) for name, value in saved}
        node["widgets_values"] = list(values.values())
        links = {x["name"]: sources[x["link"]] for x in node["inputs"] if x["link"] is not None}
        expected[str(node["id"])] = values | links

    page.evaluate("workflow => app.loadGraphData(workflow, true, true, 'release')", workflow)

    prompt = page.evaluate("app.graphToPrompt()")["output"]
    opened = {node: {name: prompt[node]["inputs"].get(name) for name in expected[node]} for node in expected}
    assert opened == expected
