"""The official image-to-video template after the click: its video, and its status in the page."""

import re
import shutil
import uuid

import pytest
from playwright.sync_api import expect
from safetensors.torch import load_file

from support.comfyui.graphs import assert_same
from support.comfyui.page import official, usual_files

FIGURES = r"Rank \d: \d+% busy, \d+% waiting"
MARKUP = "<a href='#'>a</a> <img src=x> &amp; [[b|http://b.invalid]] www.c.invalid __LNK0__"
ENTER = "const host = nodesOf().find(node => node.subgraph); app.canvas.openSubgraph(host.subgraph, host)"
SHOW_HOST_AT = """top => {
    const {pos: [x, y], size} = nodesOf().find(node => node.subgraph), {ds} = app.canvas
    Object.assign(ds, {scale: 0.5, offset: [800 - x, 2 * top - y]})
    app.canvas.draw(true)
    const [[left, above], [, bottom]] = [y - 30, y + size[1]].map(at => app.canvasPosToClientPos([x, at]))
    return {left, top: above, bottom}
}"""
RECORD = """
    window.shown = []
    const record = () => shown.push(document.querySelector('.wan-sp-status')?.innerText ?? '')
    app.api.addEventListener('progress_text', record)"""


@pytest.fixture(scope="module", autouse=True)
def _files(server):
    with usual_files(server):
        yield


@pytest.fixture
def template(page):
    """The page with the template in it, shrunk, and with a settings node that asks for two ranks."""
    page.command("Comfy.RefreshNodeDefinitions")
    workflow = official("video_wan2_2_14B_i2v")
    (picture,) = (node for node in workflow["nodes"] if node["type"] == "LoadImage")
    picture["widgets_values"][0] = "example.png"
    page.open(workflow, "Wan 2.2 14B image to video")
    page.edit("addNode('WanSPSettings').pos = [-2000, 0]")
    page.set_widgets(width=96, height=64, sp_degree=2)
    page.edit("""
        const host = nodesOf().find(node => node.subgraph)
        const short = {duration: 0.5, enable_turbo_mode: true}
        for (const widget of host.widgets) widget.value = short[widget.label] ?? widget.value""")
    return page


def decoded(server, prompt):
    """Run the prompt, and return its frames as they were before they were compressed."""
    (frames,) = (key for key, node in prompt.items() if node["class_type"] == "VAEDecode")
    name = uuid.uuid4().hex
    saving = {"class_type": "ProbeSave", "inputs": {"value": [frames, 0], "name": name}}
    server.wait(server.queue(prompt | {"probe": saving}))
    return load_file(server.base / "output" / name)["value"]


def test_the_template_gives_the_same_video_before_and_after_the_click(server, template):
    before = decoded(server, template.prompt())
    assert before.shape == (9, 64, 96, 3)
    template.convert("UseAllGPUs")
    logged = len(server.log)

    assert_same(decoded(server, template.prompt()), before)

    assert len(re.findall(FIGURES, server.log[logged:])) == 4, "two experts, on two ranks"


def test_the_status_shows_beside_the_subgraphs_node_and_on_the_nodes_inside(template):
    page, tab = template, template.tab
    page.convert("UseAllGPUs")
    page.set_widgets(noise_seed=5)
    page.edit(RECORD)
    page.command("Comfy.QueuePrompt")

    panel = tab.locator(".wan-sp-status")
    tab.locator("video").first.wait_for(state="attached", timeout=300_000)
    assert len(re.findall(FIGURES, panel.inner_text())) == 4
    assert any("2 x CPU" in text and "busy" not in text for text in page.evaluate("shown"))
    for top, is_under in ((100, True), (600, False)):  # The second leaves no room under the node.
        host = page.evaluate(SHOW_HOST_AT, top)
        box = panel.bounding_box()
        edge, hosts_edge = (box["y"], host["bottom"]) if is_under else (box["y"] + box["height"], host["top"])
        assert [box["x"], edge] == pytest.approx([host["left"], hosts_edge], abs=5)

    page.edit(ENTER)
    expect(tab.locator(".dom-widget", has_text=re.compile(FIGURES))).to_have_count(2, timeout=30_000)
    expect(panel).to_have_count(0)
    page.edit("app.canvas.setGraph(app.rootGraph)")
    expect(panel).to_be_visible()
    page.convert("UseOneGPU")
    expect(panel).to_have_count(0)


def test_status_and_titles_are_shown_as_text(template):
    page, tab = template, template.tab
    page.convert("UseAllGPUs")
    send = """
        const [node] = nodesOf('WanSPParallelize'), host = nodesOf().find(node => node.subgraph)
        node.title = argument
        app.api.dispatchCustomEvent('progress_text', {nodeId: `${host.id}:${node.id}`, text: argument})"""
    page.edit(send, MARKUP)
    expect(tab.locator(".wan-sp-status *")).to_have_text([MARKUP, MARKUP])

    page.edit(ENTER)
    widget = tab.locator(".dom-widget", has_text="b.invalid")
    expect(widget).to_have_text(MARKUP, timeout=30_000)
    page.edit(send, f"while in view: {MARKUP}")
    expect(widget).to_have_text(f"while in view: {MARKUP}")
    expect(widget.locator("a, img")).to_have_count(0)


def test_a_refusal_is_shown_as_text_and_ends_the_status(server, template):
    page, tab = template, template.tab
    page.convert("UseAllGPUs")
    models, name = server.base / "models/vae", "<img src=x> &amp;.safetensors"
    shutil.copy(models / "a model.safetensors", models / name)
    page.edit(
        """const host = nodesOf().find(node => node.subgraph), [node] = nodesOf('WanSPParallelize')
        host.widgets.find(widget => widget.name === 'vae_name').value = argument
        const status = {nodeId: `${host.id}:${node.id}`, text: 'Loading...'}
        app.api.dispatchCustomEvent('progress_text', status)""",
        name,
    )
    try:
        page.command("Comfy.QueuePrompt")
        message = tab.locator(".p-toast-message-error .p-toast-detail")
        expect(message).to_contain_text(f"{name}' holds a Wan transformer", timeout=120_000)
    finally:
        (models / name).unlink()
    expect(message.locator("*")).to_have_count(0)
    expect(tab.locator(".wan-sp-status")).to_contain_text("The last run failed.")
    expect(tab.locator(".wan-sp-status")).not_to_contain_text("Loading")
