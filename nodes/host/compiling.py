"""Read what a compile node asks for. The workers compile the blocks, in place of what it has wrapped."""

from collections.abc import Iterator, Mapping
from typing import Any

_WITH_CUDA_GRAPHS = frozenset({"cudagraphs", "reduce-overhead", "max-autotune"})


def refusals(asked: Mapping[str, Any] | None) -> Iterator[str]:
    """Yield why these arguments of `torch.compile`, or inputs of a compile node, cannot be honoured."""
    asked = asked or {}
    for name in _WITH_CUDA_GRAPHS.intersection([asked.get("backend"), asked.get("mode")]):
        yield (
            f"Compiling with {name!r} needs CUDA graphs, which cannot span the exchange "
            "between GPUs in each block; choose the backend 'inductor', in its default mode."
        )
    if asked.get("fullgraph"):
        yield "Compiling with 'fullgraph' cannot span the exchange between GPUs in each block; turn it off."


def options_for(asked: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `torch.compile` for each block, without a node's guard filter."""
    options = {name: x for name, x in (asked.get("options") or {}).items() if name != "guard_filter_fn"}
    chosen = {"backend": asked.get("backend", "inductor"), "mode": asked.get("mode")}
    return chosen | {"dynamic": asked.get("dynamic"), "options": options or None}
