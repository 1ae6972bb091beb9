"""GPUs that compute nothing, and a CUDA driver that lists them. `support/windows.py` installs them.

The machine has the cards 0 to 2, and `CUDA_VISIBLE_DEVICES` may name any others. Each process logs the
cards that it initializes or asks about in the folder SIMULATED_GPU_LOG. SIMULATED_DRIVER makes a fault.
"""

import ctypes
import os
import sys
import time
import types
import uuid
from pathlib import Path

NAMES = {0: "NVIDIA GeForce RTX 5090", 1: "NVIDIA GeForce RTX 4090", 2: "NVIDIA GeForce RTX 3060"}


def uuid_of(card):
    return uuid.UUID(int=card)


def touched_by(pid, folder):
    """The cards that a process has initialized or asked about."""
    log = Path(folder, str(pid))
    return set(map(int, log.read_text().split())) if log.exists() else set()


def _touch(*cards):
    if folder := os.environ.get("SIMULATED_GPU_LOG"):
        with Path(folder, str(os.getpid())).open("a") as log:
            print(*cards, file=log)


def _visible_cards():
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2").split(",")
    return [uuid.UUID(x[4:]).int if x.startswith("GPU-") else int(x) for x in listed]


class Driver:
    """Stands for nvcuda.dll."""

    def __init__(self):
        self.fault = os.environ.get("SIMULATED_DRIVER")
        if self.fault == "absent":
            raise FileNotFoundError("Could not find module 'nvcuda.dll'")

    def cuInit(self, flags):
        self.cards = _visible_cards()
        _touch(*self.cards)
        if self.fault == "hung":
            time.sleep(600)
        if self.fault == "crashing":
            os._exit(5)
        return 999 if self.fault == "failing" else 0

    def cuDeviceGetCount(self, count):
        count[0] = len(self.cards)

    def cuDeviceGet(self, device, index):
        device[0] = index

    def cuDeviceGetUuid_v2(self, identity, device):
        identity.raw = uuid_of(self.cards[device.value] + 10 * (self.fault == "other cards")).bytes

    def cuDeviceGetName(self, name, size, device):
        name.value = NAMES[self.cards[device.value]].encode()


def add_driver():
    library = ctypes.CDLL.__new__

    def load(cls, name, *args, **options):
        return Driver() if name == "nvcuda.dll" else library(cls)

    ctypes.CDLL.__new__ = load


def add_to_torch():
    """Only wan-sp and the tests' scripts see the GPUs, so libraries go on using the CPU."""
    torch, visible = sys.modules["torch"], _visible_cards()
    cuda = torch.cuda

    def card_of(device):
        index = getattr(device, "index", device) or 0
        _touch(*visible)  # CUDA initializes them all.
        if index >= len(visible):
            _touch(-1)  # Even if the error is caught.
            raise AssertionError("Invalid device id")
        return visible[index]

    def properties(device):
        card = card_of(device)
        return types.SimpleNamespace(uuid=uuid_of(card), name=NAMES.get(card, "NVIDIA GPU"))

    def set_device(device):
        cuda.card = f"card{card_of(device)}"

    def nothing(*args, **options):
        pass

    def for_us(answer, otherwise):
        def ask():
            caller = sys._getframe(1).f_globals.get("__name__", "")
            return answer if caller.startswith(("wan_sp", "__main__", "jobs")) else otherwise

        return ask

    cuda.is_available, cuda.device_count = for_us(True, False), for_us(len(visible), 0)
    cuda.get_device_properties, cuda.set_device = properties, set_device
    cuda.synchronize = nothing
    cuda.Event = type("Event", (), dict.fromkeys(("__init__", "record", "synchronize"), nothing))


def compute_on_the_cpu():
    """In a worker, take the caller's GPUs for the CPU, so that a model can run."""
    if "WAN_SP_OWN_GPU" in os.environ:
        sys.modules["wan_sp.sp_backend.pool.serialization"].from_parents = lambda device: type(device)("cpu")
