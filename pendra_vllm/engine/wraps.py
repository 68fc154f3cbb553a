"""The one way in which we wrap vLLM at run time. Each use has its patch in `patches/`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

_wrapped: set[tuple[object, str]] = set()


def wrap(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Routes `owner.name` through the decorated function, which gets the original first. Once."""

    def install(wrapper: Callable[..., Any]) -> None:
        if (owner, name) in _wrapped:
            return
        _wrapped.add((owner, name))
        found = inspect.getattr_static(owner, name)
        bound = isinstance(found, staticmethod | classmethod)
        original = found.__func__ if bound else found

        @functools.wraps(original)
        def routed(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, type(found)(routed) if bound else routed)

    return install
