"""All that crosses between ComfyUI's process and the workers of a MODEL or a VAE.

A worker imports this module before ComfyUI, whose flags arrive in the `Recipe`.
"""

import importlib
import math
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from wan_sp.nodes.common.surroundings import Surroundings
from wan_sp.nodes.mirror import baseline
from wan_sp.nodes.mirror.callee import Reply
from wan_sp.nodes.mirror.state import RandomState
from wan_sp.nodes.mirror.tensors import TensorPayload
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.pool.shared_tensor import SharedTensor
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.sp_backend.torch_settings import TorchSettings
from wan_sp.vae.schedule import SplitOptions as VAESplitOptions
from wan_sp.weights.division import Division
from wan_sp.weights.fingerprint import Fingerprint
from wan_sp.weights.parts import Assembler

Payloads = Mapping[int, TensorPayload]


class Recipe(NamedTuple):
    """All that a worker needs to load a model."""

    flags: bytes
    """ComfyUI's arguments, pickled, since they hold its classes."""
    loader: bytes
    tensors: Payloads
    """Any that the loader holds."""
    files: Sequence[Path]
    fingerprint: Fingerprint
    reserved_bytes: int


class Fresh(NamedTuple):
    """How a model and ComfyUI's code are before any node has changed them."""

    layers: baseline.Marks
    code: baseline.Marks
    weights: Mapping[str, Hashable]
    own_modules: set[str]
    other_code: baseline.Marks
    parts: Sequence[tuple[Hashable, str]]


class Call(NamedTuple):
    """One forward, with all that it depends on. It is copied, and its changes are sent back."""

    method: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    """The `transformer_options` among the arguments."""
    layers: baseline.Deltas
    code: baseline.Deltas
    other_code: baseline.Deltas
    surroundings: Surroundings
    answers: list[Any]


class Changes(NamedTuple):
    """What a forward has changed of what its `Call` described."""

    layers: baseline.Deltas
    code: baseline.Deltas
    other_code: baseline.Deltas
    surroundings: Surroundings | None
    random_state: RandomState


class Load(NamedTuple):
    """The size of what a group of ranks runs at once."""

    tokens: int
    """Of all its videos."""
    dtype: torch.dtype
    is_sparse: bool = False
    """Whether ComfyUI's sparse node attends."""

    def own_tokens(self, group: Group) -> int:
        return math.ceil(self.tokens * group.speeds[group.rank] / sum(group.speeds))


class SplitOptions(NamedTuple):
    fp8_exchange: bool = False
    attention: str = "auto"
    """The attention kernel. With "auto", that of ComfyUI's flags, or else the fastest exact one."""
    compile: Mapping[str, Any] | None = None
    """The keyword arguments of `torch.compile`, for each block."""


class Plan(NamedTuple):
    """How the ranks run one forward."""

    speeds: Speeds
    placement: str
    fp8_matmul: bool | None
    split: SplitOptions
    load: Load
    is_guided: bool
    """Whether the batch has two halves, as the guided and the unguided pass are."""
    is_by_video: bool
    """Whether nothing mixes the batch, so that it runs a video at a time, in less memory."""
    may_overlap: bool
    """Whether no patch can read a weight outside its block, so that the forward may begin as they load."""
    is_cfg_parallel: bool = False
    input_shapes: Hashable = None
    """Forwards with the same need the same memory. It is None if a patch may need more at any step."""
    share: float = 1
    """The model's part of the bytes of all the prompt's models."""
    ranks: int | None = None
    """How many work, if not all do: the first one, or the first half."""


class PayingRanks(NamedTuple):
    ranks: int
    link: float
    """The bytes a second that the link among all the ranks carries."""


class Outcome(NamedTuple):
    """What a rank returns from a forward. Only a group's leader has outputs, and only rank 0 a reply."""

    outputs: Sequence[Any] = ()
    reply: Reply | None = None
    refusals: Sequence[str] = ()
    """Why the outputs must not be used."""
    should_repeat: bool = False
    """Whether the forward has left no trace, and would not be refused a second time."""
    gathers: Mapping[str, int] = {}
    """How often each function needed all the tokens, up to the end of the last block."""
    notes: Sequence[str] = ()
    """What else the user should be told, once."""
    stayed_whole: bool = False
    """Whether every rank had all the tokens after each block, and so repeated the others' work."""
    kernels: Sequence[str] = ()
    """The attention kernels that this rank has run in the place of ComfyUI's, since they are faster."""


class Usage(NamedTuple):
    """How one rank has spent a sampler's run."""

    waiting: float
    """The share of its forwards' time in which it stood still for other ranks."""
    peak_bytes: int
    """Of its GPU's memory, or for a CPU rank the most that its process had after a forward."""


class Runner(Protocol):
    """The methods of a rank's model, which ComfyUI's process calls by name on every rank."""

    def fresh(self) -> Fresh | None:
        """Return, on rank 0, how the model was loaded."""

    def receive_patches(self, payloads: Payloads, dropped: list[int]) -> None:
        """Store tensors for `set_patches`. They outlast a sampler's run."""

    def set_patches(self, body: bytes) -> None:
        """Replace the weight patches."""

    def receive(self, payloads: Payloads, dropped: list[int]) -> None:
        """Store tensors for the forwards of this sampler's run."""

    def fetch(self, key: int) -> Tensor | None:
        """Return, on rank 0, a tensor that a patch has left in the workers."""

    def roll_back(self) -> None:
        """Undo the last forward's writes to those tensors."""

    def paying_ranks(self, plan: Plan) -> PayingRanks | None:
        """Return, on rank 0, fewer ranks than all if those would be as fast, by the measured link."""

    def lacks_memory(self, plan: Plan) -> bool:
        """Whether this rank needs ComfyUI's own models to leave its GPU."""

    def reserved_bytes(self) -> int:
        """Return what this rank has taken of its GPU's memory."""

    def fits_cfg_parallel(self, plan: Plan) -> bool:
        """Whether this rank has the memory to run a guidance pass with only half of the ranks."""

    def place(self, plan: Plan, settings: TorchSettings) -> Division | None:
        """Place the weights of a rank that works, and return their division. It does little a second time."""

    def run(self, body: bytes, plan: Plan, settings: TorchSettings, random_state: RandomState) -> Outcome:
        """Run the `Call` in `body`. A refusal is returned, not raised, so that the workers live on."""

    def usage(self) -> Usage:
        """Return how this rank has spent the run so far."""

    def give_up(self, size: int, ranks: list[int]) -> None:
        """On these ranks, hand this many bytes back to the GPU's other processes, or all that it has."""

    def unload(self) -> None:
        """Free all its memory on the GPU."""

    def empty_cache(self) -> None:
        """Free all but its weights."""


COLLECTIVE = (Runner.fetch, Runner.place, Runner.run)
"""The methods in which the ranks may wait for each other."""


class VAETensor(NamedTuple):
    """A parameter or a buffer of a VAE, which is left out when its layer is pickled."""

    layer: nn.Module
    leaf: str
    is_buffer: bool
    assembler: Assembler


class VAEContents(NamedTuple):
    vae: Any
    tensors: Sequence[VAETensor]
    constants: Mapping[tuple[str, str], float]
    """The numbers in its layers' modules, by module and name. Building a VAE may set some."""


class VAERecipe(NamedTuple):
    """All that a worker needs to hold a copy of a VAE."""

    flags: bytes
    body: bytes
    """The `VAEContents`, pickled, since they hold ComfyUI's classes."""
    memory: SharedTensor
    layout: Sequence[tuple[int, torch.Size, torch.dtype]]
    """Where each plain tensor that its `tensors` are made of starts in `memory`, in their order."""
    reserved_bytes: int

    def weights(self) -> list[Tensor]:
        data = self.memory.tensor
        return [data[at:][: x.numel() * dtype.itemsize].view(dtype).view(x) for at, x, dtype in self.layout]


class VAECall(NamedTuple):
    """One encode or decode."""

    method: str
    input: SharedTensor
    arguments: Mapping[str, Any]
    activations: int
    """An estimate of the bytes that a rank needs beside the weights."""
    speeds: Speeds
    settings: TorchSettings

    @property
    def encodes(self) -> bool:
        return self.method.startswith("encode")


class Survey(NamedTuple):
    """What a tiled call is going to do."""

    tiles: int
    shape: torch.Size
    dtype: torch.dtype


class VAERunner(Protocol):
    """The methods of a rank's VAE, which ComfyUI's process calls by name on every rank."""

    def lacks_memory(self, activations: int) -> bool:
        """Whether this rank needs ComfyUI's own models to leave its GPU. It counts a survey's tiles too."""

    def get_head_start(self) -> None:
        """Start to load the weights in the background, as far as they fit beside the running model."""

    def unload(self) -> None:
        """Free all its memory on the GPU."""

    def run_whole(self, call: VAECall, options: VAESplitOptions, result: SharedTensor) -> None:
        """Write this rank's part of an untiled call of Wan's VAE. Pixels are channels-last."""

    def survey(self, call: VAECall) -> Survey:
        """List the tiles of a call, for `run_tiles` in the same session."""

    def run_tiles(self, call: VAECall, result: SharedTensor, random_state: RandomState) -> RandomState | str:
        """Run this rank's tiles. Rank 0 writes the result, and returns the new state or why there is none."""


def prepare_worker(worker: Worker, flags: bytes) -> None:
    """The pool's job that has a new worker import ComfyUI, before any model needs it."""
    importlib.import_module("wan_sp.nodes.worker.start").prepare(worker, flags)


def load_model(worker: Worker, recipe: Recipe) -> Runner:
    """The pool's job that builds a rank's model."""
    return importlib.import_module("wan_sp.nodes.worker.start").load(worker, recipe)


def load_vae(worker: Worker, recipe: VAERecipe) -> VAERunner:
    """The pool's job that builds a rank's VAE."""
    return importlib.import_module("wan_sp.nodes.worker.start").load_vae(worker, recipe)


def call_by_name(worker: Worker, runner: Runner | VAERunner, name: str, *args: Any) -> Any:
    """The pool's job that calls one of its methods."""
    return getattr(runner, name)(*args)
