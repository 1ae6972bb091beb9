"""A script that prints each GPU's UUID and name as JSON, in CUDA's order: `python list_gpus.py`.

It asks the CUDA driver itself, since importing torch takes seconds. It creates no context, so it takes no
GPU memory. Run it only in a process of its own: the driver initializes every GPU that it lists.
"""

import ctypes
import json
import sys
import uuid


def main() -> None:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")

    def call(function: str, *args: object) -> None:
        if status := getattr(driver, function)(*args):
            sys.exit(f"{function} failed with CUDA error {status}")

    count, device = ctypes.c_int(), ctypes.c_int()
    identity, name = ctypes.create_string_buffer(16), ctypes.create_string_buffer(256)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.pointer(count))
    gpus = []
    for index in range(count.value):
        call("cuDeviceGet", ctypes.pointer(device), index)
        call("cuDeviceGetUuid_v2", identity, device)
        call("cuDeviceGetName", name, len(name), device)
        gpus.append((str(uuid.UUID(bytes=identity.raw)), name.value.decode()))
    print(json.dumps(gpus))


if __name__ == "__main__":
    main()
