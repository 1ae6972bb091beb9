"""Split a stock transformer's inputs on the way in, and gather its output on the way out."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from diffusers import WanAnimateTransformer3DModel, WanTransformer3DModel, WanVACETransformer3DModel
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from wan_sp.models.patching import (
    cache_config_of,
    default_processor_class,
    has_user_hooks,
    uses_context_parallel,
)
from wan_sp.models.registry import blocks_of, model_class_of
from wan_sp.models.state import state_of, update_state
from wan_sp.models.transformer.attention import LeanProcessor, UlyssesProcessor
from wan_sp.models.transformer.block import make_lean, make_stock
from wan_sp.models.transformer.block_prompts import allow_prompts
from wan_sp.models.transformer.compile import compile_blocks
from wan_sp.models.transformer.cross_attention import CrossProcessor
from wan_sp.models.transformer.frame_batching import FramesAsBatch
from wan_sp.models.transformer.frame_metadata import FrameMetadata
from wan_sp.models.transformer.input_checks import check_inputs
from wan_sp.models.transformer.layout import TokenLayout
from wan_sp.models.transformer.rope import Positions, WholeTable, forget_table, own_table, rope_input
from wan_sp.models.transformer.step_caches import ShardedForward, cache_settings, check_cache, share_decisions
from wan_sp.models.transformer.weight_placement import placement_of
from wan_sp.sp_backend.attention.vote import Vote
from wan_sp.sp_backend.consistency import check_same, propagate_failure
from wan_sp.sp_backend.errors import UnsupportedError, check_choice
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.torch_internals import forward_hooks
from wan_sp.sp_backend.torch_settings import output_dtype

ShardPlan = Mapping[str, Callable[[TokenLayout, Tensor], Tensor]]
"""The arguments of a model's forward that hold something for each token, and how each is split."""

_LATENTS: ShardPlan = {"hidden_states": TokenLayout.split_video}
PLANS: Mapping[type | None, ShardPlan] = {
    WanTransformer3DModel: {**_LATENTS, "timestep": TokenLayout.split_timestep},
    WanVACETransformer3DModel: {**_LATENTS, "control_hidden_states": TokenLayout.split_control},
    WanAnimateTransformer3DModel: {
        **_LATENTS,
        "pose_hidden_states": TokenLayout.split_video,
        "face_pixel_values": TokenLayout.split_faces,
    },
}


def parallelize_transformer(
    transformer: WanTransformer3DModel, mesh: Mesh, *, fp8_exchange: bool = False
) -> None:
    """Make a Wan, VACE or Animate `transformer` share each forward among the ranks of `mesh.sp`.

    It is changed in place. Every rank passes the whole input and gets the whole output. Calling this again
    moves the model to another mesh. On a mesh of one rank it exchanges nothing and refuses nothing, and
    the model still gets the lean block.

    Args:
        fp8_exchange: Send attention's tensors in fp8. Half the bytes of bf16, and approximate.
    """
    plan = PLANS.get(model_class_of(transformer))
    if plan is None:
        raise UnsupportedError(
            f"A {type(transformer).__name__} cannot be split over ranks; pass a Wan transformer."
        )
    mesh.check_open()
    check_choice("fp8_exchange", fp8_exchange, (True, False))
    if mesh.sp.size > 1:
        check_splittable(transformer)
        vars(transformer)["compile_repeated_blocks"] = partial(compile_blocks, transformer)
    _install_processors(transformer)
    if state_of(transformer).hooks is None:
        for block in blocks_of(transformer):
            make_lean(block)
        update_state(transformer, hooks=ParallelHooks(transformer, plan, mesh))
    forget_table(transformer.rope)
    set_mesh(transformer, mesh, fp8_exchange)


def set_mesh(transformer: WanTransformer3DModel, mesh: Mesh, fp8_exchange: bool) -> None:
    """Choose the ranks and the exchange for a parallelized model's next forwards. No layer is touched."""
    hooks = _hooks_of(transformer)
    hooks.mesh, hooks.fp8_exchange = mesh, fp8_exchange


def moved_to(transformer: WanTransformer3DModel, mesh: Mesh) -> AbstractContextManager[None]:
    """Run a parallelized model on another mesh for the length of a `with` block."""
    return patch_attr(_hooks_of(transformer), "mesh", mesh)


def own_hooks(model: nn.Module) -> set[int]:
    """The ids of the hooks that `parallelize_transformer` has put on its layers."""
    hooks = state_of(model).hooks
    return {handle.id for handle in hooks.handles} if hooks else set()


def restore_transformer(transformer: WanTransformer3DModel) -> None:
    """Undo `parallelize_transformer`."""
    if hooks := state_of(transformer).hooks:
        update_state(transformer, hooks=None)
        for handle in hooks.handles:
            handle.remove()
        for block in blocks_of(transformer):
            make_stock(block)
            for attn in (block.attn1, block.attn2):
                if isinstance(attn.processor, LeanProcessor):
                    _swap_processor(attn, default_processor_class(attn))
        if not placement_of(transformer):
            vars(transformer).pop("compile_repeated_blocks", None)


def check_splittable(transformer: WanTransformer3DModel) -> None:
    """Refuse what would go wrong unnoticed when each rank sees only its own tokens."""
    if transformer.is_cache_enabled:
        check_cache(cache_config_of(transformer))
    if uses_context_parallel(transformer):
        raise UnsupportedError("The transformer already uses diffusers' enable_parallelism; use only one.")
    for attn in (block.attn1 for block in blocks_of(transformer)):
        if (kind := type(attn.processor)) not in (default_processor_class(attn), UlyssesProcessor):
            raise UnsupportedError(
                f"The attention processor {kind.__name__} cannot be split over ranks; "
                "keep the stock one, and choose a kernel with set_attention_backend."
            )


def settings_of(transformer: WanTransformer3DModel, arguments: Mapping[str, Any]) -> dict[str, object]:
    """Return the settings and shapes that all ranks must agree on for a forward."""
    settings = {name: x for name, x in transformer.config.items() if name[0] != "_"}
    settings |= {name: list(x) for name, x in settings.items() if isinstance(x, tuple)}
    for name, x in arguments.items():
        if isinstance(x, Tensor):
            settings |= {f"{name}.shape": tuple(x.shape), f"{name}.dtype": x.dtype}
    adapters, placement = state_of(transformer).adapters, placement_of(transformer)
    return (
        settings
        | cache_settings(transformer)
        | {
            "the dtype of the result": output_dtype(arguments["hidden_states"]),
            "the LoRA strengths": adapters.strengths if adapters else [],
            "the LoRA scale": (arguments.get("attention_kwargs") or {}).get("scale", 1.0),
            "weight_placement": placement and placement.wanted,
            "fp8_exchange": _hooks_of(transformer).fp8_exchange,
            "torch.is_grad_enabled()": torch.is_grad_enabled(),
        }
    )


def _hooks_of(transformer: WanTransformer3DModel) -> "ParallelHooks":
    hooks = state_of(transformer).hooks
    assert hooks is not None, "parallelize_transformer comes first"
    return hooks


def _is_customized(transformer: WanTransformer3DModel) -> bool:
    """Whether user hooks or diffusers' context parallelism have changed the forward."""
    return has_user_hooks(transformer) or uses_context_parallel(transformer)


def _install_processors(transformer: WanTransformer3DModel) -> None:
    """Replace the stock attention processors with ours. A script's own stay."""
    for block in blocks_of(transformer):
        for attn, kind in ((block.attn1, UlyssesProcessor), (block.attn2, CrossProcessor)):
            if type(attn.processor) is default_processor_class(attn):
                _swap_processor(attn, kind)


def _swap_processor(attn: Any, kind: type) -> None:
    processor = kind()
    vars(processor).update(vars(attn.processor))  # The attention backend, and diffusers' parallel config.
    attn.set_processor(processor)


class ParallelHooks:
    """The forward hooks that shard a transformer's inputs over `mesh.sp` and gather its output."""

    def __init__(self, transformer: WanTransformer3DModel, plan: ShardPlan, mesh: Mesh) -> None:
        self.mesh = mesh
        self.fp8_exchange = False
        self.current: ShardedForward | None = None
        self._has_frame_metadata = False  # Of the current forward.
        self._plan = plan
        self._names = list(inspect.signature(type(transformer).forward).parameters)[1:]
        self._frames_as_batch = FramesAsBatch(transformer)
        self.handles = [
            transformer.register_forward_pre_hook(self._split_inputs, with_kwargs=True),
            transformer.register_forward_hook(self._gather_output, prepend=True, always_call=True),
            *self._frames_as_batch.handles,
        ]
        self._hook_rope(transformer)
        if "face_pixel_values" in plan:
            self.handles.append(transformer.face_encoder.register_forward_pre_hook(self._gather_motion))

    @property
    def _is_split(self) -> bool:
        """Whether to shard. A forward with `FrameMetadata` needs our processor, so counts on one rank too."""
        return self.mesh.sp.size > 1 or self._has_frame_metadata

    def _hook_rope(self, transformer: WanTransformer3DModel) -> None:
        """Hook the RoPE layer, also when a script has put another in its place."""
        rope = transformer.rope
        if self._split_positions not in forward_hooks(rope).values():
            self.handles.append(rope.register_forward_pre_hook(self._show_video))
            self.handles.append(rope.register_forward_hook(self._split_positions))

    def _split_inputs(
        self, transformer: WanTransformer3DModel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        frame_metadata = FrameMetadata.of(kwargs)
        if self._has_frame_metadata != bool(frame_metadata):  # torch.compile need not see a side effect.
            self._has_frame_metadata = bool(frame_metadata)
        if not self._is_split and (torch.compiler.is_compiling() or _is_customized(transformer)):
            return None
        self._hook_rope(transformer)
        arguments = dict(zip(self._names, args, strict=False), **kwargs)
        if self._is_split:
            self._check(transformer, arguments)
        video, patch = arguments["hidden_states"].shape, transformer.config.patch_size
        layout = TokenLayout(
            self.mesh.sp,
            video,
            patch,
            self.fp8_exchange and self.mesh.sp.size > 1,
            frame_metadata or FrameMetadata(),
            vote=Vote([block.attn1 for block in blocks_of(transformer)] if self._is_split else []),
        )
        if layout.frame_metadata.prompts:
            self.handles += allow_prompts(transformer)
        for processor in (block.attn2.processor for block in blocks_of(transformer)):
            if isinstance(processor, CrossProcessor):
                processor.follow(layout)
        own = {name: split(layout, arguments[name]) for name, split in self._plan.items() if self._is_split}
        own |= self._frames_as_batch.fold(transformer, arguments | own)
        self.current = ShardedForward(layout, arguments)
        return ((), arguments | own) if own else None

    def _check(self, transformer: WanTransformer3DModel, arguments: Mapping[str, Any]) -> None:
        self.mesh.check_open()
        if not self.mesh.sp.is_supervised:
            check_same("the transformer", settings_of(transformer, arguments), self.mesh.sp)
        check_inputs(transformer.config, arguments)
        check_splittable(transformer)
        _install_processors(transformer)  # set_attn_processor may have put stock ones back.
        share_decisions(transformer, self)

    def _show_video(self, rope: nn.Module, args: tuple[Tensor]) -> Tensor | None:
        return rope_input(rope, self.current.layout, args[0]) if self.current else None

    def _split_positions(self, rope: nn.Module, args: tuple[Tensor], made: tuple[Tensor, Tensor]) -> Any:
        if not self.current:
            return made
        layout = self.current.layout
        table = own_table(rope, layout, args[0], made)
        return Positions(*table, layout, WholeTable(rope, layout, args[0], made)) if self._is_split else table

    def _gather_motion(self, face_encoder: nn.Module, args: tuple[Tensor]) -> Tensor | None:
        if not (self.current and self._is_split):
            return None
        return self.current.layout.gather_motion(args[0], self.current.whole["face_pixel_values"].shape[2])

    def _gather_output(self, transformer: nn.Module, args: object, output: Any) -> Any:
        split, self.current = self.current, None
        if split is None or output is None:  # The forward raised, or was left as it is.
            if self._is_split and not self.mesh.closed and (error := sys.exc_info()[1]):
                propagate_failure(self.mesh.sp, error)
            return None
        sample = self._frames_as_batch.unfold(output[0])
        sample = split.layout.gather_video(sample) if self._is_split else sample
        return (sample,) if isinstance(output, tuple) else Transformer2DModelOutput(sample=sample)
