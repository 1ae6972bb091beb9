"""The placement engine's adapter for diffusers' Wan transformer.

A script may edit, cast, move and save the model as if it were stock. An edited weight becomes the new source.
Weights that are not on the device are meta tensors.
"""

import weakref
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

from wan_sp.models.layers.linear import BLOCK_SCALES, QuantizedLinear
from wan_sp.models.patching import has_user_hooks, is_offloaded_by_others
from wan_sp.models.registry import STACKS, named_blocks
from wan_sp.models.state import state_of, update_state
from wan_sp.models.transformer.activations import activation_bytes, new_kv_cache_bytes
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import HEADROOM_BYTES, DeviceMemory
from wan_sp.sp_backend.torch_internals import (
    convert_tensors,
    override_conversion,
    register_state_dict_hook,
    storage_id,
    version_of,
)
from wan_sp.weights.absent_weight import AbsentWeight
from wan_sp.weights.division import Division, Footprint
from wan_sp.weights.edits import differing, short_digest
from wan_sp.weights.files import MappedStateDict
from wan_sp.weights.parts import Block, ParamRef, refs_of
from wan_sp.weights.placement import WeightPlacement
from wan_sp.weights.placement_choice import Demand, fastest_of
from wan_sp.weights.read_ahead import ReadAhead


def placement_of(model: nn.Module) -> "Placement | None":
    return state_of(model).placement


class Placement(WeightPlacement):
    """Brings the blocks' weights of one transformer to the device as `wanted` says, at each forward."""

    USES_INFERENCE_TENSORS = False

    def __init__(
        self, model: WanTransformer3DModel, sources: dict[str, Tensor], stored: MappedStateDict
    ) -> None:
        """Take over the blocks of `model`. `stored` holds the files of the sources, if any."""
        super().__init__([stored], DeviceMemory(model.device))
        self.wanted = "auto"
        self.group = Group(model.device)
        self._model, self._modules, self._sources = model, named_blocks(model), sources
        self._is_prepared = False  # For the current forward.
        self._other_expert: weakref.ref[Placement] | None = None
        self._reader: ReadAhead | None = None  # Of the other expert's files.
        self._layers: list[nn.Module] = []  # Of each parameter, when they were placed.
        self._marks: dict[str, object] = {}
        self._digests: dict[str, Tensor] = {}  # Of resident weights: a write through `.data` leaves no mark.
        with self._tensor_mode():
            self._empty(self._refs())

        for module in (model, model.patch_embedding):  # A script may call `forward`, or replace that layer.
            module.register_forward_pre_hook(self._begin)
        model.register_forward_hook(self._end, always_call=True)
        for index, block in enumerate(self._modules.values()):
            block.register_forward_pre_hook(partial(self._enter, index), prepend=True)
            block.attn2.register_forward_pre_hook(partial(self.after_exchange, index))
            block.register_forward_hook(partial(self.after_block, index), always_call=True)
        register_state_dict_hook(model, self._fill_state)
        for stack in (getattr(model, name) for name in STACKS if hasattr(model, name)):
            override_conversion(stack, partial(self._apply, stack))
        vars(model)["enable_group_offload"] = self._enable_group_offload
        update_state(model, placement=self)

    def join(self, group: Group, memory: DeviceMemory, wanted: str | None = None) -> None:
        """Set the group and the device memory that the weights are placed in. This is not a collective."""
        if group.device != self.group.device:
            self.evict()
        if memory is not self.memory:
            self.end_forward()
            self.expect(None)
        self.memory.evictables.discard(self)
        memory.evictables.add(self)
        self.group, self.memory, self.wanted = group, memory, wanted or self.wanted

    def preload(self) -> None:
        """Load the weights onto the device now, if that evicts no other model."""
        fastest = fastest_of(self.wanted)
        if self.current is None and self.size(fastest) + HEADROOM_BYTES <= self.memory.free_bytes():
            self._load_now(Division.explicit(fastest, len(self._modules)), self.group)

    def expect(self, other: "Placement | None") -> None:
        """Name the expert that takes turns with this one, so that the two share the device."""
        self._other_expert = weakref.ref(other) if other else None
        if other is None and self._reader:
            self._reader.stop()
            self._reader = None

    def demand(self, activations: int, tokens: int = 0) -> Demand:
        if not (other := self._other()):
            return Demand(activations, tokens)
        own = self.size("replicate")
        return Demand(activations, tokens, own / (own + other.size("replicate")))

    def _other(self) -> "Placement | None":
        other = self._other_expert() if self._other_expert else None
        return other if other and other is not self and other.memory is self.memory else None

    def size(self, placement: str) -> int:
        """The bytes that a rank holds of the blocks and the LoRAs."""
        return self.footprint().sizes(self.group.size)[placement]

    @property
    def resident_bytes(self) -> int:
        return 0 if is_offloaded_by_others(self._model) else super().resident_bytes

    # What the engine asks.

    def footprint(self) -> Footprint:
        config, loras = self._model.config, state_of(self._model).adapters
        in_loras, on_device = (loras.size(), loras.size(self.group.device)) if loras else (0, 0)
        return Footprint(
            [sum(x.numel() * x.itemsize for x in block.parameters()) for block in self._modules.values()],
            source=sum(x.nbytes for x in self._sources.values()),
            others=in_loras,
            widths=(config.num_attention_heads * config.attention_head_dim, config.ffn_dim),
            elsewhere=in_loras - on_device,
        )

    def _blocks(self) -> list[Block]:
        return [
            [
                ref._replace(source=self._source(ref.key), cast_to=ref.bound.dtype)
                for ref in self._refs([name])
            ]
            for name in self._modules
        ]

    def _set_up(self, device: torch.device, stale: Collection[str] | None) -> None:
        refs = self._refs()
        self._layers, self._marks, self._digests = [ref.layer for ref in refs], _marks_of(refs), {}

    def _watch_resident(self, index: int, refs: Block) -> None:
        self._marks |= _marks_of(refs)
        self._digests |= self._digests_of(refs)

    def _take_out(self, index: int, refs: Block) -> None:
        self._empty(refs)
        self._marks |= _marks_of(refs)

    def _matches_sources(self) -> bool:
        if self._placed is None or self._has_changed() or self._edited():
            return False
        return all(ref.cast_to == ref.bound.dtype for block in self._placed.sources.blocks for ref in block)

    def _release(self) -> None:
        self._sources |= {name: x.detach().cpu() for name, x in self._edited().items()}
        self._empty(self._refs())
        if loras := state_of(self._model).adapters:
            loras.leave_device()

    # Parameters, and a script's edits to them.

    def _refs(self, blocks: Iterable[str] | None = None) -> list[ParamRef]:
        """Return the parameters that these blocks, or all, have now."""
        names = self._modules if blocks is None else blocks
        return refs_of(x for name in names for x in self._modules[name].named_modules(prefix=name))

    def _source(self, name: str) -> Tensor:
        if name not in self._sources:
            raise UnsupportedError(
                f"The parameter {name!r} was added while the transformer's weights were not all on the "
                "device; undo that, or use weight_placement='replicate' on GPUs that hold them."
            )
        return self._sources[name]

    def _empty(self, refs: Block) -> None:
        for ref in refs:
            ref.bind(nn.Parameter(AbsentWeight(ref.bound.shape, ref.bound.dtype), ref.bound.requires_grad))

    def _digests_of(self, refs: Block) -> dict[str, Tensor]:
        """Return the digests of those weights on the device that still have their marks."""
        held = {ref.key: ref.bound for ref in refs if not ref.bound.is_meta}
        return {name: short_digest(x) for name, x in held.items() if self._marks.get(name) == _mark(x)}

    def _edited(self) -> dict[str, Tensor]:
        """Return the weights that a script has replaced or written to, so that their sources are stale."""
        refs = self._refs()
        digests = self._digests_of(refs)
        intact = digests.keys() - differing(self._digests, digests)
        return {ref.key: ref.bound for ref in refs if not (ref.bound.is_meta or ref.key in intact)}

    def _has_changed(self) -> bool:
        """Whether a parameter or a layer was replaced, cast or written to since the weights were placed."""
        refs = self._refs()
        return self._marks != _marks_of(refs) or self._layers != [ref.layer for ref in refs]

    # Hooks.

    @torch.compiler.disable
    def _begin(self, *_: object) -> None:
        self._is_prepared = False

    @torch.compiler.disable
    def _end(self, model: nn.Module, args: object, output: object) -> None:
        self.end_forward()
        if output is None:  # It has failed, or was cancelled.
            self.expect(None)

    @torch.compiler.disable
    def _enter(self, index: int, block: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._is_prepared:  # Not sooner: an offloading hook has now put the model before it away.
            self._is_prepared = True
            hidden_states, *_, timestep, rotary = args
            config, tokens, dtype = self._model.config, hidden_states.shape[:2].numel(), hidden_states.dtype
            activations = activation_bytes(config, tokens, dtype, timestep.ndim == 4)
            self._prepare_forward(tokens, activations + new_kv_cache_bytes(config, block, rotary, dtype))
        self.before_block(index)

    def _prepare_forward(self, tokens: int, activations: int) -> None:
        if is_offloaded_by_others(self._model):
            if not self.is_whole:
                raise UnsupportedError(
                    "Offloading hooks were put on a transformer whose weights wan-sp streams; "
                    "remove them, and use weight_placement='offload'."
                )
            return
        if self._placed and not self.is_whole and self._has_changed():
            self._unplace()
        other = self._other()
        if self._placed and other and not (other.current or self._reader):  # Its own file has been read.
            files = [file for stored in other._files for file in stored.states]
            self._reader = ReadAhead(files, self.footprint().source if self.current == "offload" else 0)
        self._prepare(self.group, self.wanted, self.demand(activations, tokens), self._may_overlap)
        self.group.barrier()

    def _may_overlap(self) -> bool:
        """A script's hooks may read any weight."""
        return not any(map(has_user_hooks, self._model.modules()))

    # Stock methods.

    @torch.inference_mode(False)
    def _apply(
        self, blocks: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True
    ) -> nn.Module:
        """Implement `to` and casts for the blocks.

        A move to another device evicts them until the next forward.
        """

        def probe(dtype: torch.dtype) -> Tensor:
            return convert(torch.empty(0, dtype=dtype, device=self.group.device))

        if probe(torch.uint8).device != self.group.device and self.resident_bytes:
            self.evict()
        if self._placed and self._placed.resident.pending:  # They would arrive in their old dtypes.
            self.evict()
        edited = self._edited()
        self._marks |= dict.fromkeys(edited)
        held = {ref.key: ref.bound.dtype for ref in self._refs() if not ref.bound.is_meta}
        exact = [name for name in held if name not in edited and self._sources[name].dtype == held[name]]
        convert_tensors(blocks, lambda x: x.to(probe(x.dtype).dtype) if x.is_meta else convert(x), recurse)
        marks = _marks_of(refs := self._refs())
        self._marks |= {name: marks[name] for name in exact}  # A cast of its source gives the same again.
        self._digests = self._digests_of(refs)
        return blocks

    def _enable_group_offload(self, *args: object, **kwargs: object) -> None:
        """Implement `enable_group_offload` as the "offload" placement, with no host copy for each rank."""
        self.wanted = "offload"
        self.evict()
        self._model.to(self.group.device)

    def _fill_state(self, model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
        """Make `state_dict` the stock one, whole and dequantized, under any placement."""
        if not self.is_whole:
            self._check_files()
        for ref in self._refs():
            if ref.bound.is_meta:
                state[prefix + ref.key] = self._source(ref.key).to(ref.bound.dtype, copy=True)
        for name, layer in model.named_modules():
            if isinstance(layer, QuantizedLinear):
                key = f"{prefix}{name}.weight"
                dense = layer.format.dequantize(state[key].cpu(), torch.float32, layer.format.scales)
                state[key] = dense.to(layer.bias.dtype)
                state.pop(f"{prefix}{name}.{BLOCK_SCALES}", None)


def _mark(parameter: Tensor) -> object:
    """Return a fingerprint that changes when the parameter is replaced, cast or written to."""
    return parameter.dtype, storage_id(parameter), parameter.is_inference() or version_of(parameter)


def _marks_of(refs: Block) -> dict[str, object]:
    return {ref.key: _mark(ref.bound) for ref in refs}
