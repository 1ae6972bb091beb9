"""Run one rank's real code at full size on fake tensors, and note its work and its exchanges.

No process group is made: the rank's `Group` only takes notes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor, nn

from wan_sp.models.layers.deltas import ATTRIBUTE, CombinedDelta, LayerLoras
from wan_sp.models.layers.linear import QuantizedLinear, has_fp8_weight, project, reads_only_fp8
from wan_sp.models.loading.checkpoint import build, skeleton
from wan_sp.models.registry import blocks_of
from wan_sp.models.transformer import attention
from wan_sp.models.transformer.input_attention import exchange_for
from wan_sp.models.transformer.input_checks import channels_of
from wan_sp.models.transformer.layout import TokenLayout
from wan_sp.models.transformer.parallelize import parallelize_transformer
from wan_sp.models.vae.parallelize import parallelize_vae, stream_decode
from wan_sp.models.video_size import video_frames
from wan_sp.sp_backend.attention import choice
from wan_sp.sp_backend.attention.vote import Kernels
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.rates import GroupRates
from wan_sp.sp_backend.sharded.tensor import is_split
from wan_sp.sp_backend.torch_internals import FakeTensorMode, tree_map_only
from wan_sp.tools.planner.counting import InferenceWorkCounter, Work, WorkCounter
from wan_sp.tools.planner.simulator import Step, Trace
from wan_sp.tools.planner.stub_group import Notes, StubGroup
from wan_sp.tools.planner.workload import ForwardWorkload
from wan_sp.weights.division import Footprint

_IMAGE_TOKENS = 257
_MERGE_BYTES = 12
"""What ComfyUI moves to merge a LoRA into one value of a weight: the product, its scaling and the sum."""
_REQUANTIZE_BYTES = 18
"""What a quantized value adds to that: unpacking it, finding a new scale, and rounding at random."""

_Traceable = tuple[Callable[[], object], Sequence[tuple[nn.Module, nn.Module]]]
"""A forward, and each of its blocks with the layer that follows the block's exchange."""


class Tracer(Protocol):
    """What is needed to predict a model's forward. `TransformerTracer` says what each member is."""

    blocks: list[int]
    merging: Work

    @property
    def footprint(self) -> Footprint: ...

    def trace(self, speeds: Speeds = (1.0,), rank: int = 0, rates: GroupRates | None = None) -> Trace: ...


class TransformerTracer:
    """Traces a transformer's forward, and keeps the traces."""

    def __init__(self, forward: ForwardWorkload) -> None:
        self.forward = forward
        self._model = build(forward.checkpoint(), forward.dtype)[0]
        self._fake = _make_fake(self._model)
        self._traces: dict[tuple[Speeds, int, GroupRates | None], Trace] = {}
        self.blocks = [_bytes_of(block) for block in blocks_of(self._model)]
        """The bytes of each one's weights."""
        self.merging = Work()
        """The work of merging the LoRAs into the weights as they reach a GPU, which is in no trace."""
        self._outside_blocks, self._merged_values = _bytes_of(self._model) - sum(self.blocks), 0
        for layer in (x for block in blocks_of(self._model) for x in block.modules()):
            if isinstance(layer, QuantizedLinear):
                layer.low_bit_matmul = forward.fp8_matmul and layer.suits_low_bit_matmul
            if isinstance(layer, nn.Linear | QuantizedLinear) and forward.lora_rank:
                self._add_lora(layer)

    def _add_lora(self, layer: nn.Linear | QuantizedLinear) -> None:
        """In ComfyUI a LoRA is merged once, unless the weights are GGUF. Else each forward applies it."""
        forward, rank, values = self.forward, self.forward.lora_rank, layer.in_features * layer.out_features
        if forward.in_comfyui and not forward.is_gguf:
            self.merging += merging_work(values, rank, is_quantized=bool(forward.weights))
            self._merged_values += values
            return
        with _faking(self._fake):
            shapes = (layer.out_features, rank), (rank, layer.in_features)
            up, down = (torch.empty(shape, dtype=forward.dtype) for shape in shapes)
        vars(layer)[ATTRIBUTE] = LayerLoras(lambda: {"weight": CombinedDelta(up, down, None)})
        self._outside_blocks += up.nbytes + down.nbytes

    @property
    def footprint(self) -> Footprint:
        config = self._model.config
        widths = config.num_attention_heads * config.attention_head_dim, config.ffn_dim
        return Footprint(
            self.blocks, sum(self.blocks), self._outside_blocks, widths, merged_values=self._merged_values
        )

    @property
    def tokens(self) -> int:
        return math.prod(self.forward.latents) // math.prod(self._model.config.patch_size)

    def weights(self, placement: str, ranks: int) -> int:
        """Return the bytes of weights that a rank holds."""
        return self.footprint.sizes(ranks)[placement]

    def trace(self, speeds: Speeds = (1.0,), rank: int = 0, rates: GroupRates | None = None) -> Trace:
        """Return one rank's trace. The code chooses its exchange by `rates`, or without them, Ulysses."""
        key = speeds, rank, rates if len(speeds) > 1 else None
        if key not in self._traces:
            self._traces[key] = self._trace(*key)
        return self._traces[key]

    def _trace(self, speeds: Speeds, rank: int, rates: GroupRates | None) -> Trace:
        is_comfyuis = self.forward.traces_comfyui
        notes = Notes((InferenceWorkCounter if is_comfyuis else WorkCounter)(self.forward.is_sage))
        mesh, repeater = _mesh(speeds, rank, notes), _BlockRepeater(notes)
        if rates:
            mesh.sp.state.rates, mesh.sp.state.exchange = rates, choice.read_exchange()
        with _faking(self._fake), ExitStack() as stack:
            stack.enter_context(patch_attr(choice.logger, "disabled", True))  # The plan gives its own advice.
            run, blocks = stack.enter_context((self._comfyuis if is_comfyuis else self._lean)(mesh))
            for block, after_exchange in blocks:
                stack.enter_context(patch_attr(block, "forward", partial(repeater.run, block, block.forward)))
                stack.enter_context(
                    after_exchange.register_forward_pre_hook(lambda *_: notes.note("prefetch"))
                )
            with notes.counter:
                run()
        return notes.finish()

    @contextmanager
    def _lean(self, mesh: Mesh) -> Iterator[_Traceable]:
        parallelize_transformer(self._model, mesh, fp8_exchange=self.forward.fp8_exchange)
        run = partial(self._model, **_inputs(self.forward, self._model.config))
        with (
            patch_attr(attention, "exchange_for", _exchange_for_sage)
            if self.forward.is_sage
            else nullcontext()
        ):
            yield run, [(block, block.attn2) for block in blocks_of(self._model)]

    @contextmanager
    def _comfyuis(self, mesh: Mesh) -> Iterator[_Traceable]:
        """ComfyUI's model, whose blocks multiply with our layers: those know each format of weights."""
        from wan_sp.nodes.worker.traced_wan import TracedWan

        forward, block = self.forward, blocks_of(self._model)[0]
        layers = (x for x in block.modules() if isinstance(x, nn.Linear | QuantizedLinear))
        products = {(x.in_features, x.out_features): partial(project, x) for x in layers}
        wan = TracedWan(self._model.config, forward.dtype, products)
        rounds = has_fp8_weight(block.attn1.to_k) and reads_only_fp8(block.attn1.to_k, block.attn1.to_v)
        kernels = Kernels(forward.is_sage, rounds_input=rounds)
        inputs = _inputs(forward, self._model.config).values()
        with torch.inference_mode():
            yield partial(wan.run, mesh.sp, kernels, forward.fp8_exchange, *inputs), wan.blocks


class _BlockRepeater:
    """Runs two blocks of each kind, and repeats the second's steps. The first does one-off work."""

    def __init__(self, notes: Notes) -> None:
        self._notes, self._counts = notes, Counter[object]()
        self._seen: dict[object, tuple[list[Step], Any]] = {}

    def run(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        notes, kind = self._notes, (type(block), *(name for name, _ in block.named_children()))
        notes.note("block")
        self._counts[kind] += 1
        if self._counts[kind] > 2:
            steps, output = self._seen[kind]
            notes.steps += steps
            return args[0] if args and is_split(args[0]) else tree_map_only(_Like, _Like.make, output)
        start, output = len(notes.steps), forward(*args, **kwargs)
        notes.note("end")
        self._seen[kind] = notes.steps[start:], tree_map_only(Tensor, _Like.of, output)
        return output


class DecoderTracer:
    """Traces the VAE's decode in fp32, split by rows, with Triton's kernel between the convolutions."""

    def __init__(self, config: Mapping[str, Any], latents: tuple[int, int, int]) -> None:
        self._config, self._latents = config, latents
        self._vae = skeleton(AutoencoderKLWan, config)
        self._fake = _make_fake(self._vae)
        self._traces: dict[Speeds, Trace] = {}
        self.weights = _bytes_of(self._vae)

    @cached_property
    def stock(self) -> Work:
        """The work of diffusers' own decode, which has the same steps as ComfyUI's."""
        vae, (frames, *size), works = skeleton(AutoencoderKLWan, self._config), self._latents, []
        with _faking(_make_fake(vae)):
            for length in (2, 3):
                with WorkCounter() as counter:
                    vae.decode(torch.empty(1, vae.config.z_dim, length, *size))
                works.append(counter.work)
        short, long = works
        return Work({kind: short[kind] + (long[kind] - short[kind]) * max(0, frames - 2) for kind in long})

    def trace(self, speeds: Speeds = (1.0,)) -> Trace:
        """Return the trace of the fastest rank, placed where its band has the most overlap."""
        *others, fastest = sorted(speeds)
        speeds = (*others[:1], fastest, *others[1:])
        if speeds not in self._traces:
            self._traces[speeds] = self._trace(speeds)
        return self._traces[speeds]

    def _trace(self, speeds: Speeds) -> Trace:
        """Trace two latent frames, and repeat the second: every frame after the first costs the same."""
        notes, (frames, *size) = Notes(WorkCounter()), self._latents
        with _faking(self._fake):
            parallelize_vae(self._vae, _mesh(speeds, min(1, len(speeds) - 1), notes), "rows")
            latents = torch.empty(1, self._vae.config.z_dim, min(frames, 2), *size)
            with notes.counter, notes.counter.with_triton():
                for _ in stream_decode(self._vae, latents):
                    notes.note("round")
        first = next(index for index, step in enumerate(notes.steps) if step.event == "round")
        repeated = notes.steps[first + 1 :] * (frames - 2)
        notes.note("end")
        return Trace(notes.steps + repeated, notes.counter.peak)


@dataclass(frozen=True)
class _Like:
    """What is needed to make a tensor again, without keeping it alive."""

    shape: torch.Size
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "_Like":
        return cls(x.shape, x.dtype)

    def make(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype)


def merging_work(values: int, rank: int, is_quantized: bool) -> Work:
    """Return ComfyUI's work to merge a LoRA of this rank into so many values of weights."""
    moved = _MERGE_BYTES + _REQUANTIZE_BYTES * is_quantized
    return Work({"matmul": 2 * rank * values, "elementwise": moved * values})


def _exchange_for_sage(attn: Any, x: Tensor, layout: TokenLayout, backend: str) -> choice.Exchange:
    """Choose as for SageAttention, for which torch's kernel stands in."""
    return exchange_for(attn, x, layout, "sage")


def _mesh(speeds: Speeds, rank: int, notes: Notes) -> Mesh:
    ranks = tuple(range(len(speeds)))
    return Mesh(StubGroup(CPU, ranks, rank, is_supervised=True, known_speeds=speeds, notes=notes), Group(CPU))


def _make_fake(model: nn.Module) -> FakeTensorMode:
    """Give the model fake CPU tensors.

    On the meta device, attention would make its whole matrix of scores.
    """
    with _faking(FakeTensorMode(allow_non_fake_inputs=True)) as fake:
        for layer in model.modules():
            for name, x in list(layer.named_parameters(recurse=False)):
                setattr(layer, name, nn.Parameter(_Like.of(x).make(), requires_grad=False))
            for name, buffer in list(layer.named_buffers(recurse=False)):
                setattr(layer, name, _Like.of(buffer).make())
    return fake


@contextmanager
def _faking(fake: FakeTensorMode) -> Iterator[FakeTensorMode]:
    """Enter fake mode outside inference mode, where `linear` and attention would reach the counter whole."""
    with torch.inference_mode(False), torch.no_grad(), fake:
        yield fake


def _bytes_of(model: nn.Module) -> int:
    return sum(x.nbytes for x in model.parameters())


def _inputs(forward: ForwardWorkload, config: Any) -> dict[str, Tensor]:
    empty = partial(torch.empty, dtype=forward.dtype)
    (frames, *size), (channels, latent_channels) = forward.latents, channels_of(config)
    tokens = torch.Size(whole // side for whole, side in zip(forward.latents, config.patch_size, strict=True))
    is_by_token = forward.timestep_per_token and not forward.in_comfyui  # There, only from an image.
    inputs = {
        "hidden_states": empty(1, channels, frames, *size),
        "timestep": torch.empty((1, tokens.numel()) if is_by_token else (1,)),
        "encoder_hidden_states": empty(1, forward.text_tokens, config.text_dim),
    }
    if config.image_dim:
        both_ends = config.pos_embed_seq_len
        images, image_tokens = (2, both_ends // 2) if both_ends else (1, _IMAGE_TOKENS)
        inputs["encoder_hidden_states_image"] = empty(images, image_tokens, config.image_dim)
    if "vace_layers" in config:
        inputs["control_hidden_states"] = empty(1, config.vace_in_channels, frames, *size)
    if "motion_encoder_size" in config:
        inputs["pose_hidden_states"] = empty(1, latent_channels, frames - 1, *size)
        inputs["face_pixel_values"] = empty(1, 3, video_frames(frames - 1), *[config.motion_encoder_size] * 2)
    return inputs
