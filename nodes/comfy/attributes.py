"""The names of ComfyUI's keys and of its layers' attributes. It can be imported before they are checked."""

import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from types import CodeType

PREFIX = "diffusion_model"
"""The model's name in a patcher's keys."""
FILE_PREFIX = f"model.{PREFIX}."
"""What its keys start with in a whole checkpoint."""
QUANTIZATION_METADATA, QUANTIZATION_SUFFIX, SCALED_FP8_KEY = (
    "_quantization_metadata",
    ".comfy_quant",
    "scaled_fp8",
)
"""The three ways in which a file tells ComfyUI that it is quantized: for all layers, for one, and of old."""

DEEP_CLONE = "comfy.model_patcher.ModelPatcher.deepclone_multigpu"
STATE_DICT_FOR_SAVING = "comfy.model_patcher.ModelPatcher.model_state_dict_for_saving"
"""Two methods that our patchers override, and that sampling never calls."""

AS_STRINGS = (
    *(
        f"comfy.ops.manual_cast.Linear.{x}"
        for x in ("comfy_cast_weights", "weight_function", "bias_function")
    ),
    *(f"comfy.model_management.unet_{x}" for x in ("offload_device", "inital_load_device")),
    *(f"comfy.model_management.unet_{x}" for x in ("dtype", "manual_cast")),
)
"""The names that `weights` gives as strings, and would pass over in silence if they were gone."""
OF_FP8_LAYERS = ("_full_precision_mm", "_full_precision_mm_config")
"""The attributes that `weights.layers` needs of a layer that `is_scaled_fp8`."""

_DYNAMIC_VRAM_MODULES = ("comfy.ops", "comfy.model_patcher", "comfy.model_prefetch", "comfy.pinned_memory")
_DYNAMIC_VRAM_NAME = re.compile(r"_v|_v_\w+|_pin\w*|_prefetch\w*|_comfy_graph")
_PER_TENSOR = ("function", "lowvram_function", "comfy_model_dtype")


def is_scaled_fp8(layer: object) -> bool:
    return getattr(layer, "quant_format", None) == "float8_e4m3fn"


def is_int8(layer: object) -> bool:
    return getattr(layer, "quant_format", None) == "int8_tensorwise"


def dynamic_vram_attributes(modules: Iterable[str]) -> tuple[str, ...]:
    """Return the attributes in the code of these modules that are named as dynamic VRAM names its state.

    ComfyUI adds some in most releases. The pattern alone would also take in a plugin's, such as `_v_scale`.
    """
    specs = filter(None, (find_spec(name) for name in modules if find_spec(name.partition(".")[0])))
    names = (name for x in specs for name in _names_in(x.loader.get_code(x.name)))  # type: ignore[union-attr]
    return tuple(sorted(set(filter(_DYNAMIC_VRAM_NAME.fullmatch, names))))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


DYNAMIC_VRAM_ATTRIBUTES = dynamic_vram_attributes(_DYNAMIC_VRAM_MODULES)
MANAGED_ATTRIBUTES = frozenset(
    (
        *("_parameters", "_apply", "state_dict"),
        *("comfy_cast_weights", "prev_comfy_cast_weights", "comfy_force_cast_weights"),
        *("comfy_patched_weights", "comfy_need_lazy_init_bias", "seed_key"),
        *DYNAMIC_VRAM_ATTRIBUTES,
        *(f"{leaf}_{name}" for leaf in ("weight", "bias") for name in _PER_TENSOR),
    )
)
"""What loading and placing set on a layer. Each process has its own, so none is sent."""
