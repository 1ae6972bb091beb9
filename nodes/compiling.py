"""Read what a compile node asks for. The workers compile the blocks, in place of what it has wrapped."""

from collections.abc import Mapping
from typing import Any

from wan_sp.sp_backend.errors import UnsupportedError


def checked(asked: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return the arguments of `torch.compile` for each block, without a node's guard filter."""
    if asked is None:
        return None
    backend, mode = asked.get("backend", "inductor"), asked.get("mode")
    for name in {backend, mode} & {"cudagraphs", "reduce-overhead", "max-autotune"}:
        raise UnsupportedError(
            f"Compiling with {name!r} needs CUDA graphs, which cannot span the exchange "
            "between GPUs in each block; choose the backend 'inductor', in its default mode."
        )
    if asked.get("fullgraph"):
        raise UnsupportedError(
            "Compiling with 'fullgraph' cannot span the exchange between GPUs in each block; turn it off."
        )
    options = {name: x for name, x in (asked.get("options") or {}).items() if name != "guard_filter_fn"}
    return {"backend": backend, "mode": mode, "dynamic": asked.get("dynamic"), "options": options or None}
