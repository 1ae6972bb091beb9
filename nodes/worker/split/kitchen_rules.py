"""Rules for comfy-kitchen's operators that treat each token alone."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from wan_sp.sp_backend.sharded.rules import from_shares, token_wise
from wan_sp.sp_backend.sharded.tensor import gathered, is_split, rule_for, share_of
from wan_sp.sp_backend.torch_internals import is_mutating, operator_arguments, operator_name

_ROPES = [
    f"comfy_kitchen::{kind}_rope{pairing}{count}{in_place}"
    for kind in ("apply", "rms")
    for pairing in ("", "_split_half")
    for count in ("", "1")
    for in_place in ("", "_")
]
_PAIRS = ("apply_rope", "apply_rope_split_half")
"""Those that only do to two tensors what the operator with a "1" after its name does to one."""


@rule_for(*_ROPES)
def _rope(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The arguments are queries or keys or both, a table with two more dimensions, then any weights."""
    names = [each.name for each in operator_arguments(op)]
    if "freqs_cis" not in names:
        return NotImplemented
    count = names.index("freqs_cis")
    x, inputs, table, rest = args[0], args[:count], args[count], args[count + 1 :]
    if not is_split(x) or x.axis == x.ndim - 1 or table.ndim != x.ndim + 2:
        return NotImplemented
    axis, sharding = x.axis, x.sharding
    if table.shape[axis] not in (1, len(sharding)):
        return NotImplemented
    name = operator_name(op).partition("::")[2]
    if name in _PAIRS and not is_split(inputs[1]):  # The input exchange has whole keys.
        return tuple(getattr(torch.ops.comfy_kitchen, f"{name}1")(each, table) for each in inputs)
    if not all(is_split(each) and (each.axis, each.sharding) == (axis, sharding) for each in inputs):
        return NotImplemented
    shares = [each.share for each in inputs]
    others = share_of(table, axis, sharding), *map(gathered, rest)
    if x.share.numel():
        result = op(*shares, *others, **kwargs)
    else:
        result = shares[0].clone() if count == 1 else [each.clone() for each in shares]
    return None if is_mutating(op) else from_shares(result, axis, sharding)


@rule_for("comfy_kitchen::adaln", "comfy_kitchen::rms_adaln")
def _modulated_norm(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The scale and the shift are broadcast against the tokens."""
    x, scale, shift, *rest = args
    if not is_split(x) or x.axis == x.ndim - 1 or max(scale.ndim, shift.ndim) > x.ndim:
        return NotImplemented
    scale, shift = (
        each if each.ndim == x.ndim else each[(None,) * (x.ndim - each.ndim)] for each in args[1:3]
    )
    return token_wise(op, x, (x, scale, shift, *rest), kwargs)


@rule_for("comfy_kitchen::int8_linear")
def _int8_linear(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """It scales each token by its own largest value. Newer releases also add a scaled residual."""
    x, names = args[0], [each.name for each in operator_arguments(op)]
    whole = dict(zip(names[1:], args[1:], strict=False), **kwargs)
    by_token = {name: whole.pop(name) for name in ("residual", "residual_scale") if name in whole}
    if not is_split(x) or x.axis == x.ndim - 1 or any(getattr(y, "ndim", 0) > 2 for y in whole.values()):
        return NotImplemented
    if any(getattr(each, "ndim", 0) not in (0, 1, x.ndim) for each in by_token.values()):
        return NotImplemented
    whole = {name: gathered(each) for name, each in whole.items()}
    return token_wise(partial(op, **whole), x, (x,), by_token)
