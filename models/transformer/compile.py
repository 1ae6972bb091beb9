"""Apply `torch.compile` block by block, whichever way a script asks for it."""

import warnings
from typing import Any

from diffusers.utils.torch_utils import is_compiled_module
from torch import nn

from wan_sp.sp_backend.torch_internals import compile_options_of, unwrap_compiled

_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def compile_blocks(transformer: Any, *args: Any, **options: Any) -> None:
    """Run `compile_repeated_blocks` without fullgraph or CUDA graphs: each block holds an all-to-all."""
    options["fullgraph"] = False
    mode = options.get("mode")
    if mode in _WITHOUT_CUDA_GRAPHS:
        options["mode"] = _WITHOUT_CUDA_GRAPHS[mode]
    type(transformer).compile_repeated_blocks(transformer, *args, **options)


def compile_by_block(transformer: nn.Module) -> nn.Module:
    """If `transformer` is wrapped by `torch.compile`, take the wrapper off and compile its blocks.

    The whole forward cannot be one graph, nor a CUDA graph: it holds the exchange between ranks,
    and the placing of weights.
    """
    if not is_compiled_module(transformer):
        return transformer
    warnings.warn(
        "With wan-sp, torch.compile is applied to each block, without fullgraph or CUDA graphs; "
        "call transformer.compile_repeated_blocks() to do that directly.",
        stacklevel=1,
    )
    model = unwrap_compiled(transformer)
    model.compile_repeated_blocks(**compile_options_of(transformer))
    return model
