"""What a forward may read of the process around it: the environment, and ComfyUI's flags."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from wan_sp.nodes.comfy import flags as comfy_flags

_A_WORKERS_OWN = (
    "CUDA_",
    "HIP_",
    "NCCL_",
    "GLOO_",
    "OMP_",
    "MKL_",
    "PYTORCH_",
    "TORCH_NCCL_",
    "PYTHON",
    "WAN_SP_",
)
"""The pool sets some of these for each worker. Libraries read them only as they start."""


class Surroundings(NamedTuple):
    environment: Mapping[str, str]
    flags: Mapping[str, Any]

    @classmethod
    def capture(cls) -> "Surroundings":
        environment = {name: x for name, x in os.environ.items() if not name.startswith(_A_WORKERS_OWN)}
        return cls(environment, comfy_flags.shared_flags())

    def apply(self) -> None:
        """Make this process's the same, until they are applied again."""
        own = self.capture().environment
        for name in own.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update({name: x for name, x in self.environment.items() if own.get(name) != x})
        comfy_flags.set_flags(self.flags)
