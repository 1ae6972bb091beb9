"""A step cache in the workers, whose context and callbacks are the caller's."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, NoReturn

from wan_sp.models.patching import cache_config_of
from wan_sp.models.transformer.step_caches import check_cache
from wan_sp.sp_backend.errors import UnsupportedError

Context = tuple[str, Mapping[str, Any]]
"""The arguments of `cache_context`."""

_REMEDY = "leave it out, or start the script with `wan-sp run`"


class _Answer:
    """Replaces a callback in the workers. The caller asks the real one before each forward."""

    value: Any = None

    def __call__(self, *_: object) -> Any:
        return self.value


class _AbsentLayer:
    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedError(f"A cache's callback cannot read {name!r} of a layer in a worker; {_REMEDY}.")


def portable(config: Any) -> Any:
    """Return a copy of a step cache's config that can be sent to workers."""
    check_cache(config)
    if getattr(config, "raw_vision_callback", None):
        raise UnsupportedError(f"raw_vision_callback cannot be sent to workers; {_REMEDY}.")
    sent = copy.copy(config)
    vars(sent).update({name: _Answer() for name in _callbacks(config)})
    return sent


class CacheStep(NamedTuple):
    """What one forward needs for its cache."""

    context: Context | None
    answers: dict[str, Any]

    @classmethod
    def of(cls, config: Any, context: Context | None) -> "CacheStep":
        answers = {
            name: callback() if name == "current_timestep_callback" else callback(_AbsentLayer())
            for name, callback in _callbacks(config).items()
        }
        return cls(context, answers)

    @contextmanager
    def applied(self, model: Any) -> Iterator[None]:
        for name, value in self.answers.items():
            getattr(cache_config_of(model), name).value = value
        with model.cache_context(self.context[0], **self.context[1]) if self.context else nullcontext():
            yield


def _callbacks(config: Any) -> dict[str, Any]:
    return {name: x for name, x in vars(config).items() if callable(x)}
