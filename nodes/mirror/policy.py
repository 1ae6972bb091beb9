"""The caller's rules for what is copied to the workers, and what they have asked for since."""

import types
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Policy:
    """What is copied, and what stays."""

    is_plugins: Callable[[types.ModuleType], bool] = lambda module: False
    """Whether a module goes by value, since a worker should not import it."""
    staying: Mapping[type, Collection[str]] = field(default_factory=dict)
    """Classes whose objects stay in the caller, and the attributes to send before any is asked for."""
    left_out: Collection[str] = ()
    """Attributes of layers that mean nothing in another process."""
    asked_for: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The attributes that workers have asked for, by their owner's id."""
    import_errors: dict[str, ImportError] = field(default_factory=dict)
    cached_calls: dict[int, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """The arguments with which workers have called a cached function, by its id."""
