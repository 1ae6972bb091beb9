"""The official image-to-video template after the click: its video, and its status in the page.

Each test of the status leaves a picture in `screenshots`, beside the server.
"""

import itertools
import re
import shutil
import uuid

import pytest
from playwright.sync_api import expect
from safetensors.torch import load_file

from support.comfyui.page import official, usual_files
from testbed.comfyui.graphs import Parallelized, assert_same, t2v
from testbed.comfyui.server import Node

FIGURES = r"Rank \d: \d+% busy, \d+% waiting"
MARKUP = "<a href='#'>a</a> <img src=x> &amp;"
ENTER = "const host = nodesOf().find(node => node.subgraph); app.canvas.openSubgraph(host.subgraph, host)"
SHOW_HOST_AT = """top => {
    const {pos: [x, y], size} = nodesOf().find(node => node.subgraph), {ds} = app.canvas
    Object.assign(ds, {scale: 0.5, offset: [800 - x, 2 * top - y]})
    app.canvas.draw(true)
    const [[left, above], [, bottom]] = [y - 30, y + size[1]].map(at => app.canvasPosToClientPos([x, at]))
    return {left, top: above, bottom}
}"""
EXPERTS = [f"wan2.2_i2v_{x}_noise_14B_fp8_scaled.safetensors" for x in ("high", "low")]
SEEDS = itertools.count(500)
A_WHILE = 120_000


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


def queue(page):
    """Press Run, with a new seed, and return the prompt's id."""
    seed = next(SEEDS)
    page.set_widgets(noise_seed=seed, seed=seed)
    with page.tab.expect_response(lambda reply: reply.url.endswith("/prompt")) as reply:
        page.command("Comfy.QueuePrompt")
    return reply.value.json()["prompt_id"]


def finish(page, prompt_id):
    page.tab.wait_for_function("id => id in ended", arg=prompt_id, timeout=A_WHILE)
    return page.evaluate("id => ended[id]", prompt_id)


def run(page):
    assert finish(page, queue(page)) == "execution_success"


def panels(page):
    return page.tab.locator(".wan-sp-status")


def open_small(page, degree=2, name="small", **inputs):
    """Open a sampler with our node, which has the size that it gets when it is added by hand."""
    page.open(Node("ProbeSave", value=t2v(Parallelized(degree), **inputs), name="small"), name)
    page.edit("""
        const [node] = nodesOf('WanSPParallelize')
        node.setSize(node.computeSize())
        app.canvas.ds.scale = 1
        app.canvas.centerOnNode(node)""")


def test_each_expert_is_named_under_the_subgraphs_node_and_under_its_own_inside(template):
    page, panel = template, panels(template)
    page.convert("UseAllGPUs")
    page.dismiss_messages()
    run(page)

    expect(panel.locator(".wan-sp-heading")).to_have_text([*EXPERTS, "wan_2.1_vae.safetensors"])
    assert len(re.findall(FIGURES, panel.inner_text())) == 4
    assert "..." not in panel.inner_text()
    page.screenshot("two experts")
    for top, is_under in ((100, True), (600, False)):  # The second leaves no room under the node.
        host = page.evaluate(SHOW_HOST_AT, top)
        box = panel.bounding_box()
        edge, hosts_edge = (box["y"], host["bottom"]) if is_under else (box["y"] + box["height"], host["top"])
        assert [box["x"], edge] == pytest.approx([host["left"], hosts_edge], abs=5)

    page.edit(ENTER)
    expect(panel).to_have_count(3)
    page.screenshot("two experts, inside")
    page.edit("app.canvas.setGraph(app.rootGraph)")
    expect(panel).to_have_count(1)
    page.convert("UseOneGPU")
    expect(panel).to_have_count(0)


def test_only_the_tab_that_ran_shows_the_status_and_an_undo_keeps_it(page):
    open_small(page, steps=40)
    first, copy = page.tab.evaluate_handle("app.extensionManager.workflow.activeWorkflow"), page.workflow()
    prompt_id = queue(page)
    page.edit("await app.loadGraphData(argument, true, true, 'a copy, with the same ids')", copy)
    assert finish(page, prompt_id) == "execution_success"
    page.screenshot("another tab")
    assert "2 x CPU" not in page.tab.inner_text("body")
    assert page.evaluate("nodesOf('WanSPParallelize')[0].widgets?.length ?? 0") == 0

    page.edit("await app.loadGraphData(argument.activeState, true, true, argument)", first)
    expect(panels(page)).to_contain_text(re.compile(FIGURES))
    page.convert("UseOneGPU")
    expect(panels(page)).to_have_count(0)
    page.command("Comfy.Undo")
    expect(panels(page)).to_contain_text(re.compile(FIGURES))
    page.screenshot("back in the first tab, after an undo")


def test_each_gpu_is_shown_during_sampling_and_no_run_leaves_anything_to_the_next(server, page):
    open_small(page, steps=10_000)
    prompt_id = queue(page)
    try:
        expect(panels(page)).to_contain_text(re.compile(rf"({FIGURES}.*\n){{2}}Sampling"), timeout=A_WHILE)
        page.screenshot("during sampling")
    finally:
        server.post("/interrupt", {})
    assert finish(page, prompt_id) == "execution_interrupted"
    expect(panels(page)).to_contain_text("The run was cancelled.")
    expect(panels(page)).not_to_contain_text("Sampling")
    page.screenshot("cancelled")

    page.set_widgets(steps=2)
    page.edit("""
        window.shown = []
        app.api.addEventListener('execution_start', () =>
            shown.push(document.querySelector('.wan-sp-layer').innerText), {once: true})""")
    run(page)
    assert page.evaluate("shown") == [""]
    expect(panels(page)).to_contain_text(re.compile(FIGURES))
    expect(panels(page)).not_to_contain_text("cancelled")

    page.edit("nodesOf('WanSPParallelize')[0].mode = 4")
    run(page)
    expect(panels(page)).to_have_count(0)
    page.screenshot("bypassed, and run again")


def test_a_single_device_is_said_in_every_run(page):
    open_small(page, degree=1)
    for _ in range(2):
        run(page)
        expect(panels(page)).to_contain_text("one device does all the work")


def test_four_ranks_can_be_read_under_a_node_that_was_added_by_hand_in_either_renderer(page):
    open_small(page, degree=4)
    run(page)
    before = page.workflow()
    try:
        for is_vue in (False, True):
            page.edit("await app.extensionManager.setting.set('Comfy.VueNodes.Enabled', argument)", is_vue)
            page.screenshot(f"four ranks, Nodes {1 + is_vue}.0")
            lines = panels(page).inner_text().splitlines()
            assert sum(bool(re.fullmatch(rf"{FIGURES}, peak \S+ GiB", line)) for line in lines) == 4
            assert panels(page).evaluate("x => x.scrollHeight <= x.clientHeight && x.offsetWidth >= 300")
            expect(panels(page)).to_be_in_viewport(ratio=1)
            if is_vue:
                node = page.tab.locator(".lg-node", has_text="Use All GPUs").bounding_box()
                assert 0 <= panels(page).bounding_box()["y"] - node["y"] - node["height"] < 20
            else:
                assert page.workflow() == before
        panels(page).get_by_role("button").click()  # So no node lies over it.
        expect(panels(page)).to_have_count(0)
    finally:
        page.edit("await app.extensionManager.setting.set('Comfy.VueNodes.Enabled', false)")


@pytest.mark.parametrize(
    ("file", "wrong", "words"),
    [
        (EXPERTS[0], "cut short", r"cut short.safetensors' is cut short.*download it again"),
        (EXPERTS[1], "a vae", r"a vae.safetensors' holds a Wan VAE, not a Wan transformer"),
        ("wan_2.1_vae.safetensors", "wan2.2_vae", r"'wan2.2_vae.safetensors'.*use wan_2.1_vae.safetensors"),
    ],
)
def test_a_wrong_file_is_named_before_any_sampling_until_the_next_run(server, template, file, wrong, words):
    page, banner = template, template.tab.locator(".wan-sp-error")
    page.convert("UseAllGPUs")
    page.dismiss_messages()
    swap = "for (const x of nodesOf().find(x => x.subgraph).widgets) if (x.value === argument[0])"
    page.edit(f"{swap} x.value = argument[1]", [file, f"{wrong}.safetensors"])
    logged = len(server.log)

    assert finish(page, queue(page)) == "execution_error"
    expect(banner).to_contain_text(re.compile(words))
    assert not re.search(FIGURES, server.log[logged:])
    page.screenshot(f"wrong file, {wrong}")
    ours, comfyuis = (x.bounding_box() for x in (banner, page.tab.get_by_test_id("error-overlay")))
    assert ours["y"] > comfyuis["y"] + comfyuis["height"]

    page.edit(f"{swap} x.value = argument[1]", [f"{wrong}.safetensors", file])
    run(page)
    expect(banner).to_have_count(0)
    assert re.search(FIGURES, server.log[logged:])


def test_file_names_are_shown_as_text_in_the_status_and_in_an_error(server, page):
    models, name = server.base / "models/diffusion_models", MARKUP.replace("/", "")
    file = shutil.copy(models / "t2v.safetensors", models / f"{name}.safetensors")
    try:
        open_small(page)
        page.set_widgets(unet_name=file.name)
        run(page)
        expect(panels(page).locator(".wan-sp-heading")).to_have_text(file.name)
        shutil.copy(models / "a lora.safetensors", lora := file.with_stem(f"{name} 2"))
        page.set_widgets(unet_name=lora.name)
        finish(page, queue(page))
        lora.unlink()
    finally:
        file.unlink()
    expect(page.tab.locator(".wan-sp-error")).to_contain_text(f'{name} 2.safetensors" holds a LoRA')
    expect(page.tab.locator(".wan-sp-layer").locator("a, img")).to_have_count(0)
