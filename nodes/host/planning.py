"""Decide how the ranks run a forward. It reads only its arguments, and changes nothing."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from wan_sp.nodes import families
from wan_sp.nodes.comfy import forward as comfy_forward
from wan_sp.nodes.comfy.attention import OVERRIDE, backend_selected_by, foreign_override
from wan_sp.nodes.comfy.sparse_attention import SparseOverride
from wan_sp.nodes.common.watched import layers_with_patched_code
from wan_sp.nodes.families.family import Family
from wan_sp.nodes.host import compiling
from wan_sp.nodes.host.settings import FP8_MATMUL, Settings
from wan_sp.nodes.protocol import Call, Load, Plan, SplitOptions
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.torch_internals import tree_leaves


def plan_forward(
    model: nn.Module,
    own_modules: Collection[str],
    call: Call,
    settings: Settings,
    compile_request: Mapping[str, Any] | None,
    speeds: Speeds,
) -> Plan:
    """Return the plan for a call, without CFG parallel, which depends on the ranks' free memory.

    Args:
        own_modules: The modules of the model's own code. A patch to one may change any block.
        compile_request: The arguments that a node has given `torch.compile`.
    """
    family, latents = families.family_of(model), comfy_forward.latents_among(call.args)
    has_patched_code = any(layers_with_patched_code(call.layers, call.code, own_modules))
    has_patched_blocks = has_patched_code or comfy_forward.has_block_patches(call.options)
    is_by_video = not has_patched_blocks and _keeps_videos_apart(family, call, len(latents))
    tokens = family.tokens(call.kwargs) or families.token_counts(model, latents.shape)[1]
    compile_options = compiling.options_for(compile_request) if compile_request else None
    attention = backend_selected_by(call.options.get(OVERRIDE)) or settings.attention_backend
    is_sparse = SparseOverride.of(call.options.get(OVERRIDE)) is not None
    shapes = tuple(x.shape for x in tree_leaves((call.args, call.kwargs)) if isinstance(x, Tensor))
    return Plan(
        speeds,
        settings.weight_placement,
        FP8_MATMUL[settings.fp8_matmul],
        SplitOptions(settings.fp8_exchange, attention, compile_options),
        Load(tokens if is_by_video else tokens * len(latents), latents.dtype, is_sparse),
        is_guided=len(latents) % 2 == 0,
        is_by_video=is_by_video,
        # An attention override does not count, since it is given no layer.
        may_overlap=family is not families.OTHER and not has_patched_blocks,
        input_shapes=None if has_patched_blocks or call.options.get(OVERRIDE) else shapes,
    )


def _keeps_videos_apart(family: Family, call: Call, batch: int) -> bool:
    """Whether each video of the batch gives the same output alone, if no block is patched."""
    options = call.options
    has_other_code = call.method == comfy_forward.WHOLE_FORWARD or foreign_override(options)
    if has_other_code or comfy_forward.holds_model_state(options):  # That state is of the whole batch.
        return False
    if family.independent == "passes":
        return batch == comfy_forward.count_of_passes(options)
    return family.independent == "videos"
