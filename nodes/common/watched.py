"""Choose the layers and the code that are compared with a fresh worker's, to find what nodes patched."""

import functools
import inspect
import sys
import types
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

from torch import nn

from wan_sp.nodes.comfy.attributes import MANAGED_ATTRIBUTES
from wan_sp.nodes.comfy.forward import LAYER_LIBRARIES, MODEL_CODE, PACKAGE, TOKEN_WISE_HELPERS, is_vae_module
from wan_sp.nodes.families import blocks_of, family_of
from wan_sp.nodes.mirror.baseline import Deltas, Namespaces, is_settled
from wan_sp.sp_backend.torch_internals import CALL_SLOT, HOOK_DICTS, MEMBER_DICTS, buffer_dict

Part = tuple[Hashable, str]
"""The name of a layer, and of one of its attributes."""

_LIBRARIES = (
    *(*LAYER_LIBRARIES, "torch", "torch.nn.functional"),
    *(f"torch.nn.modules.{name}" for name in ("linear", "normalization", "activation", "conv")),
)
_NOT_IN_A_FORWARD = {"load", "save", "compile", "manual_seed", "__init__", "_load_from_state_dict"}
"""Plugins replace these of torch's and ComfyUI's for all, and no forward needs that."""


def layers_of(model: nn.Module) -> dict[Hashable, nn.Module]:
    return dict(model.named_modules(remove_duplicate=False))


def layers_in_forward(layers: Mapping[Hashable, nn.Module]) -> dict[Hashable, nn.Module]:
    """Leave out those that only ComfyUI's own process runs. A model's file may lack their weights."""
    unused = family_of(layers[""]).before_sampling
    return {name: x for name, x in layers.items() if str(name).partition(".")[0] not in unused}


def is_layer_state(layer: Hashable, name: str, value: object) -> bool:
    is_around_the_call = name == CALL_SLOT or (layer == "" and name in HOOK_DICTS)  # That runs in ComfyUI.
    return not (is_around_the_call or name in MANAGED_ATTRIBUTES)


def parts_of(layers: Mapping[Hashable, nn.Module]) -> list[Part]:
    """Name the layers' buffers, and their other objects that can change inside."""
    of_torch = vars(nn.Module())
    return [
        (key, name)
        for key, layer in layers.items()
        for name, x in (vars(layer) | buffer_dict(layer)).items()
        if name not in of_torch and is_layer_state(key, name, x) and not is_settled(x, 0)
    ]


def parts_at(
    layers: Mapping[Hashable, nn.Module], parts: Iterable[Part], sent: Deltas
) -> dict[Hashable, Any]:
    """Return these parts, but for those that are `sent`. A patch that holds one has the worker's own."""
    found: dict[Hashable, Any] = {}
    for key, name in parts:
        put, _ = sent.get(key, ({}, []))
        holder = "_buffers" if name in buffer_dict(layers[key]) else name
        x = getattr(layers[key], name, None)
        if holder not in put and not is_settled(x, 0):
            found[key, name] = x
    return found


def layers_with_patched_code(
    layers: Deltas, code: Deltas, own_modules: Collection[str]
) -> tuple[set[Hashable], bool]:
    """Return the layers that have been given other code, and whether any of `own_modules` has.

    Data alone does not count. Patches leave theirs on the layers for good, where stock code ignores it.
    """

    def is_code(name: str, value: object) -> bool:
        return callable(value) or name in HOOK_DICTS or name in MEMBER_DICTS

    changed = {layer for layer, delta in layers.items() if any(is_code(*each) for each in delta.put.items())}
    return changed, any(path[0] in own_modules for path in code)  # type: ignore[index]


def modules_of(model: nn.Module) -> set[str]:
    """Name the modules that a model's forward runs through."""
    return {*own_modules_of(model), *_homes(model), *TOKEN_WISE_HELPERS, *_LIBRARIES}


def own_modules_of(model: nn.Module) -> set[str]:
    """Name the modules beside a model's class, and its blocks'. A patch to these may change any block."""
    own = (kind.__module__ for kind in type(model).__mro__ if kind.__module__.startswith(MODEL_CODE))
    packages = tuple(f"{name.rpartition('.')[0]}." for name in own)
    beside = {name for name in sys.modules if name.startswith(packages) and not is_vae_module(name)}
    return beside.union(*map(_homes, blocks_of(model))).difference(TOKEN_WISE_HELPERS, _LIBRARIES)


def _homes(module: nn.Module) -> set[str]:
    names = (type(layer).__module__ for layer in module.modules())
    return {name for name in names if name.startswith(MODEL_CODE)}


def code_of(modules: Iterable[str] | None = None) -> Namespaces:
    """Return these modules and their classes, each by its path of names. The default is all of ComfyUI's."""
    if modules is None:
        modules = (*(name for name in sys.modules if name.startswith(PACKAGE)), *_LIBRARIES)
    found: dict[Hashable, Any] = {}
    waiting: list[tuple[tuple[str, ...], Any]] = [
        ((name,), sys.modules[name]) for name in modules if name in sys.modules
    ]
    while waiting:
        path, space = waiting.pop()
        found[path] = space
        # Not those that it has imported, nor torch's hundreds.
        classes = ((name, x) for name, x in vars(space).items() if inspect.isclass(x))
        own_classes = ((name, x) for name, x in classes if x.__module__ == path[0] and x.__name__ == name)
        waiting += [((*path, name), x) for name, x in own_classes if path != ("torch",) or name == "Tensor"]
    return found


def is_imported(path: Any) -> bool:
    """Whether this process has the module or the class that a key of `code_of` names."""
    return path[0] in sys.modules and all(name in vars(sys.modules[path[0]]) for name in path[1:2])


def namespaces_at(paths: Iterable[Any]) -> Namespaces:
    """Return the modules and classes that these keys of `code_of` name."""
    return {path: functools.reduce(getattr, path[1:], sys.modules[path[0]]) for path in paths}


def is_code_state(path: Any, name: str, value: object) -> bool:
    if (name.startswith("__") and name != "__call__") or name in _NOT_IN_A_FORWARD or name == "_abc_impl":
        return False
    if path[0].startswith(PACKAGE):
        return not isinstance(value, types.ModuleType)
    # torch's data describes the process that it is in.
    return callable(value) or isinstance(value, (staticmethod, classmethod))
