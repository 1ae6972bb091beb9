"""Let ComfyUI load a small VAE of a kind that it knows in only one size. As a plugin, it has no nodes.

Such a file's header has, under "small", the arguments to override for each class under `comfy.ldm`.
"""

import json
import pkgutil
from contextlib import ExitStack, contextmanager
from unittest import mock

import comfy.sd

NODE_CLASS_MAPPINGS = {}


@contextmanager
def overriding(arguments_by_class):
    with ExitStack() as stack:
        for name, arguments in arguments_by_class.items():
            kind = pkgutil.resolve_name(f"comfy.ldm.{name}")

            def build(self, *args, stock=kind.__init__, arguments=arguments, **kwargs):
                stock(self, *args, **kwargs | arguments)

            stack.enter_context(mock.patch.object(kind, "__init__", build))
        yield


def _load(self, *args, stock=comfy.sd.VAE.__init__, **kwargs):
    with overriding(json.loads((kwargs.get("metadata") or {}).get("small", "{}"))):
        stock(self, *args, **kwargs)


comfy.sd.VAE.__init__ = _load
