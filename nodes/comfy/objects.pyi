"""The attributes and methods of ComfyUI's objects that wan-sp uses. mypy refuses any other."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias
from uuid import UUID

import torch
from torch import Tensor, nn
from typing_extensions import Self

Prompt: TypeAlias = Mapping[str, dict[str, Any]]
"""The graph that ComfyUI runs: its nodes by their ids."""

class BaseModel(nn.Module):
    """What a MODEL's patcher holds: the transformer, and how to sample with it."""

    diffusion_model: nn.Module
    current_patcher: Patcher | None
    """The patcher whose sampler is running."""
    current_weight_patches_uuid: object
    model_config: Any

    def get_dtype_inference(self) -> torch.dtype: ...

class Patcher:
    """A `ModelPatcher`, which is the value of a MODEL: a model, and the patches that nodes have added."""

    model: BaseModel
    size: int
    load_device: torch.device
    offload_device: torch.device
    model_options: dict[str, Any]
    force_cast_weights: bool
    patches: dict[str, list[Any]]
    patches_uuid: UUID
    weight_wrapper_patches: dict[str, list[Any]]
    backup: dict[str, Any]
    object_patches: dict[str, Any]
    object_patches_backup: dict[str, Any]
    hook_patches: dict[Any, Any]
    current_hooks: Any
    forced_hooks: Any
    cached_patcher_init: Any
    """The function that has loaded it, and its arguments."""

    def __init__(
        self, model: Any, load_device: torch.device, offload_device: torch.device, size: int = ...
    ) -> None: ...
    def clone(self, *args: Any, **kwargs: Any) -> Self: ...
    def is_clone(self, other: Patcher) -> bool: ...
    def is_dynamic(self) -> bool: ...
    def get_attachment(self, key: str) -> Any: ...
    def set_attachments(self, key: str, attachment: object) -> None: ...
    def get_combined_hook_patches(self, hooks: Any) -> dict[str, list[Any]]: ...
    def patch_weight_to_device(self, key: str, device_to: torch.device | None = ...) -> object: ...
    def loaded_size(self) -> int: ...
    def get_model_object(self, name: str) -> Any: ...
    def add_object_patch(self, name: str, obj: Any) -> None: ...
    def add_wrapper_with_key(self, wrapper_type: str, key: str, wrapper: object) -> None: ...
    def remove_wrappers_with_key(self, wrapper_type: str, key: str) -> None: ...
    def get_all_callbacks(self, call_type: str) -> list[Callable[..., object]]: ...
    def apply_hooks(self, hooks: Any, force_apply: bool = ...) -> object: ...
    def patch_model(self, *args: Any, **kwargs: Any) -> BaseModel: ...
    def unpatch_model(self, device_to: torch.device | None = ..., unpatch_weights: bool = ...) -> None: ...
    def detach(self, unpatch_all: bool = ...) -> BaseModel: ...
    def pre_run(self) -> None: ...
    def cleanup(self) -> None: ...
    def model_state_dict_for_saving(self, model: Any = ..., prefix: str = ...) -> dict[str, Tensor]: ...

class VAE:
    """The value of a VAE: its layers, with ComfyUI's cropping and tiling."""

    first_stage_model: nn.Module
    patcher: Patcher
    size: int
    device: torch.device
    latent_channels: int
    memory_used_encode: Callable[..., int]
    memory_used_decode: Callable[..., int]
