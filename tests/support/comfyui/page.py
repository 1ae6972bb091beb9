"""ComfyUI's own web page in headless Chromium, and the workflows and files that the tests open in it."""

import contextlib
import json
import re
import shutil
import wave
from importlib.resources import files

import av
import numpy as np
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from testbed.comfyui.graphs import picture
from testbed.comfyui.server import Node

OFFICIAL = files("comfyui_workflow_templates_json") / "templates"

# The usual name of each file, and the tiny one that stands for it. The text encoder's is never read.
USUAL_FILES = {
    "diffusion_models/wan2.1_t2v_1.3B_fp16": "t2v",
    "diffusion_models/wan2.1_vace_14B_fp16": "vace",
    "diffusion_models/wan2.1_14B_SCAIL_2_fp16": "scail 2",
    "diffusion_models/wan2.2_s2v_14B_fp8_scaled": "s2v",
    "diffusion_models/wan2.2_ti2v_5B_fp16": "5b",
    **{f"diffusion_models/wan2.2_t2v_{x}_noise_14B_fp8_scaled": "plain fp8" for x in ("high", "low")},
    **{f"diffusion_models/wan2.2_i2v_{x}_noise_14B_fp8_scaled": x for x in ("high", "low")},
    **{f"loras/wan2.2_i2v_lightx2v_4steps_lora_v1_{x}_noise": f"distilled {x}" for x in ("high", "low")},
    "text_encoders/umt5_xxl_fp8_e4m3fn_scaled": None,
}

_HELPERS = """() => {
    window.allGraphs = () => [app.rootGraph, ...app.rootGraph.subgraphs.values()]
    window.nodesOf = (...types) =>
        allGraphs().flatMap(graph => graph.nodes).filter(node => !types.length || types.includes(node.type))
    window.addNode = (type, graph = app.rootGraph) => graph.add(LiteGraph.createNode(type))
    window.setWidget = (node, name, value) => { node.widgets.find(x => x.name === name).value = value }
    window.toSubgraph = nodes => nodes[0].graph.convertToSubgraph(new Set(nodes)).node
    window.promote = (node, name) => {
        const slot = node.inputs.find(input => input.name === name)
        node.graph.addInput(name, slot.type).connect(slot, node)
    }
    window.ended = {}
    for (const event of ['execution_success', 'execution_error', 'execution_interrupted'])
        app.api.addEventListener(event, ({detail}) => { ended[detail.prompt_id] = event })
    window.inOnlyTab = async open => {
        const store = app.extensionManager.workflow
        await open()
        for (const other of [...store.openWorkflows])
            if (!store.isActive(other)) await store.closeWorkflow(other)
    }
}"""


def official(name):
    return json.loads((OFFICIAL / f"{name}.json").read_text(encoding="utf-8"))


def nodes_in(workflow):
    """The nodes of a saved workflow, and of its subgraphs."""
    graphs = [workflow, *(workflow.get("definitions") or {}).get("subgraphs", [])]
    return [node for graph in graphs for node in graph["nodes"]]


@contextlib.contextmanager
def usual_files(server):
    """Add a picture, a clip and a sound, and for the block, tiny models under the templates' names."""
    made = [server.base / "models" / f"{name}.safetensors" for name in USUAL_FILES]
    for file, tiny in zip(made, USUAL_FILES.values(), strict=True):
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(file.with_name(f"{tiny}.safetensors").read_bytes() if tiny else b"")
    Image.radial_gradient("L").convert("RGB").save(server.base / "input/example.png")
    clip = Node("CreateVideo", images=picture(frames=9), fps=16.0)
    saving = Node("SaveVideo", video=clip, filename_prefix="control", format="mp4", codec="auto")
    server.wait(server.queue(saving.prompt()))
    shutil.copy(next(server.base.glob("output/control*.mp4")), server.base / "input/control.mp4")
    with wave.open(str(server.base / "input/speech.wav"), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(32000))
    try:
        yield
    finally:
        for file in made:
            file.unlink()


def saved_frames(server, history):
    """The frames of the one video that a prompt saved."""
    ((file,),) = (output["images"] for output in history["outputs"].values() if "animated" in output)
    with av.open(server.base / "output" / file["subfolder"] / file["filename"]) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


class Page:
    """The page of one server. It can reach no other, and an uncaught error in it is kept in `errors`."""

    def __init__(self, server, browser):
        self.server, self.errors = server, []
        self.tab = browser.new_page(viewport={"width": 1560, "height": 900})
        self.tab.route(lambda url: not url.startswith(f"{server.url}/"), lambda route: route.abort())
        self.tab.goto(server.url, timeout=120_000)
        is_ready = "window.app?.graph && 'WanSPSettings' in LiteGraph.registered_node_types"
        self.tab.wait_for_function(
            f"{is_ready} && !document.querySelector('#splash-loader')", timeout=120_000
        )
        self.tab.wait_for_function("app.extensionManager.workflow.activeWorkflow")
        self.tab.on("pageerror", lambda error: self.errors.append(error.stack))
        self.toasts = self.tab.locator(".p-toast-message, [data-testid=toast]")  # By the frontend's version.
        self.evaluate = self.tab.evaluate
        self.evaluate(_HELPERS)

    @classmethod
    @contextlib.contextmanager
    def of(cls, server):
        found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
        chromium = next(found, None)
        assert chromium, "These tests need Chromium or Chrome on the PATH."
        with sync_playwright() as playwright:
            yield cls(server, playwright.chromium.launch(executable_path=chromium))

    def open(self, workflow, name="test"):
        """Open a saved workflow, or the graph of a `Node`."""
        if isinstance(workflow, Node):
            self.edit("await inOnlyTab(() => app.loadApiJson(argument, 'prompt'))", workflow.prompt())
            workflow = self.workflow()
        self.edit("await inOnlyTab(() => app.loadGraphData(...argument))", [workflow, True, True, name])

    def edit(self, script, argument=None):
        """Run statements that change the workflow, with the helpers above and `argument` at hand."""
        self.evaluate(f"async argument => {{ {script} }}", argument)

    def command(self, name):
        """Run one of the page's commands."""
        self.evaluate("name => app.extensionManager.command.execute(name)", name)

    def convert(self, name):
        """Run one of our commands, and return the text of its message."""
        self.dismiss_messages()
        self.command(f"WanSP.{name}")
        # The page counts any edit in the 50 ms after a step as a part of it. This timer ends after its own.
        self.evaluate("new Promise(resolve => setTimeout(resolve, 100))")
        return self.message()

    def message(self):
        return self.toasts.filter(has_text="GPU").inner_text().strip()

    def severity(self):
        """Of the one message: "success", "info", "warn" or "error"."""
        kind = self.toasts.evaluate("x => x.dataset.toastKind ?? x.className")
        return re.search("success|info|warn|error", kind)[0]

    def dismiss_messages(self):
        self.edit("const {toast} = app.extensionManager; (toast.dismissAll ?? toast.removeAll)()")
        expect(self.toasts).to_have_count(0, timeout=30_000)

    def prompt(self):
        """The prompt, without what the page adds as it learns it: the nodes' packs, and videos' previews."""
        prompt = json.loads(self.evaluate("async () => JSON.stringify((await app.graphToPrompt()).output)"))
        for node in prompt.values():
            node["_meta"] = {"title": node["_meta"].get("title")}
            node["inputs"].pop("video-preview", None)
        return prompt

    def workflow(self):
        """The workflow as it would be saved, but for the view and the order of execution."""
        workflow = json.loads(self.evaluate("JSON.stringify(app.rootGraph.serialize())"))
        workflow["extra"].pop("ds", None)
        for node in nodes_in(workflow):
            node.pop("order", None)
        return workflow

    def set_widgets(self, **values):
        """Set each widget of these names, on any node."""
        script = "for (const x of nodesOf().flatMap(node => node.widgets ?? []))"
        self.edit(f"{script} if (x.name in argument) x.value = argument[x.name]", values)

    def screenshot(self, name):
        """Save a picture to `screenshots` beside the server."""
        self.tab.wait_for_timeout(500)  # For the canvas to be drawn.
        self.tab.screenshot(path=self.server.base / "screenshots" / f"{name}.png")
