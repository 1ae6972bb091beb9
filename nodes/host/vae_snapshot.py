"""Copy a VAE for the workers as it is now, whatever has loaded it and whatever nodes have set on it.

The objects are pickled, with ComfyUI's classes by name, and the weights go through shared memory. A plugin's
code never goes, since it may keep state in this process: a VAE that can reach any is refused.
"""

import copyreg
import functools
import io
import pickle
import pkgutil
import sys
import types
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NoReturn

import cloudpickle
import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy import flags as comfy_flags
from wan_sp.nodes.comfy import vae as comfy_vae
from wan_sp.nodes.comfy.forward import MODEL_CODE
from wan_sp.nodes.comfy.objects import VAE
from wan_sp.nodes.common import watched
from wan_sp.nodes.host import plugins
from wan_sp.nodes.protocol import VAEContents, VAERecipe, VAETensor
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.pool.serialization import pack, unpack
from wan_sp.sp_backend.pool.shared_tensor import SharedTensor
from wan_sp.sp_backend.torch_internals import buffer_dict, parameter_dict
from wan_sp.weights.edits import bytes_of
from wan_sp.weights.parts import Parts, Weight, parts_of

_LIBRARIES = {"cloudpickle", "comfy", "comfy_kitchen", "einops", "numpy", "torch", "wan_sp"}
_LIBRARIES |= sys.stdlib_module_names
_COMPILED = "torch._dynamo"
_SAMPLES = 16
"""How many values of each weight are compared, to notice an edit in place."""
_ALIGNMENT = 64


class Snapshot:
    """A VAE at one moment. Taking it copies no weight. It raises `UnsupportedError` with the reason."""

    def __init__(self, vae: VAE) -> None:
        if comfy_vae.has_patches(vae):
            raise UnsupportedError("a node has patched its weights or layers")
        layers = list(vae.first_stage_model.modules())
        constants = _check_code(
            {kind for layer in layers for kind in type(layer).__mro__} - {nn.Module, object}
        )
        self._weights: list[Weight] = []
        tensors = []
        for layer, is_buffer, leaf, x in _tensors_of(layers):
            is_plain = type(x) in (Tensor, nn.Parameter)
            parts = (
                Parts.plain(x.detach(), comfy_vae.dtype_in_use(vae, layer, leaf, x))
                if is_plain
                else parts_of(x)
            )
            tensors.append(VAETensor(layer, leaf, is_buffer, parts.assembler))
            self._weights += parts.tensors
        stream = io.BytesIO()
        try:
            _Pickler(stream, vae, layers).dump(VAEContents(vae, tensors, constants))
        except (pickle.PicklingError, TypeError, ValueError) as error:
            raise UnsupportedError(f"it holds something that cannot be copied ({error})") from error
        self._body = stream.getvalue()
        self.identity = self._body, [_sample(weight) for weight in self._weights]
        """Equal for two snapshots of a VAE that has not changed."""

    def recipe(self) -> VAERecipe:
        """Copy the weights into shared memory."""
        sizes = (-(-weight.size // _ALIGNMENT) * _ALIGNMENT for weight in self._weights)
        *offsets, total = accumulate(sizes, initial=0)
        layout = [(at, x.source.shape, x.dtype) for at, x in zip(offsets, self._weights, strict=True)]
        memory, flags = SharedTensor([total], torch.uint8), comfy_flags.pickled()
        recipe = VAERecipe(flags, self._body, memory, layout, comfy_flags.reserved_bytes())
        for view, weight in zip(recipe.weights(), self._weights, strict=True):
            view.copy_(weight.source)
        return recipe


def _tensors_of(layers: list[nn.Module]) -> Iterator[tuple[nn.Module, bool, str, Tensor]]:
    for layer in layers:
        for is_buffer, members in enumerate((parameter_dict(layer), buffer_dict(layer))):
            yield from ((layer, bool(is_buffer), leaf, x) for leaf, x in members.items() if x is not None)


def _sample(weight: Weight) -> tuple[torch.Size, torch.dtype, bytes]:
    values = weight.source.reshape(-1)
    values = values[:: len(values) // _SAMPLES + 1].to(weight.dtype).cpu()
    return weight.source.shape, weight.dtype, bytes_of(values).numpy().tobytes()


def _refuse(x: object) -> NoReturn:
    where = x.__code__.co_filename if isinstance(x, types.FunctionType) else _home_of(x)
    raise UnsupportedError(plugins.by_pack(f"a node has given it code of its own, from {where}"))


def _home_of(x: Any) -> str:
    """Name the module that holds the code of a function, a class or an instance."""
    if isinstance(x, types.FunctionType):  # `functools.wraps` changes its `__module__`.
        return x.__globals__.get("__name__", "")
    return (x if isinstance(x, type) else type(x)).__module__


def _check_code(kinds: set[type]) -> dict[tuple[str, str], float]:
    """Refuse a plugin's patch to these classes or their modules. Return the modules' numbers."""
    modules = {*(kind.__module__ for kind in kinds), "torch.nn.functional"} & sys.modules.keys()
    names = {kind.__name__ for kind in kinds}  # What builds a layer no longer matters to one that is built.
    spaces: list[tuple[str, Any]] = [(kind.__module__, kind) for kind in (*kinds, comfy_vae.StockVAE)]
    spaces += [(name, sys.modules[name]) for name in sorted(modules)]
    code, constants = comfy_vae.tiling_functions(), dict[tuple[str, str], float]()
    for module, space in spaces:
        for name, x in vars(space).items():
            if type(x) in (int, float) and module.startswith(MODEL_CODE) and not isinstance(space, type):
                constants[module, name] = x
            elif name not in names and watched.is_code_state((module,), name, x):
                code.append(x.func if isinstance(x, functools.partial) else getattr(x, "__func__", x))
    for home, x in {_home_of(x): x for x in code}.items():
        if home in sys.modules and plugins.is_plugins(sys.modules[home]):
            _refuse(x)
    return constants


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, vae: VAE, layers: list[nn.Module]) -> None:
        super().__init__(stream)
        self._vae, self._layers = vae, set(layers)

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, (type, types.FunctionType)):
            home = _home_of(x)
            if home.partition(".")[0] not in _LIBRARIES or home.startswith(_COMPILED):
                _refuse(x)
            if isinstance(x, type) and home.startswith(MODEL_CODE) and "<" not in x.__qualname__:
                # By name, even if a plugin has bound that to something else in this process.
                return pkgutil.resolve_name, (f"{home}:{x.__qualname__}",)
            return super().reducer_override(x)
        if isinstance(x, comfy_vae.StockVAE):
            return object.__new__, (comfy_vae.StockVAE,), comfy_vae.own_attributes(self._vae, x)
        if isinstance(x, nn.Module):
            if x not in self._layers:
                raise UnsupportedError("a node has given it a layer of its own")
            tensors = parameter_dict(x), buffer_dict(x)
            empty = {
                name: dict.fromkeys(each) for name, each in vars(x).items() if any(each is y for y in tensors)
            }
            return copyreg.__newobj__, (type(x),), comfy_vae.own_attributes(self._vae, x) | empty  # type: ignore[attr-defined]
        if isinstance(x, Tensor):
            if not x.is_cpu:
                raise UnsupportedError("a node has left a tensor of its own on it")
            return unpack, ([bytearray(each) for each in pack(x)],)
        return NotImplemented
