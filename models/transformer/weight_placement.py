"""Place the weights of a transformer's blocks: replicated, sharded over the ranks, or in host memory.

Their sources are kept, most often in a mapped file. So a transformer can leave its device at no
cost, and come back under any placement. Weights that are not on the device are meta tensors.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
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
from wan_sp.models.transformer.lora import Adapters
from wan_sp.sp_backend.errors import InputError, UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import HEADROOM_BYTES, DeviceMemory
from wan_sp.sp_backend.torch_internals import (
    convert_tensors,
    override_conversion,
    parameter_dict,
    register_state_dict_hook,
    storage_id,
    version_of,
)
from wan_sp.weights.absent_weight import AbsentWeight
from wan_sp.weights.files import MappedStateDict
from wan_sp.weights.head_start import HeadStart
from wan_sp.weights.placement_choice import (
    PlacementChoice,
    StreamingWork,
    candidates,
    cover_flops,
    fastest_of,
    fits_cfg_parallel,
    placement_bytes,
)
from wan_sp.weights.prefetch import BlockWeights, OffloadPrefetcher, ShardedPrefetcher, Weight
from wan_sp.weights.resident import ResidentLoader


def placement_of(model: nn.Module) -> "Placement | None":
    return state_of(model).placement


class Placement:
    """Owns the blocks' weights of one transformer, and brings them to the device as `wanted` says."""

    def __init__(
        self, model: WanTransformer3DModel, sources: dict[str, Tensor], stored: MappedStateDict
    ) -> None:
        """Take over the blocks of `model`. `stored` holds the files of the sources, if any."""
        self.wanted = "auto"
        self.current: str | None = None
        self.memory = DeviceMemory(model.device)
        self._group = Group(model.device)
        self._holders = self._group  # The ranks among which the weights were last placed.
        self._model = model
        self._blocks = list(named_blocks(model).items())
        self._is_prepared = False  # For the current forward.
        self._sources = sources
        self._stored = stored
        self._prefetcher: OffloadPrefetcher | None = None
        self._loader: ResidentLoader | None = None  # While replicated blocks are still on their way.
        self._head_start = HeadStart()
        self._successor: weakref.ref[Placement] | None = None
        self._activations = 0  # Of the last forward since the weights were placed.
        self._choice = PlacementChoice()
        self._marks: dict[str, object] = {}
        self._sums: dict[str, Tensor] = {}  # Of replicated weights: a write through `.data` leaves no mark.
        self._resting: list[tuple[nn.Module, str, nn.Parameter]] = []
        self._empty()

        for module in (model, model.patch_embedding):  # A script may call `forward`, or replace that layer.
            module.register_forward_pre_hook(self._begin)
        model.register_forward_hook(self._end, always_call=True)
        for index, (_, block) in enumerate(self._blocks):
            block.register_forward_pre_hook(partial(self._enter, index), prepend=True)
            # Self-attention is under way by now, and its exchange is over.
            block.attn2.register_forward_pre_hook(partial(self._prefetch, index + 1))
            block.register_forward_hook(self._leave, always_call=True)
        register_state_dict_hook(model, self._fill_state)
        for stack in (getattr(model, name) for name in STACKS if hasattr(model, name)):
            override_conversion(stack, partial(self._apply, stack))
        vars(model)["enable_group_offload"] = self._enable_group_offload
        update_state(model, placement=self)

    def join(self, group: Group, memory: DeviceMemory, wanted: str | None = None) -> None:
        """Set the group and the device memory that the weights are placed in. This is not a collective."""
        if group.device != self._group.device:
            self.evict()
        if memory is not self.memory:
            self._head_start.evict()
            self.stop_uploads()
        self.memory.evictables.discard(self)
        memory.evictables.add(self)
        self._group, self.memory, self.wanted = group, memory, wanted or self.wanted

    def preload(self) -> None:
        """Load the weights onto the device now, if that evicts no other model."""
        if self.current is None and self.size(self._fastest) + HEADROOM_BYTES <= self.memory.free_bytes():
            self._place(self._fastest, self._claim_head_start(self._fastest))
            self._land_all()
            if isinstance(self._prefetcher, ShardedPrefetcher):
                self._prefetcher.load()

    def expect(self, successor: "Placement | None") -> None:
        """Name the model that runs after this one, which gets a head start. The one named before loses it."""
        if (before := self._successor and self._successor()) and before is not successor:
            before._head_start.evict()
        self._successor = weakref.ref(successor) if successor else None

    def size(self, placement: str) -> int:
        """The bytes that a rank holds of the blocks and the LoRAs."""
        return self._sizes(self._group.size)[placement]

    def _sizes(self, ranks: int) -> dict[str, int]:
        sizes = [sum(x.numel() * x.itemsize for x in block.parameters()) for _, block in self._blocks]
        loras = self._adapters.size() if self._adapters else 0
        return {each: size + loras for each, size in placement_bytes(sizes, ranks).items()}

    def lacks(self, activations: int) -> bool:
        """Whether more free memory would let it run faster, or at all."""
        held = self.resident_bytes + self._head_start.resident_bytes
        return self.size(self._fastest) + activations > self.memory.free_bytes() + held

    def fits_cfg_parallel(self, group: Group, tokens: int, among_all: int, in_cfg_group: int) -> bool:
        """Whether CFG parallel keeps the placement, given the activation bytes without it and with it."""
        needs = (self._sizes(group.size), among_all), (self._sizes(group.size // 2), in_cfg_group)
        return fits_cfg_parallel(self.wanted, candidates(self._work(tokens), group), *needs, self.memory)

    def _work(self, tokens: int) -> StreamingWork:
        config, size = (
            self._model.config,
            sum(x.nbytes for _, block in self._blocks for x in block.parameters()),
        )
        cover = cover_flops(config.num_attention_heads * config.attention_head_dim, config.ffn_dim, tokens)
        return StreamingWork(size, self._source_bytes, len(self._blocks) * cover)

    @property
    def _source_bytes(self) -> int:
        return sum(x.nbytes for x in self._sources.values())

    @property
    def resident_bytes(self) -> int:
        if not self.current or is_offloaded_by_others(self._model):
            return 0
        return self._sizes(self._holders.size)[self.current] - self._loras_elsewhere()

    def evict(self) -> None:
        self._head_start.evict()
        self._unplace()

    def _unplace(self) -> None:
        self.stop_uploads()
        if self._prefetcher:
            self._prefetcher.wait()
        self._leave()
        self._sources |= {name: x.detach().cpu() for name, x in self._edited().items()}
        self._prefetcher = self._loader = self.current = None
        self._activations = 0
        self._empty()
        if self._adapters:
            self._adapters.leave_device()

    def stop_uploads(self) -> None:
        """End the thread that brings weights from host memory. The next forward goes on from there."""
        for each in (self._prefetcher, self._loader):
            if each:
                each.close()

    @property
    def _adapters(self) -> Adapters | None:
        return state_of(self._model).adapters

    @property
    def _fastest(self) -> str:
        """The fastest placement that is allowed."""
        return fastest_of(self.wanted)

    def _loras_elsewhere(self) -> int:
        """The bytes that have yet to come to the device."""
        loras = self._adapters
        return loras.size() - loras.size(self._group.device) if loras else 0

    # Choosing and placing.

    def _prepare(self, tokens: int, activations: int) -> None:
        if is_offloaded_by_others(self._model):
            if self.current != "replicate":
                raise UnsupportedError(
                    "Offloading hooks were put on a transformer whose weights wan-sp streams; "
                    "remove them, and use weight_placement='offload'."
                )
            return
        if self.current == "shard" and self._holders.device_group is not self._group.device_group:
            self.evict()
        sizes = self._sizes(self._group.size)
        if (placement := self.wanted) == "auto":
            work = self._work(tokens)
            placement = self._choice.choose(sizes, activations, work, self.current, self._group, self.memory)
        if placement != self.current or (
            (self._prefetcher or self._loader) and self._marks != self._survey()
        ):
            self._unplace()
        ahead = None if self.current else self._claim_head_start(placement)
        to_come = self._loras_elsewhere() if self.current else sizes[placement]
        self.memory.evict_until(to_come - (ahead.resident_bytes if ahead else 0) + activations, keep=self)
        if self.current is None:
            self._place(placement, ahead)
        shards = self._prefetcher if isinstance(self._prefetcher, ShardedPrefetcher) else None
        if self.current == "offload" or self._loader or (shards and not shards.is_loaded):
            self._stored.check_unchanged()
        if shards:
            shards.begin(may_overlap=True)
        if self._loader and any(map(has_user_hooks, self._model.modules())):  # They may read any weight.
            self._land_all()
        # Only once a forward has shown what it needs, and this model's own file has been read.
        if activations <= self._activations and (successor := self._successor and self._successor()):
            successor._get_head_start(self, activations + self._loras_elsewhere())
        self._activations = activations
        self._group.barrier()  # Wait here for a rank that is still reading: NCCL would time out.

    @torch.inference_mode(False)
    def _get_head_start(self, running: "Placement", activations: int) -> None:
        if self.current or self._head_start.has_begun or self.memory is not running.memory:
            return
        self._head_start.read(
            list(self._stored.states), running._source_bytes * (running.current == "offload")
        )
        if running.current == self._fastest == "replicate":
            with contextlib.suppress(InputError, UnsupportedError):  # Its own forward raises them again.
                self._stored.check_unchanged()
                self._head_start.load(self._weights(), self.memory, activations, self._stored.drop_pages)

    def _claim_head_start(self, placement: str) -> ResidentLoader | None:
        return self._head_start.claim(self._weights() if placement == "replicate" else None)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _place(self, placement: str, ahead: ResidentLoader | None = None) -> None:
        self._stored.check_unchanged()
        device, weights = self._group.device, self._weights()
        if placement == "shard":
            self._prefetcher = ShardedPrefetcher(weights, self._group, self._stored.drop_pages)
        elif placement == "offload":
            self._prefetcher = OffloadPrefetcher(weights, device)
        else:
            loader = ahead or ResidentLoader(weights, device, self._stored.drop_pages)
            loader.start()
            self._loader = loader
        self._resting, self.current, self._marks = [], placement, self._survey()
        self._holders, self._sums = self._group, {}

    @torch.inference_mode(False)
    def _land(self, index: int) -> None:
        """Give a replicated block its weights for good, if it still lacks them."""
        if (loader := self._loader) and index in loader.left:
            self._bind(index, loader.pop(index))
            self._resting = []
            self._marks |= self._survey(index)
            self._sums |= self._checksums(index)
            if not loader.left:
                loader.close()
                self._loader = None

    def _land_all(self) -> None:
        for index in range(len(self._blocks)):
            self._land(index)

    def _weights(self) -> list[BlockWeights]:
        return [
            [Weight(self._source(name), x.dtype) for name, _, _, x in self._parameters(index)]
            for index in range(len(self._blocks))
        ]

    def _source(self, name: str) -> Tensor:
        if name not in self._sources:
            raise UnsupportedError(
                f"The parameter {name!r} was added while the transformer's weights were not all on the "
                "device; undo that, or use weight_placement='replicate' on GPUs that hold them."
            )
        return self._sources[name]

    def _parameters(self, index: int | None = None) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
        """Yield (full name, layer, name in the layer, parameter) for one block, or for all."""
        for top, block in self._blocks if index is None else [self._blocks[index]]:
            for name, layer in block.named_modules(prefix=top):
                for leaf, parameter in list(layer.named_parameters(recurse=False)):
                    yield f"{name}.{leaf}", layer, leaf, parameter

    def _survey(self, index: int | None = None) -> dict[str, object]:
        return {name: _mark(x) for name, _, _, x in self._parameters(index)}

    @torch.no_grad()
    def _checksums(self, index: int | None = None) -> dict[str, Tensor]:
        held = ((name, x) for name, _, _, x in self._parameters(index) if not x.is_meta)
        unchanged = ((name, x) for name, x in held if self._marks.get(name) == _mark(x))
        return {name: x.sum(dtype=torch.float32) for name, x in unchanged if x.is_floating_point()}

    def _edited(self) -> dict[str, Tensor]:
        """Return the weights that a script has replaced or written to, so that their sources are stale."""
        written = {
            name for name, x in self._checksums().items() if x.item() != self._sums.get(name, x).item()
        }
        held = ((name, x) for name, _, _, x in self._parameters() if not x.is_meta)
        return {name: x for name, x in held if name in written or self._marks.get(name) != _mark(x)}

    def _bind(self, index: int, tensors: list[Tensor]) -> None:
        self._resting = []
        for (_, layer, leaf, old), tensor in zip(self._parameters(index), tensors, strict=True):
            parameter_dict(layer)[leaf] = nn.Parameter(tensor, old.requires_grad and not self._prefetcher)
            self._resting.append((layer, leaf, old))

    @torch.inference_mode(False)
    def _empty(self) -> None:
        self._resting = []
        for _, layer, leaf, old in self._parameters():
            parameter_dict(layer)[leaf] = nn.Parameter(AbsentWeight(old.shape, old.dtype), old.requires_grad)

    # Hooks, and stock methods.

    @torch.compiler.disable
    def _begin(self, *_: object) -> None:
        self._is_prepared = False

    @torch.compiler.disable
    def _end(self, model: nn.Module, args: object, output: object) -> None:
        self.stop_uploads()
        if output is None:  # It has failed, or was cancelled.
            self.expect(None)

    @torch.compiler.disable
    def _enter(self, index: int, block: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._is_prepared:  # Not sooner: an offloading hook has now put the model before it away.
            self._is_prepared = True
            hidden_states, *_, timestep, rotary = args
            config, tokens, dtype = self._model.config, hidden_states.shape[:2].numel(), hidden_states.dtype
            activations = activation_bytes(config, tokens, dtype, timestep.ndim == 4)
            self._prepare(tokens, activations + new_kv_cache_bytes(config, block, rotary, dtype))
        self._land(index)
        if self._prefetcher:
            self._bind(index, self._prefetcher.take(index))
            if self._group.size == 1:  # There is no exchange to keep clear of.
                self._prefetch(index + 1)

    @torch.compiler.disable
    def _prefetch(self, index: int, *_: object) -> None:
        if self._prefetcher and index < len(self._blocks):
            self._prefetcher.prefetch(index)

    @torch.compiler.disable
    def _leave(self, *_: object) -> None:
        while self._resting:
            layer, leaf, resting = self._resting.pop()
            parameter_dict(layer)[leaf] = resting

    @torch.inference_mode(False)
    def _apply(
        self, blocks: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True
    ) -> nn.Module:
        """Implement `to` and casts for the blocks.

        A move to another device evicts them until the next forward.
        """

        def probe(dtype: torch.dtype) -> Tensor:
            return convert(torch.empty(0, dtype=dtype, device=self._group.device))

        if probe(torch.uint8).device != self._group.device:
            self._head_start.evict()
            if self.resident_bytes:
                self.evict()
        if self._loader:  # The blocks that are still to come would arrive in their old dtypes.
            self.evict()
        edited = self._edited()
        self._marks |= dict.fromkeys(edited)
        exact = [
            name
            for name, _, _, x in self._parameters()
            if not x.is_meta and name not in edited and self._sources[name].dtype == x.dtype
        ]
        convert_tensors(blocks, lambda x: x.to(probe(x.dtype).dtype) if x.is_meta else convert(x), recurse)
        marks = self._survey()
        self._marks |= {name: marks[name] for name in exact}  # A cast of its source gives the same again.
        self._sums = self._checksums()
        return blocks

    def _enable_group_offload(self, *args: object, **kwargs: object) -> None:
        """Implement `enable_group_offload` as the "offload" placement, with no host copy for each rank."""
        self.wanted = "offload"
        self.evict()
        self._model.to(self._group.device)

    def _fill_state(self, model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
        """Make `state_dict` the stock one, whole and dequantized, under any placement."""
        if self.current != "replicate" or self._loader:
            self._stored.check_unchanged()
        for name, _, _, parameter in self._parameters():
            if parameter.is_meta:
                state[prefix + name] = self._source(name).to(parameter.dtype, copy=True)
        for name, layer in model.named_modules():
            if isinstance(layer, QuantizedLinear):
                key = f"{prefix}{name}.weight"
                dense = layer.format.dequantize(state[key].cpu(), torch.float32, layer.format.scales)
                state[key] = dense.to(layer.bias.dtype)
                state.pop(f"{prefix}{name}.{BLOCK_SCALES}", None)


def _mark(parameter: Tensor) -> object:
    """Return a fingerprint that changes when the parameter is replaced, cast or written to."""
    return parameter.dtype, storage_id(parameter), parameter.is_inference() or version_of(parameter)
