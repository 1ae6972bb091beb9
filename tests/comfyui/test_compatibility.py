"""The nodes keep the inputs of earlier releases, and those releases' workflows open."""

import pytest
from compatibility.releases import RELEASES, describe_node, incompatibilities, read_json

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

    page.open(workflow)

    prompt = page.prompt()
    opened = {node: {name: prompt[node]["inputs"].get(name) for name in expected[node]} for node in expected}
    assert opened == expected
