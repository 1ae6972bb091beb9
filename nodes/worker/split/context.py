"""The state of one split forward, which the functions that a worker has rebound look up."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from wan_sp.nodes.comfy.forward import CALLED_BY_MODELS
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.sharded.observer import Observer, observed_by
from wan_sp.sp_backend.sharded.sharding import Sharding
from wan_sp.sp_backend.sharded.tensor import gathered, is_split

if TYPE_CHECKING:
    from wan_sp.nodes.worker.split.compiled import Replay, Trace
    from wan_sp.nodes.worker.split.probes import Prober
    from wan_sp.nodes.worker.split.whole_input import WholeInputs

_LIBRARIES = (
    *("torch.", "einops.", "numpy.", "triton.", "comfy_kitchen.", "wan_sp.", "contextlib."),
    *(f"{name}." for name in CALLED_BY_MODELS),
)
"""A gather is blamed on the code that called these."""
_MAX_PROMPT_TOKENS = 2048
_MIN_FRAME_TOKENS = 8
"""With fewer tokens in a frame, a matrix with a row for each frame of a batch could pass for the tokens."""


@dataclass(eq=False)
class ForwardContext(Observer):
    """One forward on one rank."""

    group: Group
    frame_size: int
    video_tokens: int
    attention: str
    fp8_exchange: bool
    prober: "Prober"
    whole_inputs: "WholeInputs"
    shares_nvfp4_scale: bool = True
    """False if some ranks' GPUs do not quantize activations to nvfp4, and so would not join the gather."""

    is_in_layer: bool = False
    """While all ranks run a layer or a block on plain shares."""
    is_in_kernel: bool = False
    """While this rank runs an attention kernel, which the others may not."""
    is_in_chunks: bool = False
    """While the sparse kernel asks for its chunks of projections."""
    trace: "Trace | None" = None
    replay: "Replay | None" = None
    blamed: str | None = None
    """The cause of gathers, where the stack would not show it."""

    block_lengths: set[int] = field(default_factory=set)
    blocks_run: int = 0
    attentions_run: int = 0
    has_split: bool = False
    """Whether any block has returned split tokens."""
    refusals: list[str] = field(default_factory=list)
    """Why this forward's outputs must not be used, although it has gone on."""
    gathers: Counter[str] = field(default_factory=Counter)
    _recent_gathers: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _context.set(self)
        try:
            with observed_by(self):
                yield
        finally:
            _context.reset(token)
            self.whole_inputs.end()

    @contextmanager
    def having(self, **values: Any) -> Iterator[None]:
        """Set attributes for the length of a `with` block."""
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    @property
    def may_split(self) -> bool:
        """Whether there are other ranks, and all are running the model's own code on whole shapes."""
        return self.group.size > 1 and not (self.is_in_layer or self.is_in_kernel)

    def is_long(self, length: int) -> bool:
        """Whether this many tokens may be the video's. A model may add tokens to those, or drop some."""
        return 2 * length > self.video_tokens

    def sharding_of(self, length: int) -> Sharding:
        return Sharding.by_frame(length, self.frame_size, self.group)

    def sharding_for(self, x: Any, is_block_input: bool = False, is_widened: bool = False) -> Sharding | None:
        """Return how to split a plain (..., tokens, width) tensor, if its tokens seem to be the video's.

        A wrong guess costs time, and nothing else. So in doubt, an input that its layer `is_widened` by
        stays whole: such an embedding is quicker to compute than to gather.
        """
        if not self.may_split or not isinstance(x, Tensor) or is_split(x) or x.ndim not in (2, 3):
            return None
        length = x.shape[-2]
        is_in_frames = length % self.frame_size == 0 and (x.ndim == 3 or self.frame_size >= _MIN_FRAME_TOKENS)
        is_sure = is_block_input or length in self.block_lengths or (is_in_frames and x.ndim == 3)
        is_likely = is_sure or (not is_widened and (is_in_frames or length > _MAX_PROMPT_TOKENS))
        return self.sharding_of(length) if is_likely and self.is_long(length) else None

    def start_input_exchange(self, query_layer: nn.Module, x: Tensor) -> bool:
        """Start to send this self-attention's input. Return False if the ranks choose Ulysses."""
        return self.whole_inputs.start(self, query_layer, x)

    def gather_few(self, x: Tensor) -> Tensor:
        """Gather a tensor that is far smaller than the video's tokens, and so is not worth a report."""
        self.on_regroup()
        with observed_by(Observer()):
            return gathered(x)

    def keep_gathers(self) -> None:
        """Count the gathers so far. Those after the last block bring the result, and are never counted."""
        if self._recent_gathers:
            self.gathers += self._recent_gathers
            self._recent_gathers.clear()

    def on_gather(self) -> None:
        self._recent_gathers[self.blamed or culprit_among(_callers())] += 1
        self.on_regroup()

    def on_cut(self, whole: Tensor, axis: int, sharding: Sharding) -> None:
        if self.trace:
            self.trace.note_cut(whole, axis, sharding)

    def on_regroup(self) -> None:
        if self.trace:
            self.trace.is_token_wise = False


_context: ContextVar[ForwardContext | None] = ContextVar("context", default=None)
current_context = _context.get


def culprit_among(frames: Iterable[FrameType]) -> str:
    """Name the first of these frames that is a model's or a node's, with its file."""
    for frame in frames:
        if not f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
            return f"{frame.f_code.co_name} ({frame.f_code.co_filename})"
    return "The model"


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back
