"""The one record of what wan-sp has attached to a transformer or a VAE.

It is kept in the model's own `__dict__`, so `copy.deepcopy` and `pickle` carry it with the model. A
`torch.compile` wrapper does not share the record of the model inside it: unwrap it first.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from wan_sp.models.transformer.lora import Adapters
    from wan_sp.models.transformer.parallelize import ParallelHooks
    from wan_sp.models.transformer.weight_placement import Placement
    from wan_sp.models.transformer.weights import WeightOptions
    from wan_sp.models.vae.codec import Codec

_ATTRIBUTE = "_wan_sp_state"


@dataclass(frozen=True, eq=False)
class ParallelState:
    """What wan-sp has set up on one model. Each field is None until that part is set up."""

    hooks: "ParallelHooks | None" = None
    """Shard a transformer's inputs and gather its output."""
    placement: "Placement | None" = None
    """Keeps the blocks' weights replicated, sharded or offloaded."""
    weight_options: "WeightOptions | None" = None
    """The options that `set_up_weights` last applied."""
    adapters: "Adapters | None" = None
    """The transformer's LoRAs."""
    codec: "Codec | None" = None
    """Runs a VAE's encode and decode over the ranks."""


_EMPTY = ParallelState()


def state_of(model: nn.Module) -> ParallelState:
    """The model's state, which is empty for an untouched model. Reading it attaches nothing."""
    return vars(model).get(_ATTRIBUTE, _EMPTY)


def update_state(model: nn.Module, **changes: Any) -> None:
    """Set fields of the model's state. Once all are None, nothing of it is left on the model."""
    state = replace(state_of(model), **changes)
    if all(part is None for part in vars(state).values()):
        vars(model).pop(_ATTRIBUTE, None)
    else:
        vars(model)[_ATTRIBUTE] = state
