"""The table of options: each one's name, default and choices, its command-line flag and its node input.

The pipelines' keywords (`pipelines/options.py`), the flags (`cli/arguments.py`) and the ComfyUI nodes
(`nodes/host/settings.py` and `extension.py`) are built from it. `wan-sp --help` reads it, so it must not
import torch.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from wan_sp.ops.attention import KERNELS
from wan_sp.sp_backend.errors import check_choice, check_count
from wan_sp.vae import SPLITS
from wan_sp.weights import PLACEMENTS

T = TypeVar("T")

AUTO_ON_OFF: dict[str, bool | str] = {"auto": "auto", "on": True, "off": False}
"""How flags and nodes spell the values "auto", True and False."""
DTYPE_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
"""torch's name for each of ComfyUI's."""


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line."""

    help: str
    metavar: str | None = None
    choices: tuple[str, ...] | None = None
    """Given only if argparse, rather than the pipeline, is to check the value."""


@dataclass(frozen=True)
class NodeInput:
    """How an option appears on a ComfyUI node. What is left out is the same as the option's own."""

    tooltip: str
    name: str | None = None
    default: int | str | None = None
    """A widget cannot hold None, so an empty string or a number below the minimum stands for it."""
    choices: tuple[str, ...] | None = None
    optional: bool = True


@dataclass(frozen=True)
class Option(Generic[T]):
    """One option, with the name and the values that it has in Python."""

    name: str
    default: T
    choices: tuple[T, ...] = ()
    minimum: int | None = None
    """Given if the value is a whole number, or None."""
    flag: Flag | None = None
    node: NodeInput | None = None

    @property
    def node_default(self) -> Any:
        return self.default if self.node is None or self.node.default is None else self.node.default

    def check(self, value: object) -> None:
        """Raise `InputError` if `value` is not among the choices, or is below the minimum."""
        if self.choices:
            check_choice(self.name, value, self.choices)
        if self.minimum is not None and value is not None:
            check_count(self.name, value, self.minimum)


SP_DEGREE = Option[int | None](
    "sp_degree",
    default=None,
    minimum=1,
    flag=Flag("ranks that share the video (default: every GPU)", "N"),
    node=NodeInput(
        "How many GPUs share one video. 0 means all, or all that are named in devices.",
        default=0,
        optional=False,
    ),
)
DEVICES = Option[str | None](
    "devices",
    default=None,
    flag=Flag("one device for each rank, such as cuda:0,cuda:2, or cpu", "LIST"),
    node=NodeInput("Which GPUs, such as 0,2 or cuda:1,cuda:3. Empty means the first ones.", default=""),
)
CFG_PARALLEL = Option[bool | str](
    "cfg_parallel",
    default="auto",
    choices=tuple(AUTO_ON_OFF.values()),
    flag=Flag(
        "run the two guidance passes at once, each on half of the ranks: auto (the default), on or off",
        "WHEN",
    ),
    node=NodeInput(
        "Run the positive and the negative prompt at once, each on half of the GPUs. "
        "auto does so where it is faster and fits.",
        choices=tuple(AUTO_ON_OFF),
    ),
)
DEVICE_SPEEDS = Option[str](
    "device_speeds",
    default="auto",
    flag=Flag("the ranks' relative speeds: auto (the default), measure, or numbers such as 1,0.5", "LIST"),
    node=NodeInput(
        "Faster GPUs get more of the work. A number for each, such as 1,0.5; measure; "
        "or auto, which measures if they are of different models."
    ),
)
FP8_EXCHANGE = Option[bool](
    "fp8_exchange",
    default=False,
    choices=(True, False),
    flag=Flag("attention's exchange in fp8: half the bytes, approximate"),
    node=NodeInput("Send attention's tensors between GPUs in fp8: for slow links, and less exact."),
)
WEIGHT_PLACEMENT = Option[str](
    "weight_placement",
    default="auto",
    choices=("auto", *PLACEMENTS),
    flag=Flag("auto, replicate, shard or offload", "HOW"),
    node=NodeInput(
        "replicate: a whole model on each GPU. shard: a share on each. offload: streamed from "
        "system memory. auto: keeps what fits, and streams the rest."
    ),
)
FP8_MATMUL = Option[bool](
    "fp8_matmul",
    default=False,
    choices=(True, False),
    flag=Flag("for fp8 weights: faster, and approximate"),
    node=NodeInput(
        "Multiply fp8 weights in fp8, on RTX 40 and later: faster, and less exact. "
        "auto does so where ComfyUI would.",
        default="auto",
        choices=tuple(AUTO_ON_OFF),
    ),
)
LOW_BIT_MATMUL = Option[bool](
    "low_bit_matmul",
    default=False,
    choices=(True, False),
    flag=Flag("the same for int8, mxfp8 and nvfp4 weights"),
)
VAE_SPLIT = Option[str](
    "vae_split",
    default="auto",
    choices=SPLITS,
    flag=Flag("auto (the default), rows, cache, halo or off", "SPLIT"),
    node=NodeInput(
        "rows: each GPU takes some rows of every frame. cache and halo: each takes frames. "
        "off: one does it all. auto chooses for each clip.",
        name="split",
        choices=("auto", "rows", "cache", "halo", "off"),
    ),
)
VAE_HALO_LATENTS = Option[int | None](
    "vae_halo_latents",
    default=None,
    minimum=0,
    flag=Flag("for halo; the default is exact", "N"),
    node=NodeInput(
        "For halo only: the earlier latent frames that each GPU runs again. "
        "-1 is as many as an exact result needs.",
        name="halo_latents",
        default=-1,
    ),
)

# These three are no keywords of ours: in Python, diffusers has `torch_dtype` and `set_attention_backend`.

DTYPE = Option[str | None](
    "dtype",
    default=None,
    flag=Flag("default: bfloat16, or float32 on CPUs", choices=("bfloat16", "float16", "float32")),
)
COMPUTE_DTYPE = Option[str](
    "compute_dtype",
    default="auto",
    choices=("auto", *DTYPE_NAMES),
    node=NodeInput("The precision of the model's arithmetic. auto is what the stock loader would choose."),
)
ATTENTION_BACKEND = Option[str](
    "attention_backend",
    default="auto",
    choices=("auto", *KERNELS),
    node=NodeInput(
        "The attention kernel. auto follows ComfyUI's flags, such as --use-sage-attention, "
        "or else takes the fastest exact one."
    ),
)

_ALL: tuple[Option[Any], ...] = (
    SP_DEGREE,
    DEVICES,
    CFG_PARALLEL,
    DEVICE_SPEEDS,
    FP8_EXCHANGE,
    DTYPE,
    WEIGHT_PLACEMENT,
    FP8_MATMUL,
    LOW_BIT_MATMUL,
    VAE_SPLIT,
    VAE_HALO_LATENTS,
    COMPUTE_DTYPE,
    ATTENTION_BACKEND,
)
OPTIONS = {option.name: option for option in _ALL}
"""Every option by name, in the order in which `wan-sp generate --help` lists the flags."""
