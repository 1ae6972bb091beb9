"""Route a model's forward and the reads of its weights while one of our patchers is the loaded one.

A stock sampler may use the same layers before or afterwards. So the routing is undone as an object patch is,
by whichever patcher ComfyUI loads next.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from wan_sp.nodes.comfy import forward as comfy_forward
from wan_sp.nodes.families import blocks_of, family_of
from wan_sp.nodes.host import plugins
from wan_sp.nodes.host.merge_on_read import MergeOnRead
from wan_sp.sp_backend.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from wan_sp.nodes.host.model import ParallelPatcher
from wan_sp.sp_backend.patching import patch_attr, wrap_call

_ABSENT = object()


class Interception:
    """Sends the model's forward to the workers, and gives whatever reads a weight here the merged one."""

    def __init__(self, layers: dict[Hashable, nn.Module]) -> None:
        self._layers = layers
        self.weights = MergeOnRead(layers)
        self._routes = ExitStack()

    @property
    def patcher(self) -> None:
        """Write-only: unpatching sets None, which removes our wrappers."""

    @patcher.setter
    def patcher(self, patcher: "ParallelPatcher | None") -> None:
        self._routes.close()
        if patcher is None:
            return
        model, routes = self._layers[""], ExitStack()
        loaded = weakref.ref(patcher, lambda _: routes.close())  # ComfyUI watches for the patcher's end.
        self._routes, blocks = routes, set(blocks_of(model))
        routes.enter_context(self.weights.loaded(patcher))
        routes.enter_context(wrap_call(model, partial(self._in_workers, loaded)))
        for name, layer in self._layers.items():
            if layer in blocks:
                routes.enter_context(wrap_call(layer, partial(_block_here, loaded, name)))

    def _in_workers(
        self, loaded: "weakref.ref[ParallelPatcher]", call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call the model here as far as its hooks and wrappers go, and try the rest in the workers."""
        model, patcher = self._layers[""], loaded()
        assert patcher is not None
        method = comfy_forward.method_inside_wrappers(model)
        own = vars(model).get(method, _ABSENT)

        def forward(*args: Any, **kwargs: Any) -> Any:
            args = comfy_forward.with_latents_first(args, kwargs)
            _check_inputs(model, args, kwargs)
            with _as_it_was(model, method, own):
                if not patcher.last_resort.is_taken:
                    try:
                        self.weights.release(patcher)
                        return patcher.engine.forward(patcher, method, args, kwargs)
                    except UnsupportedError as error:
                        reason = str(error)
                    patcher.last_resort.take(patcher, reason)
                return getattr(model, method)(*args, **kwargs)

        with patch_attr(model, method, forward):
            return call(*args, **kwargs)


@contextmanager
def _as_it_was(model: nn.Module, method: str, own: object) -> Iterator[None]:
    ours = vars(model).pop(method)
    if own is not _ABSENT:
        vars(model)[method] = own
    try:
        yield
    finally:
        vars(model)[method] = ours


def _check_inputs(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse the common mistakes here, where their messages can name a remedy."""
    context = comfy_forward.text_among(args, kwargs)
    family = family_of(model)
    if family.text_input and isinstance(context, Tensor):
        name, encoder = family.text_input
        width = context.shape[-1]
        with suppress(AttributeError):  # A node has replaced the layer.
            width = attrgetter(f"{name}.in_features")(model)
        if context.shape[-1] != width:
            raise InputError(
                f"The text conditioning is {context.shape[-1]} wide, and {family.name}'s is {width}; "
                f"use {encoder}."
            )


def _block_here(
    loaded: "weakref.ref[ParallelPatcher]",
    name: Hashable,
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run a block in ComfyUI's process, which then has to load the model."""
    if (patcher := loaded()) and not patcher.last_resort.is_taken:
        reason = f"{plugins.calling_plugin()} runs the model's {name} outside its forward."
        patcher.last_resort.take(patcher, reason)
    return call(*args, **kwargs)
