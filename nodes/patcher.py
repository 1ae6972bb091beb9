"""Decide what other nodes may do to a model whose layers are in the workers.

Whatever acts around the model, such as its sampling schedule or a wrapper of its forward, runs in
ComfyUI as ever. Whatever would reach into its layers is refused, on the node that asks.
"""

from typing import Any, NoReturn

import torch
from torch import nn

from wan_sp.nodes import comfy_compat
from wan_sp.nodes.pooled_model import PooledModel
from wan_sp.sp_backend.errors import UnsupportedError


def refuse(what: str, remedy: str = "or use the stock loader") -> NoReturn:
    raise UnsupportedError(
        f"{what} does not work with wan-sp's loaders, whose models are in other processes; "
        f"bypass the node that asks for it, {remedy}."
    )


class ModuleStub(nn.Module):
    """An empty module in place of a model's layers. Reaching into it is refused."""

    def __init__(self, pooled_model: PooledModel[Any], layers: frozenset[str]) -> None:
        super().__init__()
        self.pooled_model = pooled_model
        self._layers = layers

    def __getattr__(self, name: str) -> Any:
        # Not an AttributeError: the bypass LoRA loader, for one, would take it to mean "leave this out".
        if name in vars(self).get("_layers", ()):
            refuse(f"Reaching into the model's {name!r}")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if callable(value):
            refuse(f"Replacing the model's {name!r}")
        super().__setattr__(name, value)


class Patcher(comfy_compat.ModelPatcher):
    """The `ModelPatcher` of a model in the workers.

    It reports a size of one byte, so ComfyUI evicts nothing for it, and unloads it first and whole.
    """

    @classmethod
    def around(cls, model: nn.Module, device: torch.device) -> "Patcher":
        return cls(model, load_device=device, offload_device=torch.device("cpu"), size=1)

    @property
    def pooled_model(self) -> PooledModel[Any]:
        return self.model.pooled_model

    def unload(self) -> None:
        self.pooled_model.unload()

    def detach(self, unpatch_all: bool = True) -> Any:
        """Unload the model, unless `unpatch_all` is False, which means that a clone is taking its place."""
        if unpatch_all:
            self.unload()
        return super().detach(unpatch_all)

    def get_key_patches(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("Merging models")

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("Saving the model")

    def deepclone_multigpu(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("Copying the model to another device")

    def add_hook_patches(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("A LoRA or model given as a hook")

    def add_weight_wrapper(self, name: str, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(f"A wrapper of the weight {name!r}")

    def set_injections(self, key: str, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(f"The injection {key!r}")
