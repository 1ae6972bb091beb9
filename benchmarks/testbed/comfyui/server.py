"""Start ComfyUI with a clone of this project in it, and queue prompts as its web page does."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import psutil
from safetensors.torch import load_file

from testbed.waiting import eventually

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
IS_ON_GPU = bool(os.environ.get("COMFYUI_GPU"))
"""Whether ComfyUI and all the ranks share the first GPU."""
SEEDS = {"KSampler": "seed"} | dict.fromkeys(
    ("KSamplerAdvanced", "SamplerCustom", "RandomNoise"), "noise_seed"
)


class NodeError(Exception):
    def __init__(self, report):
        super().__init__(report["node_type"], report["exception_message"], *report["traceback"][-3:])
        self.node, self.kind = report["node_type"], report["exception_type"]
        self.message = report["exception_message"].strip()


def install(base, *model_arguments, script="make_models.py"):
    """What a clone would hold, with the changes that are not yet committed. And the models of `script`."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (base / "custom_nodes/wan-sp" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, base / "custom_nodes/wan-sp" / name)
    for name in ("probe_nodes.py", "probe_route.py", "small_vaes.py", "sparse_nodes.py"):
        shutil.copy(HERE / name, base / "custom_nodes")
    for folder in ("input", "output", "scratch", "user/default"):
        (base / folder).mkdir(parents=True)
    (base / "user/default/comfy.settings.json").write_text('{"Comfy.TutorialCompleted": true}')
    command = [sys.executable, HERE / script, base / "models", *model_arguments]
    paths = os.pathsep.join(
        filter(None, [os.environ["COMFYUI_DIR"], os.environ.get("PYTHONPATH"), str(ROOT / "benchmarks")])
    )
    subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, check=True)
    return base


class Server:
    def __init__(self, base, *flags, libraries="", scratch=None, is_exact=True):
        """On a GPU, an exact one computes as on a CPU. Any other is as people start it."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.base, self.url = base, f"http://127.0.0.1:{port}"
        self._log = base / f"{port}.log"
        self.scratch = (scratch or base / "scratch") / str(port)
        self.scratch.mkdir()
        comfyui = Path(os.environ["COMFYUI_DIR"])
        has_offline = '"--offline"' in (comfyui / "comfy/cli_args.py").read_text(encoding="utf-8")
        command = [sys.executable, comfyui / "main.py", "--offline" if has_offline else "--disable-api-nodes"]
        command += ["--force-fp32", "--disable-dynamic-vram"] * is_exact if IS_ON_GPU else ["--cpu"]
        command += ["--listen", "127.0.0.1", "--port", str(port), "--base-directory", base]
        command += ["--database-url", "sqlite:///:memory:", *flags]
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(libraries)]))
        env = {**os.environ, "PYTHONPATH": paths}
        if is_exact or not IS_ON_GPU:
            env |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        if IS_ON_GPU and is_exact:
            env |= {"NVIDIA_TF32_OVERRIDE": "0", "SIMULATE": f"{env.get('SIMULATE', '')} no-fp8-matmul"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=base, env={**env, "TMPDIR": str(self.scratch)}, stdout=log, stderr=log
            )
        if not eventually(lambda: "To see the GUI" in self.log or self.process.poll() is not None, 180):
            self.stop()
        assert self.process.poll() is None, self.log

    def __enter__(self):
        return self

    def stop(self, *exc_info):
        self.process.kill()
        self.process.wait()

    __exit__ = stop

    @property
    def log(self):
        return self._log.read_text()

    @property
    def workers(self):
        return {child.pid for child in psutil.Process(self.process.pid).children()}

    def get(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                text = reply.read().decode()
                return json.loads(text) if "json" in reply.headers.get("Content-Type", "") else text
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{path}: {error.read().decode()}") from None

    post = get

    def queue(self, prompt, **more):
        reply = self.post("/prompt", {"prompt": prompt, **more})
        assert not reply["node_errors"], reply
        return reply["prompt_id"]

    def wait(self, prompt_id, seconds=300, pause=0.02):
        """Its entry in the history. An error on a node is raised."""
        start = time.monotonic()
        while not (history := self.get(f"/history/{prompt_id}")):
            waited = time.monotonic() - start
            assert waited < seconds, self.log[-4000:]
            time.sleep(max(pause, min(waited / 8, 0.3)))  # Each question takes CPU time from the prompt.
        for event, report in history[prompt_id]["status"]["messages"]:
            if event == "execution_error":
                raise NodeError(report)
        return history[prompt_id]

    def run(self, output):
        """The tensor that a graph's latent or image output holds. With sound, it is a list of two."""
        name = uuid.uuid4().hex
        self.wait(self.queue(Node("ProbeSave", value=output, name=name).prompt()))
        saved = load_file(self.base / "output" / name)
        return [saved["value"], saved["sound"]] if "sound" in saved else saved["value"]

    def run_twice(self, output):
        """The results for two seeds. The second run finds the loaders and patches as the first left them.

        A node with a `session` input is run anew for the first, so it holds no state from an earlier test.
        """
        session = uuid.uuid4().hex

        def reseeded(offset):
            def change(node):
                if node.kind in SEEDS:
                    node.inputs[SEEDS[node.kind]] += offset
                if "session" in node.inputs:
                    node.inputs["session"] = session
                return node

            return output.rewritten(change)

        return [self.run(reseeded(offset)) for offset in (0, 1)]

    def ask_workers(self, job, argument=0):
        """Return each rank's answer to a job: "module:function", or the name of one of the tests' jobs."""
        return self.post("/probe", [job, argument])


class Node:
    """A node of a graph. As an input it means its first output, and `node[n]` another."""

    def __init__(self, kind, /, **inputs):
        self.kind, self.inputs = kind, {name: x for name, x in inputs.items() if x is not None}

    def __getitem__(self, index):
        return self, index

    def rewritten(self, change):
        """A copy of the graph, with `change(node)` in the place of each node. Inputs are changed first."""
        copies = {}

        def copy(x):
            if isinstance(x, tuple):
                return copy(x[0]), x[1]
            if not isinstance(x, Node):
                return x
            if x not in copies:
                copies[x] = change(Node(x.kind, **{name: copy(each) for name, each in x.inputs.items()}))
            return copies[x]

        return copy(self)

    def prompt(self, *other_outputs, first_id=0):
        numbers, prompt = {}, {}

        def link(x):
            node, index = x if isinstance(x, tuple) else (x, 0)
            if not isinstance(node, Node):
                return x
            if node not in numbers:
                inputs = {name: link(each) for name, each in node.inputs.items()}
                numbers[node] = str(first_id + len(numbers))
                prompt[numbers[node]] = {"class_type": node.kind, "inputs": inputs}
            return [numbers[node], index]

        for output in (self, *other_outputs):
            link(output)
        return prompt
