"""The page's commands, Use All GPUs and Use One GPU: what they make of a workflow. Nothing is sampled."""

import itertools
import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from support.comfyui.page import OFFICIAL, nodes_in, official
from support.matrix import exhaustive, matrix
from testbed.comfyui.graphs import Ours, Stock, decode, latent, lora, sample, t2v, text, two_experts
from testbed.comfyui.server import Node

ALL, ONE = "UseAllGPUs", "UseOneGPU"
PARALLELIZE, OUR_VAE = "WanSPParallelize", "WanSPParallelizeVAE"
INPUTS = {PARALLELIZE: "model", OUR_VAE: "vae"}
STOCK = Stock()
ONLY_TILED = "only VAE Decode (Tiled) can divide"


def is_local_wan(workflow):
    """By the type of its text encoder, which every official Wan template sets."""
    nodes = nodes_in(workflow) if isinstance(workflow, dict) and "nodes" in workflow else []
    return any(x["type"] == "CLIPLoader" and "wan" in x["widgets_values"] for x in nodes)


def other_families_in(workflow):
    """How many loaders read LTX, MiniMax H3 or HunyuanVideo, by their files' names."""
    nodes = nodes_in(workflow) if isinstance(workflow, dict) and "nodes" in workflow else []
    files = (x["widgets_values"][0] for x in nodes if x["type"] in ("UNETLoader", "CheckpointLoaderSimple"))
    return sum(bool(re.search(r"(?<![a-z])ltx|minimax.?h3|fasth3|hunyuan.?video", x.lower())) for x in files)


NAMES = sorted(file.name.removesuffix(".json") for file in OFFICIAL.iterdir() if file.name.endswith(".json"))
WAN_TEMPLATES = [name for name in NAMES if is_local_wan(official(name))]
OTHER_TEMPLATES = [x for x in NAMES if other_families_in(official(x)) and x not in WAN_TEMPLATES]
TYPICAL = {
    "video_wan2_2_14B_i2v",  # A subgraph, with promoted file names and switches.
    "video_wan2_2_14B_s2v",  # A bypassed branch, and models that are wired into subgraphs.
    "video_wan21_scail2_character_replacement",  # Two subgraphs, each with a SAM3 checkpoint.
    "video_causal_forcing_i2v",  # Neither its model's name nor its nodes' say Wan.
    "video_wan_vace_14B_v2v",  # A loader that feeds no sampler.
    "video_minimax_h3_i2v",
    "video_ltx2_3_i2v",
    "video_hunyuan_video_1.5_720p_i2v",
    "ltxv_image_to_video",
}


def of_type(prompt, kind):
    return {key: node for key, node in prompt.items() if node.get("class_type") == kind}


def as_stock(prompt):
    """The prompt with our nodes skipped."""
    skipped = {
        key: x["inputs"].get(name)
        for kind, name in INPUTS.items()
        for key, x in of_type(prompt, kind).items()
    }
    result = {}
    for key, node in prompt.items():
        kind, inputs = node.get("class_type"), node["inputs"]
        if key not in skipped:
            result[key] = (
                kind,
                {n: skipped.get(x[0], x) if isinstance(x, list) else x for n, x in inputs.items()},
            )
    return result


def unserved(prompt):
    """The stock loaders whose model or VAE reaches any node but ours."""
    loaders = of_type(prompt, "UNETLoader") | of_type(prompt, "VAELoader")
    others = (node for node in prompt.values() if node.get("class_type") not in INPUTS)
    return {
        x[0] for node in others for x in node["inputs"].values() if isinstance(x, list) and x[0] in loaders
    }


def geometry(workflow):
    """The pairs of nodes that overlap, and the groups that hold each node."""
    overlaps, groups = set(), {}
    for graph in [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]:
        boxes = {}
        for node in graph["nodes"]:
            (x, y), (width, height) = node["pos"], node["size"]
            height *= node["type"] != "LoadVideo"  # It grows whenever its preview has loaded.
            boxes[node["id"]] = x, y - 30, x + width, y + height * (not node["flags"].get("collapsed"))
        for (one, a), (other, b) in itertools.combinations(boxes.items(), 2):
            if min(a[2], b[2]) - max(a[0], b[0]) > 1 and min(a[3], b[3]) - max(a[1], b[1]) > 1:
                overlaps.add(frozenset((one, other)))
        for key, (left, top, right, bottom) in boxes.items():
            x, y = (left + right) / 2, (top + bottom) / 2
            bounds = enumerate(group["bounding"] for group in graph["groups"])
            groups[key] = {n for n, (u, v, w, h) in bounds if u <= x <= u + w and v <= y <= v + h}
    return overlaps, groups


def kept(workflow):
    """What the user has set on each node, beyond its prompt. A subgraph's node holds its promoted values."""
    return {
        node["id"]: (
            [node.get(key) for key in ("title", "mode", "color")],
            node["properties"].get("models"),
            "-" in node["type"]
            and (node.get("widgets_values"), [x | {"link": x["link"] is not None} for x in node["inputs"]]),
        )
        for node in nodes_in(workflow)
        if node["type"] not in INPUTS
    }


def round_trip(page):
    """Convert the open workflow and convert it back, checking all that must hold of any workflow.

    Returns the first message with its severity, and the converted workflow.
    """
    prompt, before = page.prompt(), page.workflow()
    message = f"{page.convert(ALL)}\n({page.severity()})"
    converted, after = page.prompt(), page.workflow()
    assert as_stock(converted) == as_stock(prompt)
    assert kept(after) == kept(before)
    (old_overlaps, old_groups), (overlaps, groups) = geometry(before), geometry(after)
    assert overlaps <= old_overlaps
    assert {key: groups[key] for key in old_groups} == old_groups

    page.tab.dispatch_event("body", "mouseup")  # At which any later change would become a step to undo.
    assert "Nothing to convert" in page.convert(ALL)
    assert page.workflow() == after
    page.convert(ONE)
    assert page.prompt() == prompt
    assert kept(page.workflow()) == kept(before)
    assert "WanSP" not in json.dumps(page.workflow())

    page.command("Comfy.Undo")  # It loads the converted workflow as it would be from a file.
    assert page.prompt() == converted
    page.command("Comfy.Undo")
    assert page.prompt() == prompt
    assert geometry(page.workflow()) == geometry(before)
    page.command("Comfy.Redo")
    return message, after


def count(workflow, kind):
    return sum(node["type"] == kind for node in nodes_in(workflow))


def assert_converts(page, models=1, vaes=1):
    message, workflow = round_trip(page)
    assert (count(workflow, PARALLELIZE), count(workflow, OUR_VAE)) == (models, vaes), message
    return message


def assert_left(page, command=ALL):
    before = page.workflow()
    message = page.convert(command)
    assert page.workflow() == before
    return message


def video(model="t2v", vae="wan_2.1_vae", **inputs):
    return decode(STOCK.vae(vae), sample(STOCK.model(model), **inputs))


def prompted(kind):
    clip = Node("CLIPLoader", clip_name="encoder.safetensors", type=kind)
    return Node("CLIPTextEncode", clip=clip, text="a heron")


# The official templates.


def open_whole(page, name):
    """Open a template, and return whether this ComfyUI has all its nodes. If not, check what can be."""
    page.open(official(name))
    if page.evaluate("nodesOf().every(node => node.type in LiteGraph.registered_node_types)"):
        return True
    page.tab.wait_for_timeout(1000)
    page.errors.clear()  # The page has errors of its own over the missing nodes' wires.
    prompt = page.prompt()
    assert "followed by Use All GPUs" in page.convert(ALL)
    assert as_stock(page.prompt()) == as_stock(prompt)
    models = other_families_in(official(name)) or count(official(name), "UNETLoader")
    assert count(page.workflow(), PARALLELIZE) == models
    page.convert(ONE)
    assert page.prompt() == prompt
    return False


def test_the_templates_are_found():
    assert len(WAN_TEMPLATES) >= 39
    assert len(OTHER_TEMPLATES) >= 30
    assert {*WAN_TEMPLATES, *OTHER_TEMPLATES} > TYPICAL


@pytest.mark.parametrize("name", [x if x in TYPICAL else exhaustive(x) for x in WAN_TEMPLATES])
def test_an_official_template_is_converted_and_converted_back(page, name):
    if not open_whole(page, name):
        return
    before = page.workflow()
    _, after = round_trip(page)

    assert not unserved(page.prompt())
    assert (count(after, PARALLELIZE), count(after, OUR_VAE)) == (
        count(before, "UNETLoader"),
        count(before, "VAELoader"),
    )
    nodes, groups = nodes_in(after), geometry(after)[1]
    for node in (node for node in nodes if node["type"] == PARALLELIZE):
        (loader,) = (
            x
            for x in nodes
            if x["type"] == "UNETLoader" and x["outputs"][0]["links"] == [node["inputs"][0]["link"]]
        )
        assert (node["mode"], groups[node["id"]]) == (loader["mode"], groups[loader["id"]])


@pytest.mark.parametrize("name", [x if x in TYPICAL else exhaustive(x) for x in OTHER_TEMPLATES])
def test_another_familys_template_is_converted_with_each_vae_that_can_be_split(page, name):
    if not open_whole(page, name):
        return
    message, workflow = round_trip(page)
    assert count(workflow, PARALLELIZE) == other_families_in(official(name))
    assert message.endswith("(success)")
    prompt = page.prompt()
    for node in prompt.values():
        if (kind := node["class_type"]).startswith(("VAEDecode", "LTXVAudioVAEDecode")):
            (link,) = (x for key, x in node["inputs"].items() if key.endswith("vae"))
            is_split = kind == "VAEDecodeTiled" or (kind == "VAEDecode" and "h3" in name)
            may_be = kind == "VAEDecode" and count(workflow, "VAEDecodeTiled")  # It shares that one's VAE.
            assert may_be or (prompt[link[0]]["class_type"] == OUR_VAE) == is_split, kind
    served = [node["inputs"]["model"] for node in of_type(prompt, PARALLELIZE).values()]
    links = [(node["class_type"], x) for node in prompt.values() for x in node["inputs"].values()]
    assert {kind for kind, x in links if x in served} == {PARALLELIZE}


@pytest.mark.parametrize(
    "name",
    [
        "image_joyai_image_edit",
        *map(exhaustive, ("image_qwen_image", "sdxl_simple_example")),
    ],
)
def test_an_official_template_of_another_model_gets_a_message_and_is_left(page, name):
    page.open(official(name))
    message = assert_left(page)
    assert "Nothing to convert" in message
    assert "not a Wan, " in message
    assert "no wan-sp nodes" in assert_left(page, ONE)


# A frontend that does not do as we expect.

FAULTS = {
    "it makes no links": "nodes.connect = () => null",
    "it throws halfway": """let left = 2
        nodes.connect = function (...args) {
            if (!left--) throw new Error('No such method')
            return connect.apply(this, args)
        }""",
    "it loses a value": """nodes.connect = function (...args) {
            setWidget(nodesOf('SaveVideo')[0], 'filename_prefix', 'lost')
            return connect.apply(this, args)
        }""",
    "it cuts a bypassed branch": """nodes.connect = function (...args) {
            nodesOf('PreviewImage')[0].disconnectInput(0)
            return connect.apply(this, args)
        }""",
}


@matrix(fault=FAULTS, command=[ALL, ONE])
def test_a_command_that_goes_wrong_restores_the_workflow_and_says_so(page, fault, command):
    page.open(official("video_wan2_2_14B_i2v"))
    if command == ONE:
        page.convert(ALL)
    earlier = page.prompt()
    page.edit("""
        const preview = Object.assign(addNode('PreviewImage'), {mode: 4})
        nodesOf('LoadImage')[0].connect(0, preview, 0)
        setWidget(nodesOf('SaveVideo')[0], 'filename_prefix', 'not saved yet')""")
    prompt, before = page.prompt(), page.workflow()
    page.edit("window.nodes = LiteGraph.LGraphNode.prototype; window.connect = nodes.connect")
    page.edit(FAULTS[fault])
    try:
        message = page.convert(command)
    finally:
        page.edit("nodes.connect = connect")

    assert page.severity() == "error"
    assert re.search(r"frontend 1\.\d+.*Your workflow is as it was", message, re.DOTALL)
    page.screenshot(f"{fault}, {command}")
    assert (page.prompt(), kept(page.workflow())) == (prompt, kept(before))
    assert page.evaluate("nodesOf('PreviewImage')[0].isInputConnected(0)")
    assert page.evaluate("app.extensionManager.workflow.activeWorkflow.isModified")
    page.command("Comfy.Undo")
    assert page.prompt() == earlier, "The user's own last edit is the one to undo."


def test_values_that_are_drawn_anew_for_each_prompt_are_not_taken_for_changes(page):
    page.open(video(positive=prompted("wan")))
    page.edit("""
        window.draws = 0
        nodesOf('CLIPTextEncode')[0].widgets[0].serializeValue = () => `draw ${++draws}`""")
    assert "followed by Use All GPUs" in page.convert(ALL)
    assert "draw 1" in json.dumps(page.prompt())


# Where the commands are.


def test_the_menu_and_the_canvas_menu_have_both_commands(page):
    page.open(video())
    page.dismiss_messages()
    page.tab.locator(".comfy-menu-button-wrapper, [data-testid=comfy-menu-button]").click()
    page.tab.get_by_role("menuitem", name="Wan SP").hover()
    page.tab.get_by_role("menuitem", name="Use One GPU").wait_for()
    page.tab.get_by_role("menuitem", name="Use All GPUs").click()
    assert "t2v.safetensors" in page.message()
    assert of_type(page.prompt(), PARALLELIZE)

    page.edit("app.canvas.ds.offset = [-1e5, 0]; app.canvas.draw(true)")  # So that no node is in the way.
    entries = page.tab.locator(".litemenu-entry, [role=menuitem]").filter(visible=True)
    entries.get_by_text("Use All GPUs").wait_for(state="hidden")  # The first menu takes a moment to close.
    page.tab.mouse.click(200, 700, button="right")
    entries.get_by_text("Use All GPUs").wait_for()
    entries.get_by_text("Use One GPU").click()
    page.tab.wait_for_function("!nodesOf('WanSPParallelize').length")


# Wiring.

INTO_SUBGRAPH = "const loaders = nodesOf('UNETLoader', 'VAELoader'), host = toSubgraph(loaders);"
PROMOTE = """for (const node of nodesOf('UNETLoader', 'VAELoader')) promote(node, node.widgets[0].name);"""
SET_AND_GET = """
    class Virtual extends LiteGraph.LGraphNode {
        isVirtualNode = true
        constructor() { super(''); this.addInput('value', '*'); this.addOutput('value', '*') }
    }
    class Get extends Virtual {
        get link() { return nodesOf('Set')[0].getInputLink(0) }
        getInputLink() { return this.link }
        resolveVirtualOutput() {
            if (this.graph === app.rootGraph) return undefined
            return {node: app.rootGraph.getNodeById(this.link.origin_id), slot: this.link.origin_slot}
        }
    }
    LiteGraph.registerNodeType('Set', class extends Virtual {})
    LiteGraph.registerNodeType('Get', Get)
    const [loader] = nodesOf('UNETLoader'), [sampler] = nodesOf('KSampler')
    loader.connect(0, addNode('Set'), 0)
    addNode('Get').connect(0, sampler, 0);
"""
WIRINGS = {
    "straight to a subgraph's output": INTO_SUBGRAPH,
    "promoted through nested subgraphs": f"""{INTO_SUBGRAPH} {PROMOTE}
        const outer = toSubgraph([host]), [inner] = outer.subgraph.nodes
        for (const name of ['unet_name', 'vae_name'])
            if (!outer.inputs.some(x => x.name === name)) promote(inner, name)
        setWidget(outer, 'vae_name', 'another.safetensors')""",
    "a file name from a primitive outside": f"""{INTO_SUBGRAPH} {PROMOTE}
        const primitive = addNode('PrimitiveNode')
        primitive.connect(0, host, host.findInputSlot('vae_name'))""",
    "reroutes of both kinds": """
        const [loader] = nodesOf('UNETLoader'), [sampler] = nodesOf('KSampler'), reroute = addNode('Reroute')
        loader.connect(0, reroute, 0)
        reroute.connect(0, sampler, 0)
        for (const link of [...app.rootGraph.links.values()]) app.rootGraph.createReroute([0, 0], link)""",
    "Set and Get": SET_AND_GET,
    "Get in a subgraph": f"{SET_AND_GET} toSubgraph(nodesOf('Get', 'KSampler'))",
    "muted": "for (const node of nodesOf()) node.mode = LiteGraph.NEVER",
    "in a bypassed subgraph": f"{INTO_SUBGRAPH} host.mode = 4",
    "seen from inside": f"{INTO_SUBGRAPH} {PROMOTE} app.canvas.openSubgraph(host.subgraph, host)",
}


@pytest.mark.parametrize("wiring", WIRINGS)
def test_a_model_that_only_its_sampler_shows_to_be_wan_is_found_however_it_is_wired(page, wiring):
    page.open(video("not downloaded", "nor this", positive=prompted("wan")))
    page.edit(WIRINGS[wiring])
    page.edit("window.reroutes = app.rootGraph.reroutes.size")
    assert_converts(page)
    assert not unserved(page.prompt())
    assert page.evaluate("app.rootGraph.reroutes.size === reroutes")


@pytest.mark.parametrize(("second", "models"), [("low", 1), ("a lora", 0)])
def test_a_subgraph_that_is_used_twice_is_converted_once_if_both_uses_are_wan(page, second, models):
    page.open(sample(STOCK.model("high"), latent_image=sample(None)))
    page.edit(
        f"""{INTO_SUBGRAPH} {PROMOTE}
        const copy = addNode(host.type)
        copy.connect(0, nodesOf('KSampler').find(node => node.inputs[0].link == null), 0)
        setWidget(copy, 'unet_name', argument)""",
        f"{second}.safetensors",
    )
    if models:
        assert "(high.safetensors, low.safetensors)" in assert_converts(page, vaes=0)
        assert len(of_type(page.prompt(), PARALLELIZE)) == 2
    else:
        assert "in one use of its subgraph, it is not a Wan, " in assert_left(page)


def test_our_node_after_a_lora_is_enough_and_one_that_is_turned_off_is_mentioned(page):
    page.open(sample(Ours().parallelize(lora(STOCK.model("t2v")))))
    assert "Left" not in assert_left(page)
    page.edit("nodesOf('WanSPParallelize')[0].mode = 4")
    assert "bypassed or muted" in assert_left(page)


# What is converted, and what is left.


def test_a_file_that_is_there_is_judged_by_its_header_and_not_by_its_graph(page):
    page.open(video("t2v", positive=prompted("qwen_image")))
    assert_converts(page)
    page.open(video("a lora", "a model", positive=prompted("wan")))
    assert "(a lora.safetensors): it is not a Wan, " in assert_left(page)


@pytest.mark.parametrize(
    ("graph", "models", "vaes", "remark"),
    [
        pytest.param(video("Wan2_2 mix", "Wan2_1_VAE"), 1, 1, "", id="by names"),
        pytest.param(video("swan", "wandering"), 0, 0, "not a Wan, ", id="names that only look so"),
        pytest.param(
            video("wan/x", positive=prompted("qwen_image")), 0, 0, "serves no Wan, ", id="another encoder"
        ),
        pytest.param(video(vae="a model"), 1, 0, ONLY_TILED, id="a file of no VAE"),
        pytest.param(video(vae="lighttaew2_1"), 1, 0, ONLY_TILED, id="a tiny VAE"),
        pytest.param(video("ltxv", "ltx"), 1, 0, ONLY_TILED, id="LTX's VAE, not tiled"),
        pytest.param(video("h3", "h3"), 1, 1, "", id="H3's VAE"),
        pytest.param(decode(STOCK.vae(), latent()), 0, 1, "", id="a VAE alone"),
        pytest.param(
            Node("VAEDecodeTiled", vae=STOCK.vae("seedvr2_ema_vae"), samples=sample(STOCK.model("flux"))),
            0,
            1,
            "not a Wan, ",
            id="SeedVR2's VAE without its model",
        ),
    ],
)
def test_what_it_converts_and_what_it_says_of_the_rest(page, graph, models, vaes, remark):
    page.open(graph)
    message = page.convert(ALL)
    workflow = page.workflow()
    assert (count(workflow, PARALLELIZE), count(workflow, OUR_VAE)) == (models, vaes), message
    assert remark in message
    assert ("Left as it was" in message) == (remark not in ("", ONLY_TILED))


def test_a_checkpoints_model_and_vae_are_converted(page):
    checkpoint = Node("CheckpointLoaderSimple", ckpt_name="all in one.safetensors")
    page.open(decode(checkpoint[2], sample(checkpoint)))
    message = assert_converts(page)
    assert "followed by Use All GPUs, and followed by Use All GPUs (VAE)" in message
    assert message.count("all in one") == 1


@pytest.fixture
def pack_loader(page):
    """`pack_loader(type, **widgets)`: give the page another pack's model loader, until the test ends."""
    kinds = []

    def register(kind, **widgets):
        inputs = {"required": {name: [values] for name, values in widgets.items()}}
        info = {"name": kind, "display_name": kind, "category": "", "python_module": "custom_nodes.pack"}
        page.edit(
            "await app.registerNodeDef(argument.name, argument)",
            info | {"input": inputs, "output": ["MODEL"]},
        )
        kinds.append(kind)

    yield register
    page.edit("argument.forEach(type => LiteGraph.unregisterNodeType(type))", kinds)


@pytest.mark.parametrize(
    ("kind", "widget", "file", "models"),
    [
        ("UnetLoaderGGUF", "unet_name", "q8.gguf", 1),
        ("DiffusionModelLoaderKJ", "model_name", "t2v.safetensors", 1),
        ("SomeOtherLoader", "file", "wan2.2.safetensors", 0),
    ],
)
def test_another_packs_loader_is_served_if_we_know_it(page, pack_loader, kind, widget, file, models):
    pack_loader(kind, **{widget: [file]})
    page.open(decode(STOCK.vae(), sample(Node(kind, **{widget: file}))))
    assert ("does not know this loader" in assert_converts(page, models)) == (not models)


def test_the_server_tells_only_of_listed_files_whose_headers_it_can_read(server):
    models = server.base / "models"
    tensors = load_file(models / "vae/wan_2.1_vae.safetensors")
    tensors["decoder.head.2.weight"] = tensors["decoder.head.2.weight"].repeat(4, 1, 1, 1, 1)
    save_file(tensors, upscaler := models / "vae/twice as large.safetensors")
    unlisted = shutil.copy(models / "diffusion_models/t2v.safetensors", models / "outside.safetensors")
    expected = {
        **{f"diffusion_models/{x}": "Wan" for x in ("low.safetensors", "s2v.safetensors", "q8.gguf")},
        **{f"vae/{x}.safetensors": "Wan" for x in ("wan_2.1_vae", "wan2.2_vae")},
        "checkpoints/all in one.safetensors": "Wan",
        **{f"diffusion_models/{x}.safetensors": "LTX" for x in ("ltxv", "ltx23 int8")},
        "checkpoints/ltx23 checkpoint.safetensors": "LTX",
        "diffusion_models/h3 pruned.safetensors": "MiniMax H3",
        "diffusion_models/hunyuan.safetensors": "HunyuanVideo",
        "diffusion_models/flux.safetensors": None,
        "diffusion_models/a vae.safetensors": None,
        "vae/h3.safetensors": "MiniMax H3",
        "vae/ltx.safetensors": None,
        "vae/a model.safetensors": None,
        "vae/twice as large.safetensors": None,
    }
    untold = [f"diffusion_models/{x}.safetensors" for x in ("cut short", "absent", "../outside")]
    untold += [f"diffusion_models/{unlisted}", "loras/style.safetensors"]
    try:
        assert server.post("/wan-sp/families", [*expected, *untold]) == expected
    finally:
        upscaler.unlink()
    with pytest.raises(AssertionError, match="JSON list"):
        server.post("/wan-sp/families", [["vae"]])


# Converting back a workflow that was built on our nodes.


def test_our_loaders_become_the_stock_ones_and_the_settings_go(page):
    page.open(two_experts(STOCK))
    expected = sorted(node["class_type"] for node in page.prompt().values())
    page.open(two_experts(Ours(2)))
    page.set_widgets(weight_dtype="fp8_e5m2")
    before = page.prompt()

    assert "Left" not in page.convert(ONE)

    after = page.prompt()
    assert sorted(node["class_type"] for node in after.values()) == expected
    for key, node in after.items():
        ours = ("settings", "split", "halo_latents")
        assert node["inputs"] == {name: x for name, x in before[key]["inputs"].items() if name not in ours}
    assert "wan_sp" not in json.dumps(page.workflow()).lower().replace("wansp", "wan_sp")


def test_promoted_widgets_that_only_our_nodes_have_go_and_the_others_keep_their_values(page):
    page.open(decode(Ours(2).vae(), t2v(Ours(3))))
    page.edit("""
        const [loader] = nodesOf('WanSPModelLoader')
        const settings = loader.getInputNode(loader.findInputSlot('settings'))
        toSubgraph([settings])
        const host = toSubgraph(nodesOf('WanSPModelLoader', 'WanSPVAELoader'))
        for (const name of ['split', 'vae_name', 'halo_latents']) promote(nodesOf('WanSPVAELoader')[0], name)
        promote(nodesOf('WanSPModelLoader')[0], 'unet_name')
        const outer = toSubgraph([host]), [inner] = outer.subgraph.nodes
        for (const {name} of inner.widgets) if (!outer.inputs.some(x => x.name === name)) promote(inner, name)
        setWidget(outer, 'unet_name', 'i2v.safetensors')
        setWidget(outer, 'vae_name', 'wan2.2_vae.safetensors')""")
    page.convert(ONE)
    page.open(workflow := page.workflow())

    assert "wan_sp" not in json.dumps(workflow).lower().replace("wansp", "wan_sp")
    loaders = [
        node["inputs"]
        for kind in ("UNETLoader", "VAELoader")
        for node in of_type(page.prompt(), kind).values()
    ]
    assert loaders == [
        {"unet_name": "i2v.safetensors", "weight_dtype": "default"},
        {"vae_name": "wan2.2_vae.safetensors"},
    ]


@pytest.mark.parametrize("edit", ["toSubgraph([node])", "node.mode = LiteGraph.NEVER"])
def test_our_node_alone_in_a_subgraph_or_muted_leaves_the_same_wiring(page, edit):
    page.open(sample(Ours().parallelize(STOCK.model("t2v"))))
    page.edit(f"const [node] = nodesOf('WanSPParallelize'); {edit}")
    before = page.prompt()
    page.convert(ONE)
    page.open(workflow := page.workflow())
    assert not count(workflow, PARALLELIZE)
    assert as_stock(page.prompt()) == as_stock(before)


def test_a_gguf_file_goes_to_the_gguf_pack_or_is_said_to_need_it(page, pack_loader):
    page.open(sample(Ours(2).model("q8.gguf")))
    assert "(q8.gguf): a GGUF file needs the ComfyUI-GGUF pack" in assert_left(page, ONE)
    pack_loader("UnetLoaderGGUF", unet_name=["other.gguf", "q8.gguf"])
    page.convert(ONE)
    assert [node["inputs"] for node in of_type(page.prompt(), "UnetLoaderGGUF").values()] == [
        {"unet_name": "q8.gguf"}
    ]
    assert "WanSP" not in json.dumps(page.workflow())


def test_file_names_and_titles_are_shown_as_text(page):
    name, title = "wan <img src=x> <b>&amp;", "<a href='#'>Loader</a>"
    page.open(sample(STOCK.model(name), positive=text(1)))
    page.edit("nodesOf('UNETLoader')[0].title = argument", title)
    assert f"{title} ({name}.safetensors)" in page.convert(ALL)
    assert page.toasts.locator("img, b, a").count() == 0
