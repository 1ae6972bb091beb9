"""What bounds a prompt on GPUs, as a CPU can count it."""

import tempfile
import time
from pathlib import Path

from testbed.comfyui.graphs import Parallelized
from testbed.comfyui.imports import HAS_IMPORTED
from testbed.comfyui.server import ROOT, Node, Server, install
from testbed.comfyui.templates import Inputs, wan
from testbed.waiting import eventually
from wan_sp.tools.measure.table import markdown

_TRAFFIC = "testbed.comfyui.weight_traffic"


def _seconds_to_start(server: Server, loaders: Parallelized) -> float:
    """Return how long after a prompt is queued its workers have imported ComfyUI, while its text waits."""
    go, started = server.base / "go", time.perf_counter()

    def hold(node: Node) -> Node:
        return Node("ProbeWait", value=node, until=str(go)) if node.kind == "CLIPTextEncode" else node

    prompt = server.queue(wan(loaders, Inputs())[1].rewritten(hold).prompt())
    assert eventually(lambda: all(server.ask_workers(HAS_IMPORTED, "comfy.sd")), 60)
    seconds = time.perf_counter() - started
    go.touch()
    server.wait(prompt)
    return seconds


def counts() -> None:
    """Count, for Wan's template on two CPU ranks: the workers' start, weights' traffic and Python calls."""
    from testbed.comfyui.split_cost import python_calls_in_a_block

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        base = install(Path(folder), "wan", script="template_files.py")
        with Server(base, libraries=ROOT / "benchmarks") as server:
            loaders = Parallelized(2, devices="cpu")
            print(f"The workers are ready {_seconds_to_start(server, loaders):.1f} s after Run.")
            for way, share in enumerate((1.01, 0.7), 1):
                server.ask_workers(f"{_TRAFFIC}:limit_room", share)
                for turn in range(3):
                    # Up to the latent: a decode needs more memory than these miniatures.
                    server.run(wan(loaders, Inputs(seed=10 * way + turn))[0])
                    last = server.ask_workers(f"{_TRAFFIC}:count_traffic")[0]
                waits = not all(0 in blocks for blocks in last["resident"])
                rows.append(
                    [f"{share:.0%}", f"{last['share']:.0%}", str(last["merges"]), "yes" if waits else "no"]
                )
    header = ["Room for the experts", "A warm prompt uploads", "Weights merged", "A first block waits"]
    print(f"\n{markdown(header, rows)}\n")
    print(
        f"A block makes {python_calls_in_a_block(2)} Python calls, and stock's {python_calls_in_a_block(1)}."
    )
