"""What a worker gets for an object that is sent only in part, or not at all.

A worker cannot reach the caller during a call. So when it needs more, it ends the call with a `Question`,
and the caller makes the call again with the answer.
"""

import builtins
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from wan_sp.sp_backend.errors import UnsupportedError

NAMES, IMPORTS, SELF = "__stand_in_names__", "__stand_in_imports__", "__stand_in__"
"""A stand-in's own attributes: the original's names, and for a module its imports and the stand-in itself."""
_KIND = "__stand_in_kind__"


class AttributeQuestion(NamedTuple):
    """Asks for an attribute to be sent from now on."""

    owner: Any
    name: str


class ImportQuestion(NamedTuple):
    """Asks for a plugin's module to be imported, so that it can be sent."""

    module: str
    names: Sequence[str]


class CallQuestion(NamedTuple):
    """Asks for the result of a method of an object that stays in the caller."""

    owner: Any
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class CacheQuestion(NamedTuple):
    """Asks for a cached function's result for these arguments to be sent from now on."""

    function: int
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


Question = AttributeQuestion | ImportQuestion | CallQuestion | CacheQuestion


class Interrupted(BaseException):
    """Ends a call that cannot go on. A patch's own `except Exception` must not hide that."""


@dataclass
class RetryState:
    """The answers that a call came with, and the question or refusal that has ended it."""

    answers: list[Any]
    question: Question | None = None
    refusals: list[str] = field(default_factory=list)
    ids: Mapping[int, int] = field(default_factory=dict)
    """For the `id` of each object that came with the call, that of its original."""

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _retry.set(self)
        try:
            yield
        finally:
            _retry.reset(token)


_retry: ContextVar[RetryState] = ContextVar("retry")


def _ask(question: Question) -> NoReturn:
    if (retry := _retry.get(None)) is None:
        raise UnsupportedError(f"{culprit()} needs {question[1]!r}, which was not sent.")
    retry.question = retry.question or question
    raise Interrupted


def describe(function: Any) -> str:
    """Name a function or other callable, with its file, from which its plugin can be told."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    name = getattr(function, "__qualname__", type(function).__qualname__).rpartition("<locals>.")[2]
    return f"{name} ({code.co_filename})" if code else name


def culprit(is_plugins: Callable[[Mapping[str, Any]], bool] = lambda scope: IMPORTS in scope) -> str:
    """Name a plugin's innermost function on the stack, told by its globals: by default, a stand-in's."""
    frame = inspect.currentframe()
    while frame and not is_plugins(frame.f_globals):
        frame = frame.f_back
    return f"{frame.f_code.co_name} ({frame.f_code.co_filename})" if frame else "A patch"


class StandIn:
    """Holds the attributes that were sent of a module or other object, and asks for the rest.

    That of a module is also the globals of its functions.
    """

    def __init__(
        self,
        names: frozenset[str],
        module_attributes: Mapping[str, Any] | None = None,
        kind: type | None = None,
    ) -> None:
        """It passes for an instance of `kind`."""
        vars(self).update({NAMES: names, _KIND: kind})
        if module_attributes is not None:
            own = {
                "__builtins__": vars(builtins) | {"__import__": _import, "id": _id},
                IMPORTS: {},
                SELF: self,
            }
            vars(self).update(module_attributes, **own)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return vars(self)[_KIND] or StandIn

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in vars(self)[NAMES]:
            raise AttributeError(name)
        _ask(AttributeQuestion(self, name))


class CallersMethod(NamedTuple):
    """A method of an object that stays in the caller, and runs there."""

    owner: StandIn
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (retry := _retry.get(None)) and retry.answers:
            return retry.answers.pop(0)
        _ask(CallQuestion(self.owner, self.name, args, kwargs))


class CachedFunction:
    """Stands for a plugin's function under `functools.lru_cache`. Its results are the caller's."""

    def __init__(self, identity: int) -> None:
        self._identity = identity
        self.results: list[tuple[Any, Any, Any]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = _key_of(args, kwargs)
        for *call, result in self.results:
            if _key_of(*call) == key:
                return result
        _ask(CacheQuestion(self._identity, "a cached function", args, kwargs))

    def __get__(self, owner: object, _: object = None) -> Any:
        return self if owner is None else types.MethodType(self, owner)


def _key_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    return [id(x) if isinstance(x, Tensor) else x for x in (*args, *kwargs, *kwargs.values())]


class PluginsSys:
    """The module `sys` as a plugin's function gets it. A worker has not imported what the caller has."""

    def __getattr__(self, name: str) -> Any:
        return Unsent("sys.modules") if name == "modules" else getattr(sys, name)


def _id(x: object) -> int:
    """Return `id(x)` as the caller has it, since a plugin may keep a table by that."""
    retry = _retry.get(None)
    return retry.ids.get(id(x), id(x)) if retry else id(x)


def suspects_in(files: Iterable[str]) -> str:
    """Say whom to blame, when it is not known which of these plugins' files is at fault."""
    return f"A patch (from {', '.join(first)})" if (first := sorted(files)[:3]) else "A patch"


def refuse_use(unsent: "Unsent") -> NoReturn:
    """Refuse the forward for using an object that was not sent, even if a patch catches the error."""
    what = vars(unsent)["__what__"]
    message = f"{culprit()} uses {what} inside the model, which cannot be sent to the workers."
    if retry := _retry.get(None):
        retry.refusals.append(message)
    raise UnsupportedError(message)


class Unsent:
    """Stands for an object that could not be sent. That matters only if it is used."""

    def __init__(self, what: str) -> None:
        vars(self)["__what__"] = what

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        refuse_use(self)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __enter__ = __exit__ = __iter__ = __next__ = __len__ = __getitem__ = __setitem__ = _refuse
    __contains__ = __setattr__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse

    def __bool__(self) -> bool:
        return True

    @classmethod
    def __torch_function__(cls, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return next((x for x in args if isinstance(x, cls)), cls("an object"))._refuse()


def absolute_name(name: str, level: int, scope: Mapping[str, Any]) -> str:
    """Return the module that an import statement names."""
    return importlib.util.resolve_name("." * level + name, scope.get("__package__")) if level else name


def _import(
    name: str, scope: Any = None, _: Any = None, names: Sequence[str] | None = (), level: int = 0
) -> Any:
    """Run an import statement in a function that came by value. A plugin's modules come from the caller."""
    imports = (scope or {}).get(IMPORTS, {})
    absolute = absolute_name(name, level, scope or {})
    if absolute == "sys":
        return PluginsSys()
    if absolute not in imports and not level:
        return builtins.__import__(name, scope, None, names, level)
    if isinstance(module := imports.get(absolute), ImportError):
        raise module
    if module is None or not vars(module)[NAMES].issuperset(names or ()):
        _ask(ImportQuestion(absolute, names or ()))
    return module if names else imports[absolute.partition(".")[0]]
