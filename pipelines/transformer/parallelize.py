"""Split a stock transformer's inputs on the way in, and gather its output on the way out."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor, nn

from wan_sp.pipelines.ambient import output_dtype
from wan_sp.pipelines.limits import check_latents
from wan_sp.pipelines.transformer.placement import placement_of
from wan_sp.pipelines.transformer.processor import Positions, UlyssesProcessor
from wan_sp.pipelines.transformer.tokens import TokenLayout
from wan_sp.sp_backend.errors import InputError, UnsupportedError
from wan_sp.sp_backend.lockstep import check_same, settle
from wan_sp.sp_backend.mesh import Mesh

Plan = Mapping[str, Callable[[TokenLayout, Tensor], Tensor]]
"""The arguments of a model's forward that hold something for each token, and how each is split."""

PLANS: Mapping[type, Plan] = {
    WanTransformer3DModel: {"hidden_states": TokenLayout.split_video, "timestep": TokenLayout.split_timestep},
}

_ATTRIBUTE = "_wan_sp_hooks"


def parallelize_transformer(transformer: WanTransformer3DModel, mesh: Mesh) -> None:
    """Make `transformer` share each forward among the ranks of `mesh.sp`, in place.

    Every rank passes the whole input and gets the whole output. Calling this again moves the model
    to another mesh. On a mesh of one rank it is the stock model.
    """
    plan = next((plan for kind, plan in PLANS.items() if isinstance(transformer, kind)), None)
    if plan is None:
        raise UnsupportedError(
            f"A {type(transformer).__name__} cannot be split over ranks; pass a WanTransformer3DModel."
        )
    mesh.check_open()
    hooks: _Hooks | None = getattr(transformer, _ATTRIBUTE, None)
    if mesh.sp.size == 1:
        restore_transformer(transformer)
    elif hooks:
        hooks.mesh = mesh
    else:
        check_splittable(transformer)
        _swap_processors(transformer, UlyssesProcessor)
        setattr(transformer, _ATTRIBUTE, _Hooks(transformer, plan, mesh))


def restore_transformer(transformer: WanTransformer3DModel) -> None:
    """Undo `parallelize_transformer`."""
    if hooks := vars(transformer).pop(_ATTRIBUTE, None):
        for handle in hooks.handles:
            handle.remove()
        _swap_processors(transformer, WanAttnProcessor)


def check_splittable(transformer: WanTransformer3DModel) -> None:
    """Refuse what would go wrong unnoticed when each rank sees only its own tokens."""
    if transformer.is_cache_enabled:
        raise UnsupportedError(
            "Step caches (enable_cache) do not work over ranks, which would skip different steps; "
            "call disable_cache(), or use sp_degree=1."
        )
    if getattr(transformer, "_parallel_config", None) is not None:
        raise UnsupportedError("The transformer already uses diffusers' enable_parallelism; use only one.")
    for block in transformer.blocks:
        if (kind := type(block.attn1.processor)) not in (WanAttnProcessor, UlyssesProcessor):
            raise UnsupportedError(
                f"The attention processor {kind.__name__} cannot be split over ranks; "
                "keep the stock one, and choose a kernel with set_attention_backend."
            )


def check_inputs(config: Any, hidden_states: Tensor) -> None:
    shape = tuple(hidden_states.shape)
    if len(shape) != 5 or shape[1] != config.in_channels:
        raise InputError(
            f"This transformer takes latents of shape (batch, {config.in_channels}, frames, height, width), "
            f"not {shape}; check that the pipeline suits the model (text- or image-to-video)."
        )
    if not shape[0] or any(size < side for size, side in zip(shape[2:], config.patch_size, strict=True)):
        raise InputError(f"Latents of shape {shape} hold no whole patch; ask for a larger video.")
    check_latents(config, shape[2:])


def _settings_of(transformer: WanTransformer3DModel, arguments: Mapping[str, Any]) -> dict[str, object]:
    """What ranks must agree on, short of the values in their tensors."""
    settings = {name: x for name, x in transformer.config.items() if name[0] != "_"}
    settings |= {name: list(x) for name, x in settings.items() if isinstance(x, tuple)}
    for name, x in arguments.items():
        if isinstance(x, Tensor):
            settings |= {f"{name}.shape": tuple(x.shape), f"{name}.dtype": x.dtype}
    adapters, placement = vars(transformer).get("_wan_sp_adapters"), placement_of(transformer)
    return settings | {
        "the dtype of the result": output_dtype(arguments["hidden_states"]),
        "the LoRA strengths": adapters.strengths if adapters else [],
        "the LoRA scale": (arguments.get("attention_kwargs") or {}).get("scale", 1.0),
        "weight_placement": placement and placement.wanted,
        "torch.is_grad_enabled()": torch.is_grad_enabled(),
    }


def _swap_processors(transformer: WanTransformer3DModel, kind: type[WanAttnProcessor]) -> None:
    for block in transformer.blocks:
        if type(block.attn1.processor) is not kind:
            processor = kind()
            processor._attention_backend = block.attn1.processor._attention_backend
            block.attn1.set_processor(processor)


class _Hooks:
    def __init__(self, transformer: WanTransformer3DModel, plan: Plan, mesh: Mesh) -> None:
        self.mesh = mesh
        self._plan = plan
        self._names = list(inspect.signature(type(transformer).forward).parameters)[1:]
        self._layout: TokenLayout | None = None  # Set for the length of a forward.
        self.handles = [
            transformer.register_forward_pre_hook(self._split_inputs, with_kwargs=True),
            transformer.rope.register_forward_pre_hook(self._show_whole_video),
            transformer.rope.register_forward_hook(self._split_positions),
            transformer.register_forward_hook(self._gather_output, prepend=True, always_call=True),
        ]

    def _split_inputs(
        self, transformer: WanTransformer3DModel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        arguments = dict(zip(self._names, args, strict=False), **kwargs)
        self.mesh.check_open()
        check_same("the transformer", _settings_of(transformer, arguments), self.mesh.sp)
        check_inputs(transformer.config, arguments["hidden_states"])
        check_splittable(transformer)
        _swap_processors(transformer, UlyssesProcessor)  # set_attn_processor may have put stock ones back.
        layout = TokenLayout(self.mesh.sp, arguments["hidden_states"].shape, transformer.config.patch_size)
        for name, split in self._plan.items():
            arguments[name] = split(layout, arguments[name])
        self._layout = layout
        return (), arguments

    def _show_whole_video(self, rope: nn.Module, args: tuple[Tensor]) -> Tensor | None:
        """The rotary table depends on the video's shape alone."""
        return args[0].new_empty(()).expand(self._layout.video) if self._layout else None

    def _split_positions(self, rope: nn.Module, args: object, table: tuple[Tensor, Tensor]) -> Any:
        if layout := self._layout:
            return Positions(layout.split_sequence(table[0]), layout.split_sequence(table[1]), layout)
        return table

    def _gather_output(self, transformer: nn.Module, args: object, output: Any) -> Any:
        layout, self._layout = self._layout, None
        if layout is None or output is None:  # The forward raised.
            if not self.mesh.closed and (error := sys.exc_info()[1]):
                settle(self.mesh.sp, error)
            return None
        sample = layout.gather_video(output[0])
        return (sample,) if isinstance(output, tuple) else Transformer2DModelOutput(sample=sample)
