"""Find what we need among the arguments of a model's forward, whose order differs between families."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from wan_sp.sp_backend.torch_internals import tree_leaves


def latents_among(args: Sequence[Any]) -> Tensor:
    """Return the video's latents. A model with sound gets them in a list, before the audio's."""
    return next(x for x in tree_leaves(args[0]) if isinstance(x, Tensor))


def options_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `transformer_options`. A ControlNet's outputs may come before them."""
    return kwargs.get("transformer_options", next((x for x in reversed(args) if isinstance(x, dict)), {}))
