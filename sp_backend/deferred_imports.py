"""Put off a package's imports of large libraries until it uses them.

`importlib.util.LazyLoader` cannot: `from library import name` would load the library at once.
"""

import builtins
import functools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from wan_sp.sp_backend.patching import patch_attr


def deferring(libraries: Collection[str], importer: str) -> AbstractContextManager[None]:
    """In the block, modules whose names start with `importer` get stand-ins for what they import of these."""
    real = builtins.__import__

    def import_later(
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        load = functools.partial(real, name, globals, locals, fromlist, level)
        is_theirs = not level and (globals or {}).get("__name__", "").startswith(importer)
        if not is_theirs or name.partition(".")[0] not in libraries or "*" in (fromlist or ()):
            return load()
        if not fromlist:
            return _Deferred(load)
        return SimpleNamespace(**{x: _Deferred(functools.partial(_attribute, load, x)) for x in fromlist})

    return patch_attr(builtins, "__import__", import_later)


def _attribute(load: Callable[[], Any], name: str) -> Any:
    return getattr(load(), name)


class _Deferred:
    """Stands for a module, a class or a function, and imports it when it is used."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self.__load = functools.cache(load)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__load(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__load()(*args, **kwargs)

    def __instancecheck__(self, x: object) -> bool:
        return isinstance(x, self.__load())

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self.__load(),)

    def __or__(self, other: Any) -> Any:
        return self.__load() | other

    __ror__ = __or__
