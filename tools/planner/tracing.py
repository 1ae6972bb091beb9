"""Run one rank's real code at full size on fake tensors, and note its work and its exchanges.

No process group is made: the rank's `Group` only takes notes.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor, nn

from wan_sp.models.layers.deltas import ATTRIBUTE, CombinedDelta, LayerLoras
from wan_sp.models.layers.linear import QuantizedLinear
from wan_sp.models.loading.checkpoint import build, skeleton
from wan_sp.models.registry import blocks_of
from wan_sp.models.transformer import attention
from wan_sp.models.transformer.input_attention import exchange_for
from wan_sp.models.transformer.input_checks import channels_of
from wan_sp.models.transformer.layout import TokenLayout
from wan_sp.models.transformer.parallelize import parallelize_transformer
from wan_sp.models.vae.parallelize import codec_of, parallelize_vae
from wan_sp.models.video_size import video_frames
from wan_sp.sp_backend.attention import choice
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.rates import GroupRates
from wan_sp.sp_backend.torch_internals import FakeTensorMode, tree_map_only
from wan_sp.tools.planner.comfyui_order import in_comfyui_order
from wan_sp.tools.planner.counting import Work, WorkCounter
from wan_sp.tools.planner.simulator import Step, Trace, TraceEvent
from wan_sp.tools.planner.workload import ForwardWorkload
from wan_sp.weights.placement_choice import placement_bytes

_IMAGE_TOKENS = 257
_MERGE_BYTES = 12
"""What ComfyUI moves to merge a LoRA into one value of a weight: the product, its scaling and the sum."""
_REQUANTIZE_BYTES = 18
"""What a quantized value adds to that: unpacking it, finding a new scale, and rounding at random."""


class TransformerTracer:
    def __init__(self, forward: ForwardWorkload) -> None:
        self.forward = forward
        self._model = build(forward.checkpoint(), forward.dtype)[0]
        self._fake = _make_fake(self._model)
        self._traces: dict[tuple[Speeds, int, GroupRates | None], Trace] = {}
        self.blocks = [_bytes_of(block) for block in blocks_of(self._model)]
        """The bytes of each one's weights."""
        self.merging = Work()
        """The work of merging the LoRAs into the weights as they reach a GPU, which is in no trace."""
        self._outside_blocks = _bytes_of(self._model) - sum(self.blocks)
        for layer in (x for block in blocks_of(self._model) for x in block.modules()):
            if isinstance(layer, QuantizedLinear):
                layer.low_bit_matmul = forward.fp8_matmul and layer.suits_low_bit_matmul
            if isinstance(layer, nn.Linear | QuantizedLinear) and forward.lora_rank:
                self._add_lora(layer)

    def _add_lora(self, layer: nn.Linear | QuantizedLinear) -> None:
        """In ComfyUI a LoRA is merged once, unless the weights are GGUF. Else each forward applies it."""
        forward, rank, values = self.forward, self.forward.lora_rank, layer.in_features * layer.out_features
        if forward.in_comfyui and not forward.is_gguf:
            moved = _MERGE_BYTES + (_REQUANTIZE_BYTES if forward.weights else 0)
            self.merging["matmul"] += 2 * rank * values
            self.merging["elementwise"] += moved * values
            return
        with _faking(self._fake):
            shapes = (layer.out_features, rank), (rank, layer.in_features)
            up, down = (torch.empty(shape, dtype=forward.dtype) for shape in shapes)
        vars(layer)[ATTRIBUTE] = LayerLoras(lambda: {"weight": CombinedDelta(up, down, None)})
        self._outside_blocks += up.nbytes + down.nbytes

    def weights(self, placement: str, ranks: int) -> int:
        """Return the bytes of weights that a rank holds."""
        return self._outside_blocks + placement_bytes(self.blocks, ranks)[placement]

    def trace(self, speeds: Speeds = (1.0,), rank: int = 0, rates: GroupRates | None = None) -> Trace:
        """Return one rank's trace. The code chooses its exchange by `rates`, or without them, Ulysses."""
        key = speeds, rank, rates if len(speeds) > 1 else None
        if key not in self._traces:
            self._traces[key] = self._trace(*key)
        return self._traces[key]

    def _trace(self, speeds: Speeds, rank: int, rates: GroupRates | None) -> Trace:
        notes = _Notes(self.forward.is_sage)
        seen: dict[object, tuple[list[Step], Any]] = {}
        counts: Counter[object] = Counter()

        def run_or_repeat(block: nn.Module, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """Run two blocks of each kind, and repeat the second's steps. The first does one-off work."""
            notes.note("block")
            kind = (type(block), *(name for name, _ in block.named_children()))
            counts[kind] += 1
            if counts[kind] > 2:
                steps, output = seen[kind]
                notes.steps += steps
                return tree_map_only(_Like, _Like.make, output)
            start, output = len(notes.steps), run(*args, **kwargs)
            notes.note("end")
            seen[kind] = notes.steps[start:], tree_map_only(Tensor, _Like.of, output)
            return output

        with _faking(self._fake), ExitStack() as stack:
            mesh = _mesh(speeds, rank, notes)
            if rates:
                mesh.sp.state.rates, mesh.sp.state.exchange = rates, choice.read_exchange()
            stack.enter_context(patch_attr(choice.logger, "disabled", True))  # The plan gives its own advice.
            parallelize_transformer(self._model, mesh, fp8_exchange=self.forward.fp8_exchange)
            if self.forward.in_comfyui:
                stack.enter_context(in_comfyui_order(self._model, self.forward.is_sage))
            elif self.forward.is_sage:
                stack.enter_context(patch_attr(attention, "exchange_for", _exchange_for_sage))
            for block in blocks_of(self._model):
                stack.enter_context(
                    patch_attr(block, "forward", partial(run_or_repeat, block, block.forward))
                )
                stack.enter_context(block.attn2.register_forward_pre_hook(lambda *_: notes.note("prefetch")))
            inputs = _inputs(self.forward, self._model.config)
            with notes.counter:
                self._model(**inputs)
        notes.note("end")
        return Trace(notes.steps, notes.counter.peak)


class DecoderTracer:
    """Traces the VAE's decode in fp32, split by rows."""

    def __init__(self, config: Mapping[str, Any], latents: tuple[int, int, int]) -> None:
        self._vae = skeleton(AutoencoderKLWan, config)
        self._fake = _make_fake(self._vae)
        self._latents = latents
        self._traces: dict[Speeds, Trace] = {}
        self.weights = _bytes_of(self._vae)

    def trace(self, speeds: Speeds = (1.0,)) -> Trace:
        """Return the trace of the fastest rank, whose band is the same wherever it lies."""
        speeds = tuple(sorted(speeds, reverse=True))
        if speeds not in self._traces:
            self._traces[speeds] = self._trace(speeds)
        return self._traces[speeds]

    def _trace(self, speeds: Speeds) -> Trace:
        """Trace two latent frames, and repeat the second: every frame after the first costs the same."""
        notes, (frames, *size) = _Notes(), self._latents
        with _faking(self._fake):
            parallelize_vae(self._vae, _mesh(speeds, 0, notes), "rows")
            codec = codec_of(self._vae)
            latents = torch.empty(1, self._vae.config.z_dim, min(frames, 2), *size)
            with self._vae.decoder.register_forward_pre_hook(lambda *_: notes.note("round")), notes.counter:
                for _ in codec.stream(codec.decoder, latents):
                    pass
        notes.note("end")
        last = max(index for index, step in enumerate(notes.steps) if step.event == "round")
        return Trace(notes.steps + notes.steps[last + 1 :] * (frames - 2), notes.counter.peak)


class _Notes:
    def __init__(self, is_sage: bool = False) -> None:
        self.counter = WorkCounter(is_sage)
        self.steps: list[Step] = []

    def note(self, event: TraceEvent, *details: int) -> None:
        self.steps.append(Step(self.counter.work, event, *details))
        self.counter.work = Work()


class _Posted:
    """A traced transfer. Like a real one, it keeps its buffers alive until it is awaited."""

    def __init__(self, notes: _Notes, sent: int, received: int, buffers: object) -> None:
        self._notes, self._number, self._buffers = notes, len(notes.steps), buffers
        notes.note("post", self._number, sent, received)

    def wait(self) -> None:
        self._buffers = None
        self._notes.note("wait", self._number)


@dataclass(frozen=True, eq=False)
class _NotingGroup(Group):
    notes: _Notes = field(default_factory=_Notes)

    def start_all_to_all(
        self,
        send: Tensor,
        send_sizes: Sequence[int],
        receive: Tensor,
        receive_sizes: Sequence[int],
        *_: Any,
        **__: Any,
    ) -> Any:
        sent = send.nbytes - send_sizes[self.rank] * send.itemsize
        received = receive.nbytes - receive_sizes[self.rank] * receive.itemsize
        return _Posted(self.notes, sent, received, (send, receive))

    def start_send_recv(
        self, send: Mapping[int, Tensor], receive: Mapping[int, Tensor], *_: Any, **__: Any
    ) -> Any:
        sent, received = (sum(x.nbytes for x in flats.values()) for flats in (send, receive))
        return _Posted(self.notes, sent, received, (send, receive))

    def _count(self, flags: Sequence[bool]) -> list[int]:
        """The other ranks would say the same."""
        return [flag * self.size for flag in flags]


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


def _exchange_for_sage(attn: Any, x: Tensor, layout: TokenLayout, backend: str) -> choice.Exchange:
    """Choose as for SageAttention, for which torch's kernel stands in."""
    return exchange_for(attn, x, layout, "sage")


def _mesh(speeds: Speeds, rank: int, notes: _Notes) -> Mesh:
    ranks = tuple(range(len(speeds)))
    return Mesh(
        _NotingGroup(CPU, ranks, rank, is_supervised=True, known_speeds=speeds, notes=notes), Group(CPU)
    )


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
