"""Go on with a run that cannot be split in ComfyUI's own process, as stock would run it.

The model is loaded there through our patcher's twin. A forward that the workers have refused has changed
nothing here, so that is possible in the middle of a run.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

from wan_sp.nodes.comfy import patcher as comfy_patcher
from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.common.weights.lazy_weight import LazyWeight
from wan_sp.nodes.common.weights.merged_weight import source_refs
from wan_sp.nodes.common.weights.patches import patches_of
from wan_sp.nodes.host import compiling, model_needs, plugins, preflight
from wan_sp.nodes.host.status import ON_ONE_GPU, Status
from wan_sp.nodes.host.twin import is_moved, twin_of
from wan_sp.nodes.mirror.stand_ins import describe
from wan_sp.sp_backend.errors import UnsupportedError

if TYPE_CHECKING:
    from wan_sp.nodes.host.model import ParallelPatcher

_OF_LOADING = re.compile(r"^__|clone|load|size|memory|pin|detach|unpatch_model|is_dynamic")
"""The names of a patcher's methods that only decide where its weights are."""


class LastResort:
    """Whether one patcher's run is on one GPU.

    After a run that was, the workers are not tried again until the prompt has other nodes, or the video
    another size. Trying costs two loads of the model.
    """

    def __init__(self) -> None:
        self.is_taken = False
        self._twin: Patcher | None = None
        """It is kept after its run, since ComfyUI unloads a patcher that is gone."""
        self._load: Callable[[Patcher], object] = comfy_patcher.load_on_gpu
        self._occasion: Hashable = None
        self._known: tuple[Hashable, str] | None = None

    @property
    def running_twin(self) -> Patcher | None:
        return self._twin if self.is_taken else None

    def prepare(self, patcher: "ParallelPatcher", load: Callable[[Patcher], Any], shape: Hashable) -> Any:
        """Begin a sampler's run. `load` is ComfyUI's loading of a patcher for it."""
        now = comfy_server.running()
        self._occasion = shape, frozenset(node["class_type"] for node in (now.prompt.values() if now else ()))
        self.is_taken, self._load = False, load
        known = self._known[1] if self._known and self._known[0] == self._occasion else None
        if reason := known or next(_obstacles(patcher), None):
            self._leave_workers(patcher, reason)
            self._twin = _loadable_twin(patcher)
        else:
            self._twin = None
        if self._twin:
            return load(self._twin)
        with comfy_patcher.needing_no_memory(patcher):
            return load(patcher)

    def take(self, patcher: "ParallelPatcher", reason: str) -> None:
        """Leave the workers from within a forward, whose wrappers may have changed the layers meanwhile."""
        self._leave_workers(patcher, reason)
        hooks, self._twin = patcher.current_hooks, _loadable_twin(patcher)
        if self._twin:
            with comfy_patcher.keeping_object_patches(patcher):
                self._load(self._twin)
            self._twin.model.current_patcher = patcher.model.current_patcher and self._twin
            self._twin.apply_hooks(hooks)

    def end_run(self) -> None:
        self.is_taken, self._load = False, comfy_patcher.load_on_gpu

    def _leave_workers(self, patcher: "ParallelPatcher", reason: str) -> None:
        preflight.refuse_all(compiling.refusals(patcher.compile_request))  # Mistakes are still errors.
        patcher.engine.close(reports=False)
        self.is_taken, self._known = True, (self._occasion, reason)
        announce(patcher.status, reason)


def announce(status: Status, reason: str) -> None:
    status.say(ON_ONE_GPU, *plugins.by_pack(reason).splitlines())


def _obstacles(patcher: "ParallelPatcher") -> Iterator[str]:
    """Yield why the workers cannot run this patcher, as far as that shows without a forward."""
    if comfy_patcher.TRANSFORMER in patcher.object_patches:
        yield "A node replaces the whole model, which the workers load from its file."
    if comfy_patcher.has_copies_on_other_gpus(patcher):
        yield "A node has copied the model to other GPUs."
    if is_moved(patcher):
        yield f"A node has moved the model to {patcher.load_device}."
    try:
        patcher.interception.weights.release(patcher)
        model_needs.check_patches(
            bool(patcher.hook_patches), bool(patcher.patches and patches_of(patcher).paged)
        )
    except UnsupportedError as reason:
        yield str(reason)
    for owner in (patcher, *type(patcher).__mro__, patcher.stock, *type(patcher.stock).__mro__):
        for name, method in vars(owner).items():
            is_override = (
                hasattr(comfy_patcher.ModelPatcher, name) and owner is not comfy_patcher.ModelPatcher
            )
            if is_override and plugins.is_plugins_code(method) and not _is_harmless(owner, name):
                yield f"{describe(method)} replaces the patcher's {name}."


def _is_harmless(owner: object, name: str) -> bool:
    """Whether the result stays stock's although the workers do not run this method of a plugin's."""
    return bool(_OF_LOADING.search(name)) or comfy_patcher.is_gguf_packs(owner)


def _loadable_twin(patcher: "ParallelPatcher") -> Patcher | None:
    """Return the twin, or None if that could not load these weights. Each is then merged when it is read."""
    if patcher.stock.is_dynamic() and patcher.hook_patches:
        return None
    if patcher.interception.weights.loading_would_undo_edits(patcher):
        return None
    if any(isinstance(ref.source, LazyWeight) for ref in source_refs(patcher.model.named_modules())):
        return None
    return twin_of(patcher)
