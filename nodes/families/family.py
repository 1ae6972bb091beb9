"""The record that describes a family of ComfyUI's models, and the helpers that the records share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor, nn

from wan_sp.sp_backend.sharded.sharding import Sharding
from wan_sp.sp_backend.sharded.tensor import from_share

Function = Callable[..., Any]


class SplitForward(Protocol):
    """What a family's wrappers use of the forward that a worker is running."""

    @property
    def may_split(self) -> bool: ...

    def sharding_of(self, length: int) -> Sharding: ...

    def start_input_exchange(self, query_layer: nn.Module, x: Tensor) -> bool: ...

    def gather_few(self, x: Tensor) -> Tensor: ...

    def on_regroup(self) -> None: ...


CurrentForward = Callable[[], SplitForward | None]


class Rebinding(NamedTuple):
    """A function of ComfyUI's that a worker wraps, so that it works on a rank's own tokens."""

    name: str
    """Its dotted name, by which ComfyUI's process checks that it exists."""
    wrap: Callable[[CurrentForward, Function], Function]
    needed_for: str = ""
    """The models that are refused without it. If there are none, it saves only time and memory."""
    reads: Sequence[str] = ()
    """The other names that the wrapper uses."""


def spread_over_tokens(by_frame: Tensor, frame_of_token: Tensor, sharding: Sharding) -> Tensor:
    """Give each of this rank's tokens the values of its frame. `frame_of_token` is of those tokens only."""
    return from_share(by_frame.index_select(1, frame_of_token), 1, sharding)


def listed_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the members of a model's own lists of layers that are made of linear layers, in their order."""
    members = (member for x in model.children() if isinstance(x, nn.ModuleList) for member in x)
    callable_ones = (x for x in dict.fromkeys(members) if not isinstance(x, nn.ModuleList))
    return [x for x in callable_ones if any(map(linear_layers, x.children()))]


def linear_layers(module: nn.Module) -> list[Any]:
    return list(filter(is_linear, module.modules()))


def is_linear(layer: nn.Module) -> bool:
    return hasattr(layer, "in_features") and hasattr(layer, "out_features") and not any(layer.children())


class AttentionNames(NamedTuple):
    """The names of a block's self-attention, and of its attributes."""

    module: str
    """Empty if the block itself calls the layers."""
    heads: str
    layers: Sequence[str]
    """Those of queries, keys and values, or the one that gives all three, if its norms are by head."""
    methods: Sequence[str] = ("forward",)
    """Those that hold the input from the first layer's call to the last's."""
    is_staged: bool = True
    """False if its heads travel all at once, as they are, and not by Ulysses' stages."""


class Family(NamedTuple):
    """A family of models. The defaults assume nothing of it."""

    name: str
    code: str
    """The package or module that has its class."""
    mark: str = ""
    """The name of a weight that only its files have."""
    blocks: Callable[[Any], list[nn.Module]] = listed_blocks
    """Returns the blocks in the order in which they run."""
    after_exchange: Sequence[str] = ()
    """A block's layers that run once its self-attention is over. Then the next block's weights set out."""
    independent: Literal["videos", "passes", "nothing"] = "nothing"
    """How the batch may be split without changing the output: by video, or by a single video's passes."""
    self_attention: AttentionNames | None = None
    """Where a block has it, if it may take the input exchange."""
    beside_the_video: tuple[str, ...] = ()
    """The starts of the names of a block's large layers that the video's tokens do not pass through."""
    before_sampling: Sequence[str] = ()
    """The layers that ComfyUI's own process runs on the prompt, and that need no room in the workers."""
    text_input: tuple[str, str] | None = None
    """The linear layer that takes the text conditioning, and the text encoder that fits it."""
    tokens: Callable[[Mapping[str, Any]], int] = lambda keywords: 0
    """Returns from a forward's keywords how many tokens it has, if references add to the video's."""
    joined_text: str = ""
    """The keyword by which a block takes a text that shares the video's self-attention, and is split too."""
    rebindings: Sequence[Rebinding] = ()
    """A worker installs them when it loads a model of this family."""
    split_widths: Callable[[Any], int] = lambda model: 12
    whole_widths: int = 0
    """The most values that a block holds beside its feed-forward's, in multiples of the model's width: for
    each of the rank's own tokens, and for each of all the tokens."""
    key_widths: int = 7
    """The widths for each of all the tokens, where keys and values are whole. Plain torch rotates in fp32."""

    def layer_after_exchange(self, block: nn.Module) -> nn.Module:
        """Return the first of `after_exchange` that this block has, or else the block itself."""
        return next((getattr(block, x) for x in self.after_exchange if hasattr(block, x)), block)
