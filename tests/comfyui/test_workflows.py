"""Finding our nodes and templates in ComfyUI's own web page, and running the templates."""

import io
from urllib.parse import quote

import pytest
from PIL import Image

from support.comfyui.page import OFFICIAL, saved_frames, usual_files
from testbed.comfyui.graphs import vision
from testbed.comfyui.server import ROOT
from testbed.comfyui.variants import COLOURS, SOUND

WORKFLOWS = sorted(file.stem for file in (ROOT / "workflows").glob("*.json"))

# wav2vec2, CLIP vision and SAM 3 have one size in ComfyUI, so these inputs are given in place of theirs.
ENCODED = COLOURS | {"audio_encoder_output": SOUND["audio_encoder_output"], "clip_vision_output": vision(1)}
MISWIRED = """() => [...app.rootGraph.links.values()]
    .map(link => link.resolve(app.rootGraph))
    .filter(({output, input}) => !LiteGraph.isValidConnection(output.type, input.type))
    .map(({input}) => input.name)"""


@pytest.fixture(scope="module", autouse=True)
def _files(server):
    with usual_files(server):
        yield


def shipped(server, name):
    return server.get(f"/api/workflow_templates/wan-sp/{quote(name)}.json")


def with_stand_ins(prompt):
    for name, stand_in in ENCODED.items():
        for node in [node for node in prompt.values() if name in node["inputs"]]:
            node["inputs"][name] = [name, 0]
            prompt[name] = {"class_type": stand_in.kind, "inputs": stand_in.inputs}
    return prompt


@pytest.mark.parametrize(
    ("words", "titles"),
    [
        *(
            (words, ["Use All GPUs", "Load Wan Model (multi-GPU)"])
            for words in ("Load Diffusion Model", "unet", "gguf")
        ),
        *(
            (words, ["Use All GPUs", "Load Wan VAE (multi-GPU)"])
            for words in ("parallel", "sequence parallel")
        ),
    ],
)
def test_the_node_search_finds_our_nodes(page, words, titles):
    page.command("Workspace.SearchBox.Toggle")
    page.tab.get_by_role("search").get_by_role("combobox").fill(words)
    results = page.tab.get_by_test_id("result-item")
    page.tab.wait_for_timeout(500)  # The search waits for typing to pause.
    first = "\n".join(results.all_text_contents()[:8])
    page.tab.keyboard.press("Escape")
    results.first.wait_for(state="detached")
    assert [title for title in titles if title not in first] == []


def test_the_template_browser_is_offered_them_all_with_thumbnails(server, page):
    assert len(WORKFLOWS) == 7
    assert sorted(server.get("/api/workflow_templates")["wan-sp"]) == WORKFLOWS
    for name in WORKFLOWS:
        reply = page.tab.request.get(f"{server.url}/api/workflow_templates/wan-sp/{quote(name)}.jpg")
        assert Image.open(io.BytesIO(reply.body())).size == (400, 400)


def test_each_model_file_has_a_download_link_that_an_official_template_has_too(server):
    official = "".join(file.read_text(encoding="utf-8") for file in OFFICIAL.iterdir() if "wan" in file.name)
    for node in (node for name in WORKFLOWS for node in shipped(server, name)["nodes"]):
        files = [x for x in node["widgets_values"] if str(x).endswith(".safetensors")]
        links = node["properties"].get("models", [])
        assert [link["name"] for link in links] == files
        for link in links:
            assert link["url"].endswith(f"/{link['directory']}/{link['name']}")
            assert link["url"] in official


def test_settings_saved_with_fewer_inputs_keep_their_values_and_get_the_defaults(server, page):
    workflow = shipped(server, WORKFLOWS[0])
    saved = {"sp_degree": 2, "devices": "cpu", "attention_backend": "native", "compute_dtype": "bf16"}
    saved |= {"weight_placement": "shard", "fp8_matmul": "off"}
    (node,) = (node for node in workflow["nodes"] if node["type"] == "WanSPSettings")
    node["widgets_values"] = list(saved.values())
    page.open(workflow)
    inputs = page.prompt()[str(node["id"])]["inputs"]
    assert inputs == saved | {"cfg_parallel": "auto", "device_speeds": "auto", "fp8_exchange": False}


@pytest.mark.parametrize("name", WORKFLOWS)
def test_it_opens_with_no_missing_node_and_runs_to_a_video(server, page, name):
    page.open(workflow := shipped(server, name), name)
    opened = page.evaluate("nodesOf().map(node => [node.type, node.type in LiteGraph.registered_node_types])")
    assert opened == [[node["type"], True] for node in workflow["nodes"]]
    assert page.evaluate(MISWIRED) == []
    page.screenshot(name)

    page.set_widgets(width=96, height=64, length=9, sp_degree=2)
    page.edit("for (const node of nodesOf('KSampler')) setWidget(node, 'steps', 3)")
    frames = saved_frames(server, server.wait(server.queue(with_stand_ins(page.prompt()))))
    assert frames.shape == (9, 64, 96, 3)
    assert frames[-1].std() > 5
    assert len(server.workers) == 2
