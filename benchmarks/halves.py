"""Make two cards out of one GPU, with NVIDIA's MPS on Linux. No setting of the card changes.

Processes on one GPU take turns, which hides all overlap. Under MPS they run at once, each on its share of the
multiprocessors. They still share the card's power, its memory's bandwidth and its link.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

_CONTROL = "nvidia-cuda-mps-control"
_BALLAST = """
import sys, torch
taken = torch.empty(torch.cuda.mem_get_info()[0] - int(sys.argv[1]), dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def on_halves() -> Iterator[None]:
    """Give each process that starts in the block half of the GPU's multiprocessors."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        subprocess.run([_CONTROL, "-d"], env=os.environ | variables, check=True)
        try:
            with mock.patch.dict(os.environ, variables, CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="50"):
                yield
        finally:
            subprocess.run([_CONTROL], input=b"quit\n", env=os.environ | variables, check=True)


@contextmanager
def leaving_free(size: int) -> Iterator[None]:
    """Take all but `size` bytes of the GPU's memory. ComfyUI's dynamic VRAM does not see MPS's own limit."""
    command = [sys.executable, "-c", _BALLAST, str(size)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ballast:
        assert ballast.stdout is not None
        ballast.stdout.readline()
        yield


def memory_limit(size: int) -> dict[str, str]:
    """Return the variable with which a process has this many bytes of the GPU's memory."""
    return {"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={size >> 20}M"}
