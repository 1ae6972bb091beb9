"""Load ComfyUI's model with its weights left in the file's mapping, which all the processes share."""

import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy.attributes import FILE_PREFIX, PREFIX
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.comfy.weights import layers as comfy_layers
from wan_sp.nodes.comfy.weights import loading as comfy_loading
from wan_sp.nodes.comfy.weights.loading import Attachment, Dtypes, GgufPack
from wan_sp.nodes.common.weights.lazy_weight import LazyWeight
from wan_sp.nodes.common.weights.merged_weight import source_refs
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import InputError, UnsupportedError
from wan_sp.sp_backend.memory import release_host_memory
from wan_sp.sp_backend.torch_internals import buffer_dict
from wan_sp.weights.edits import bytes_of
from wan_sp.weights.files import MappedStateDict, open_weights
from wan_sp.weights.layout import Weight
from wan_sp.weights.parts import ParamRef, parts_of

Opener = Callable[[Path], MappedStateDict]

_LOADER = Attachment["Loader"]("wan_sp.loader")
_FILES = Attachment[list[MappedStateDict]]("wan_sp.files")
_PAGED = Attachment[frozenset[str]]("wan_sp.paged")
_END_LENGTH = 128
"""A sample is both ends of a tensor. Each place that is read maps up to 2 MB, which neighbours share."""
_paged_by_model = weakref.WeakKeyDictionary[nn.Module, frozenset[str]]()
"""Found when a model is first taken over, and is not loaded. Loading casts layers, changing their sizes."""


@dataclass(frozen=True)
class Loader:
    """How to load one model again, in any process that has ComfyUI."""

    build: Callable[[Opener], Any]
    files: Sequence[Path]
    dtypes: Dtypes | None = None

    def load(self, copy_on_write: bool = False) -> Any:
        """Return a new patcher. Without `copy_on_write`, nothing may write to its weights."""
        opened: list[MappedStateDict] = []

        def open_file(path: Path) -> MappedStateDict:
            opened.append(open_weights(path, copy_on_write=copy_on_write))
            return opened[-1]

        with comfy_loading.loading_on_host(open_file, self.dtypes):
            patcher = self.build(open_file)
        _LOADER.set(patcher, self)
        _FILES.set(patcher, opened)
        return patcher


def files_of(patcher: Patcher) -> list[MappedStateDict]:
    """Return the files that a `Loader` has mapped for this patcher."""
    return _FILES.get(patcher) or []


def load_file(path: Path, weight_dtype: str) -> Any:
    """Load a Wan transformer as the stock loader would, from any file that wan-sp reads."""
    build = partial(_from_file, path, weight_dtype, comfy_loading.uses_dynamic_vram())
    return Loader(build, [path]).load(copy_on_write=True)


def loader_of(patcher: Patcher) -> Loader:
    """Return what loads this patcher's model again. No patcher may have that model loaded."""
    dtypes = Dtypes.of(patcher)
    if loader := _LOADER.get(patcher):
        return replace(loader, dtypes=dtypes)
    if init := patcher.cached_patcher_init:
        paths = (Path(x).absolute() for x in init[1] if isinstance(x, (str, Path)))
        build = partial(_from_init, init, patcher.is_dynamic())
        return Loader(build, [x for x in paths if x.is_file()], dtypes)
    if pack := GgufPack.of(patcher):
        files = _find_ggufs(patcher.model.diffusion_model)
        return Loader(partial(_from_gguf_pack, files, pack), list(files), dtypes)
    raise UnsupportedError(
        "This model's loader does not say which file it read, so the workers cannot load it. Load "
        "Diffusion Model, Load Checkpoint, Unet Loader (GGUF) and Load Wan Model (multi-GPU) do."
    )


def paged_layers(patcher: Patcher) -> frozenset[str]:
    """Name the layers that stock would page in by dynamic VRAM, for a patcher that we loaded or took over."""
    return _PAGED.get(patcher) or frozenset()


def take_over(patcher: Patcher, kind: type) -> Any:
    """Clone a patcher as an instance of `kind`, which does not use dynamic VRAM."""
    clone = patcher.clone()
    if clone.is_dynamic():
        model = clone.model.diffusion_model
        if model not in _paged_by_model:
            _paged_by_model[model] = comfy_layers.find_paged_layers(model)
        _PAGED.set(clone, _paged_by_model[model])
        comfy_loading.leave_dynamic_vram(clone)
    clone.__class__ = kind
    return clone


def keep_mapped(patcher: Patcher, loader: Loader) -> None:
    """Swap the weights that a stock loader has copied for the same ones in the file's mapping.

    Those that it has cast stay, in host memory: a stock sampler may use this model too.
    """
    if patcher.is_dynamic() or _LOADER.get(patcher):
        return
    model, fresh = patcher.model.diffusion_model, loader.load(copy_on_write=True)
    mapped = dict(fresh.model.diffusion_model.named_parameters())
    for named_layer in model.named_modules():  # A layer at a time, so that each copy is freed at once.
        for ref in source_refs([named_layer]):
            is_stock = type(ref.source) in (nn.Parameter, comfy_layers.QuantizedTensor)
            if is_stock and _is_same(ref.source, mapped.get(ref.key)):
                ref.bind(mapped[ref.key])
                for stored in files_of(fresh):
                    stored.drop_pages()
    model.to(CPU)
    release_host_memory()


def sample_weights(layers: Mapping[Hashable, nn.Module]) -> dict[str, Hashable]:
    """Return some values of each of these layers' own weights, alike however the model was loaded.

    It can be compared between processes, and unlike `digest` or `WriteProbe` it reads few pages of a file.
    """
    return {ref.key: _sample(ref) for ref in source_refs(layers.items())}


def _sample(ref: ParamRef) -> bytes:
    return b"".join(_ends(x.source).to(x.dtype).float().numpy().tobytes() for x in loaded_parts(ref))


def loaded_parts(ref: ParamRef) -> list[Weight]:
    """Return a weight's plain tensors, each with the dtype that it has however the model was loaded."""
    is_plain = type(ref.source) is nn.Parameter  # Under dynamic VRAM it has the file's dtype.
    dtype = comfy_layers.model_dtype(ref.layer, ref.leaf) if is_plain else None
    return [Weight(x.source, dtype or x.dtype) for x in ref.parts.tensors]


def _ends(x: Tensor) -> Tensor:
    data, size = bytes_of(x), _END_LENGTH * x.itemsize
    return torch.cat([data[:size], data[-size:]]).cpu().view(x.dtype)


def _raw(x: Tensor) -> Tensor:
    return bytes_of(x.as_subclass(Tensor))


def _is_same(x: Tensor, other: Tensor | None) -> bool:
    if type(other) is not type(x) or other is None or (other.shape, other.dtype) != (x.shape, x.dtype):
        return False
    pairs = zip(parts_of(x).tensors, parts_of(other).tensors, strict=True)
    return all(torch.equal(bytes_of(a.source).cpu(), bytes_of(b.source)) for a, b in pairs)


# The ways to build a model.


def _from_init(init: Sequence[Any], is_dynamic: bool, open_file: Opener) -> Any:
    """Call a `cached_patcher_init`: a function, its arguments, and perhaps an index into its result."""
    function, arguments, *index = init
    with comfy_loading.assigning_weights(LazyWeight):
        result = function(*arguments)
    patcher = result[index[0]] if index else result
    _fit_dtypes(patcher, is_dynamic)
    return patcher


def _from_file(path: Path, weight_dtype: str, is_dynamic: bool, open_file: Opener) -> Any:
    from wan_sp.nodes.common.weights import state_dicts  # No other loader needs what it imports.

    stored = open_file(path)
    tensors, metadata = state_dicts.read_state_dict(stored)
    keys, options = set(tensors), comfy_loading.WEIGHT_DTYPES[weight_dtype]
    try:
        with comfy_loading.assigning_weights(LazyWeight):
            patcher = comfy_loading.load_state_dict(tensors, options, metadata)
    except KeyError as error:
        raise state_dicts.not_found(stored, error) from error
    except (ValueError, TypeError, AssertionError, RuntimeError) as error:
        why = " ".join(str(error).split())[:160]
        raise state_dicts.not_whole(stored, f"its tensors do not fit its config ({why})") from error
    if patcher is None:
        raise state_dicts.not_whole(stored, "this version of ComfyUI does not know its layers")
    model = patcher.model.diffusion_model
    linear = (name for name, layer in model.named_modules() if hasattr(layer, "in_features"))
    wanted = {*dict(model.named_parameters()), *(f"{name}.weight" for name in linear)}
    state_dicts.check_fit(stored, sorted(wanted - keys), keys - model.state_dict().keys())
    _fit_dtypes(patcher, is_dynamic)
    if path.suffix.lower() != ".gguf":
        comfy_loading.copy_by_stock_loader(patcher, path, options)
    return patcher


def _from_gguf_pack(files: Mapping[Path, Collection[str]], pack: GgufPack, open_file: Opener) -> Any:
    tensors, metadata = dict[str, Tensor](), None
    for path, keys in files.items():
        open_file(path)  # So that a write to the file is noticed.
        found, own_metadata = pack.read(path)
        tensors |= {key: found[key] for key in keys}
        metadata = metadata or own_metadata  # The base model's file comes first.
    return pack.load(tensors, metadata)


def _find_ggufs(model: nn.Module) -> dict[Path, list[str]]:
    """Find the files that ComfyUI-GGUF has read a model from, with the keys of each, by its tensors' bytes.

    There are two if a VACE module was added to a base model.
    """
    wanted = dict(chain(model.named_parameters(), model.named_buffers()))
    # The other tensors may have been cast.
    raw = {key: _ends(_raw(x)) for key, x in wanted.items() if comfy_layers.is_from_gguf_pack(x)}
    matches = {}
    for path in comfy_loading.gguf_files():
        with suppress(InputError, UnsupportedError):  # Another file may be half downloaded.
            tensors = open_weights(path).tensors
            tensors = {key.removeprefix(FILE_PREFIX): x for key, x in tensors.items()}
            if all(torch.equal(_ends(_raw(tensors[key])), x) for key, x in raw.items() if key in tensors):
                matches[path.absolute()] = tensors.keys() & wanted.keys()
    files, left = {}, set(wanted)
    for path, keys in sorted(matches.items(), key=lambda item: -len(item[1])):
        if not raw.keys().isdisjoint(own := keys & left):
            files[path], left = sorted(own), left - own
    if not files or not left.isdisjoint(raw):
        raise UnsupportedError(
            "No GGUF file in models/diffusion_models holds this model's weights, so the workers cannot load "
            "it. Load Wan Model (multi-GPU) would tell them its file."
        )
    return files


def held_dtype(ref: ParamRef, paged: Collection[str]) -> torch.dtype:
    """Return the dtype in which stock holds a weight. Dynamic VRAM casts no small layer to or from fp8."""
    dtype = comfy_layers.model_dtype(ref.layer, ref.leaf) or ref.source.dtype
    is_preloaded = paged and comfy_layers.can_cast(ref.layer) and ref.layer_name not in paged
    return ref.source.dtype if is_preloaded and 1 in (dtype.itemsize, ref.source.itemsize) else dtype


def _fit_dtypes(patcher: Patcher, is_dynamic: bool) -> None:
    """Give each tensor the dtype that the stock loader would. Matrices are cast only when they are read."""
    model, dtypes = patcher.model.diffusion_model, Dtypes.of(patcher)
    paged = comfy_layers.find_paged_layers(model) if is_dynamic else frozenset()
    _PAGED.set(patcher, paged)
    for ref in source_refs(model.named_modules(prefix=PREFIX)):
        x, dtype = ref.source, held_dtype(ref, paged)
        if isinstance(x, LazyWeight):
            x = LazyWeight(x.stored, (dtypes.cast or x.dtype) if dtype.itemsize == 1 else dtype, x.stored_as)
        elif x.is_meta:  # The file lacks it, which ComfyUI has warned of.
            x = torch.zeros_like(x, device=CPU)
        elif type(x) is nn.Parameter and (x.dtype != dtype or x.data_ptr() % x.itemsize):
            x = LazyWeight(x.detach(), dtype)
        if x is not ref.source:
            ref.bind(nn.Parameter(x.dense() if isinstance(x, LazyWeight) and x.ndim != 2 else x, False))
    for layer in model.modules():
        for leaf, x in buffer_dict(layer).items():
            if x is not None:
                buffer_dict(layer)[leaf] = x.to(comfy_layers.model_dtype(layer, leaf), copy=True)
