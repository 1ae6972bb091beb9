"""Split a stock transformer's inputs on the way in, and gather its output on the way out."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from diffusers import WanAnimateTransformer3DModel, WanTransformer3DModel, WanVACETransformer3DModel
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from wan_sp.pipelines.ambient import output_dtype
from wan_sp.pipelines.compiling import compile_blocks
from wan_sp.pipelines.kinds import blocks_of, kind_of
from wan_sp.pipelines.transformer.caches import Split, cache_settings, check_cache, share_decisions
from wan_sp.pipelines.transformer.inputs import check_inputs
from wan_sp.pipelines.transformer.placement import placement_of
from wan_sp.pipelines.transformer.processor import Positions, UlyssesProcessor
from wan_sp.pipelines.transformer.tokens import TokenLayout
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.lockstep import check_same, settle
from wan_sp.sp_backend.mesh import Mesh

Plan = Mapping[str, Callable[[TokenLayout, Tensor], Tensor]]
"""The arguments of a model's forward that hold something for each token, and how each is split."""

_LATENTS: Plan = {"hidden_states": TokenLayout.split_video}
PLANS: Mapping[type | None, Plan] = {
    WanTransformer3DModel: {**_LATENTS, "timestep": TokenLayout.split_timestep},
    WanVACETransformer3DModel: {**_LATENTS, "control_hidden_states": TokenLayout.split_control},
    WanAnimateTransformer3DModel: {
        **_LATENTS,
        "pose_hidden_states": TokenLayout.split_video,
        "face_pixel_values": TokenLayout.split_faces,
    },
}

_ATTRIBUTE = "_wan_sp_hooks"


def parallelize_transformer(transformer: WanTransformer3DModel, mesh: Mesh) -> None:
    """Make a Wan, VACE or Animate `transformer` share each forward among the ranks of `mesh.sp`.

    It is changed in place. Every rank passes the whole input and gets the whole output. Calling this again
    moves the model to another mesh. On a mesh of one rank it is the stock model.
    """
    plan = PLANS.get(kind_of(transformer))
    if plan is None:
        raise UnsupportedError(
            f"A {type(transformer).__name__} cannot be split over ranks; pass a Wan transformer."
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
        vars(transformer)["compile_repeated_blocks"] = partial(compile_blocks, transformer)


def restore_transformer(transformer: WanTransformer3DModel) -> None:
    """Undo `parallelize_transformer`."""
    if hooks := vars(transformer).pop(_ATTRIBUTE, None):
        for handle in hooks.handles:
            handle.remove()
        _swap_processors(transformer, transformer.blocks[0].attn1._default_processor_cls)
        if not placement_of(transformer):
            del vars(transformer)["compile_repeated_blocks"]


def check_splittable(transformer: WanTransformer3DModel) -> None:
    """Refuse what would go wrong unnoticed when each rank sees only its own tokens."""
    if transformer.is_cache_enabled:
        check_cache(transformer._cache_config)
    if getattr(transformer, "_parallel_config", None) is not None:
        raise UnsupportedError("The transformer already uses diffusers' enable_parallelism; use only one.")
    for attn in (block.attn1 for block in blocks_of(transformer)):
        if (kind := type(attn.processor)) not in (attn._default_processor_cls, UlyssesProcessor):
            raise UnsupportedError(
                f"The attention processor {kind.__name__} cannot be split over ranks; "
                "keep the stock one, and choose a kernel with set_attention_backend."
            )


def _settings_of(transformer: WanTransformer3DModel, arguments: Mapping[str, Any]) -> dict[str, object]:
    """What ranks must agree on, short of the values in their tensors."""
    settings = {name: x for name, x in transformer.config.items() if name[0] != "_"}
    settings |= {name: list(x) for name, x in settings.items() if isinstance(x, tuple)}
    for name, x in arguments.items():
        if isinstance(x, Tensor):
            settings |= {f"{name}.shape": tuple(x.shape), f"{name}.dtype": x.dtype}
    adapters, placement = vars(transformer).get("_wan_sp_adapters"), placement_of(transformer)
    return (
        settings
        | cache_settings(transformer)
        | {
            "the dtype of the result": output_dtype(arguments["hidden_states"]),
            "the LoRA strengths": adapters.strengths if adapters else [],
            "the LoRA scale": (arguments.get("attention_kwargs") or {}).get("scale", 1.0),
            "weight_placement": placement and placement.wanted,
            "torch.is_grad_enabled()": torch.is_grad_enabled(),
        }
    )


def _swap_processors(transformer: WanTransformer3DModel, kind: type) -> None:
    for block in blocks_of(transformer):
        if type(block.attn1.processor) is not kind:
            processor = kind()
            processor._attention_backend = block.attn1.processor._attention_backend
            block.attn1.set_processor(processor)


class _Hooks:
    def __init__(self, transformer: WanTransformer3DModel, plan: Plan, mesh: Mesh) -> None:
        self.mesh = mesh
        self._plan = plan
        self._names = list(inspect.signature(type(transformer).forward).parameters)[1:]
        self.current: Split | None = None
        self.handles = [
            transformer.register_forward_pre_hook(self._split_inputs, with_kwargs=True),
            transformer.rope.register_forward_pre_hook(self._show_whole_video),
            transformer.rope.register_forward_hook(self._split_positions),
            transformer.register_forward_hook(self._gather_output, prepend=True, always_call=True),
        ]
        if "face_pixel_values" in plan:
            self.handles.append(transformer.face_encoder.register_forward_pre_hook(self._gather_motion))

    def _split_inputs(
        self, transformer: WanTransformer3DModel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        arguments = dict(zip(self._names, args, strict=False), **kwargs)
        self.mesh.check_open()
        check_same("the transformer", _settings_of(transformer, arguments), self.mesh.sp)
        check_inputs(transformer.config, arguments)
        check_splittable(transformer)
        _swap_processors(transformer, UlyssesProcessor)  # set_attn_processor may have put stock ones back.
        layout = TokenLayout(self.mesh.sp, arguments["hidden_states"].shape, transformer.config.patch_size)
        share_decisions(transformer, self)
        own = {name: split(layout, arguments[name]) for name, split in self._plan.items()}
        self.current = Split(layout, arguments)
        return (), arguments | own

    def _show_whole_video(self, rope: nn.Module, args: tuple[Tensor]) -> Tensor | None:
        """The rotary table depends on the video's shape alone."""
        return args[0].new_empty(()).expand(self.current.layout.video) if self.current else None

    def _split_positions(self, rope: nn.Module, args: object, table: tuple[Tensor, Tensor]) -> Any:
        if self.current:
            layout = self.current.layout
            return Positions(layout.split_sequence(table[0]), layout.split_sequence(table[1]), layout)
        return table

    def _gather_motion(self, face_encoder: nn.Module, args: tuple[Tensor]) -> Tensor | None:
        if not self.current:
            return None
        return self.current.layout.gather_motion(args[0], self.current.whole["face_pixel_values"].shape[2])

    def _gather_output(self, transformer: nn.Module, args: object, output: Any) -> Any:
        split, self.current = self.current, None
        if split is None or output is None:  # The forward raised.
            if not self.mesh.closed and (error := sys.exc_info()[1]):
                settle(self.mesh.sp, error)
            return None
        sample = split.layout.gather_video(output[0])
        return (sample,) if isinstance(output, tuple) else Transformer2DModelOutput(sample=sample)
