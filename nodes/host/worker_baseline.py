"""Know the model as one set of workers has it, so that a forward sends only what differs from that."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from wan_sp.nodes.comfy.forward import options_among
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.common import watched
from wan_sp.nodes.common.surroundings import Surroundings
from wan_sp.nodes.common.weights.loading import sample_weights
from wan_sp.nodes.common.weights.patches import patches_of, version_of
from wan_sp.nodes.host import plugins
from wan_sp.nodes.host.other_code import OtherCode, for_merging
from wan_sp.nodes.host.remote_model import RemoteModel
from wan_sp.nodes.mirror.baseline import Baseline, Deltas
from wan_sp.nodes.mirror.caller import Outgoing
from wan_sp.nodes.mirror.state import set_attributes
from wan_sp.nodes.mirror.tensors import TensorRegistry
from wan_sp.nodes.protocol import Call, Changes, Runner
from wan_sp.sp_backend.errors import UnsupportedError


class WorkerBaseline:
    def __init__(self, model: RemoteModel, workers: object, layers: Mapping[Hashable, nn.Module]) -> None:
        """Ask the `workers` that hold this model how it is fresh. `layers` are this process's."""
        fresh = model.call(Runner.fresh)[0]
        assert fresh is not None
        self.workers, self.own_modules = workers, fresh.own_modules
        self._model, self._fresh, self._own_layers = model, fresh, layers
        code = watched.code_of({path[0] for path in fresh.code})  # type: ignore[index]
        self._layers = Baseline(layers, fresh.layers, watched.is_layer_state)
        self._code = Baseline(code, fresh.code, watched.is_code_state)
        self._other_code = OtherCode(fresh.other_code, fresh.code)
        self._patch_tensors = TensorRegistry()
        self._patches: Hashable = None  # The version of the workers' weight patches.

    def check_weights(self) -> None:
        now, fresh = sample_weights(watched.layers_in_forward(self._own_layers)), self._fresh.weights
        if edited := [name for name, sample in fresh.items() if now.get(name, sample) != sample]:
            raise UnsupportedError(
                f"The weight {edited[0]!r} is not the one in the model's file, which the workers read: "
                "a node has edited it in place, or the file has changed."
            )

    def search_libraries(self) -> None:
        """Look for monkeypatches of other libraries than ComfyUI, which the next calls will bring along."""
        self._other_code.search_libraries()

    def has_patched_code(self) -> bool:
        """Whether a node has given the model's layers, or their modules, other code."""
        deltas = self._layers.deltas(), self._code.deltas()
        return any(watched.layers_with_patched_code(*deltas, self.own_modules))

    def call_of(self, method: str, args: Sequence[Any], kwargs: dict[str, Any], answers: list[Any]) -> Call:
        """Return a forward with all that differs here now."""
        deltas = self._layers.deltas(), self._code.deltas(), self._other_code.deltas()
        return Call(
            method, args, kwargs, options_among(args, kwargs), *deltas, Surroundings.capture(), answers
        )

    def shared_with(self, call: Call) -> dict[Hashable, Any]:
        """Return the objects of which the workers have their own, by name."""
        return {**self._own_layers, **watched.parts_at(self._own_layers, self._fresh.parts, call.layers)}

    def send_patches(self, patcher: Patcher, other_code: Deltas) -> None:
        """Send the weight patches if they have changed. A LoRA's tensors go once, at any strength."""
        code = for_merging(other_code)
        code_id = tuple((path, name, id(x)) for path, delta in code.items() for name, x in delta.put.items())
        if self._patches != (version := (version_of(patcher), code_id)):
            self._patches = None  # If the wait is cancelled, the workers make the change all the same.
            own = patches_of(patcher)
            own = replace(own, code=code, patches_id=own.patches_id and (own.patches_id, code_id))
            patches = Outgoing(own, plugins.policy(), self._patch_tensors, None, self._own_layers)
            self._model.call_with(patches, Runner.receive_patches, Runner.set_patches)
            self._patches = version

    def restore(self, changes: Changes) -> None:
        """Make here the changes that a forward has made in the workers, but for the random state."""
        for baseline, deltas in ((self._layers, changes.layers), (self._code, changes.code)):
            for key in deltas.keys() & baseline.namespaces.keys():
                set_attributes(baseline.namespaces[key], deltas[key])
        self._other_code.restore(changes.other_code)
        if changes.surroundings:
            changes.surroundings.apply()
