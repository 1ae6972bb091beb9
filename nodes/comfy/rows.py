"""Compute only some of the outputs of one of ComfyUI's linear layers, by cutting its weight's rows."""

import copy
import dataclasses
from typing import Any

from torch import Tensor, nn

from wan_sp.nodes.comfy.attributes import is_int8, is_scaled_fp8
from wan_sp.sp_backend.torch_internals import parameter_dict


def can_cut_rows(layer: Any) -> bool:
    """Whether its weight lies row by row, with no scale for a group of rows, and is used as it is."""
    is_plain = type(layer.weight) in (Tensor, nn.Parameter) and layer.weight.is_floating_point()
    is_by_row = is_plain or is_scaled_fp8(layer) or (is_int8(layer) and not _is_tiled(layer.weight))
    return is_by_row and not (getattr(layer, "weight_function", ()) or getattr(layer, "bias_function", ()))


def with_rows(layer: Any, rows: Tensor) -> Any:
    """Return a layer that has a copy of these rows, and multiplies as this one does."""
    part, weight = copy.copy(layer), layer.weight
    if type(weight) in (Tensor, nn.Parameter):
        weight = weight.index_select(0, rows)
    else:
        data, scale = weight._qdata.index_select(0, rows), weight._params.scale
        scale = scale.index_select(0, rows) if scale.numel() > 1 else scale
        params = dataclasses.replace(weight._params, scale=scale, orig_shape=tuple(data.shape))
        weight = type(weight)(data, weight._layout_cls, params)
    bias = None if layer.bias is None else layer.bias.index_select(0, rows)
    part.out_features, part._parameters = len(rows), parameter_dict(layer) | {"weight": weight, "bias": bias}
    return part


def int8_rotation(layer: Any) -> int:
    """Return the size of the groups in which an int8 layer rotates its input, or 0 if it does not."""
    params = layer.weight._params
    return params.convrot_groupsize if params.convrot else 0


def int8_parts(layer: Any) -> tuple[Tensor, Tensor]:
    """Return an int8 layer's integers and their scales."""
    return layer.weight._qdata, layer.weight._params.scale


def _is_tiled(weight: Any) -> bool:
    return any(getattr(weight._params, name, False) for name in ("tiled", "transposed"))
