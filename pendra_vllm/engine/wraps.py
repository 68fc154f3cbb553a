"""The one way in which we wrap vLLM at run time. Each use has its patch in `patches/`."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

_wrapped: set[tuple[object, str]] = set()


def has_hook(name: str) -> bool:
    """Whether this vLLM has the patch that gives connectors that method."""
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    return hasattr(KVConnectorBase_V1, name)


def wrap(owner: object, name: str, unless: str = "") -> Callable[[Callable[..., Any]], None]:
    """Routes `owner.name` through the decorated function, which gets the original first. Once.

    It steps aside for a vLLM that has the hook named by `unless`.
    """

    def install(wrapper: Callable[..., Any]) -> None:
        if (owner, name) in _wrapped or (unless and has_hook(unless)):
            return
        _wrapped.add((owner, name))
        logging.getLogger("vllm.pendra").debug("Pendra wraps %s.", name)
        found = inspect.getattr_static(owner, name)
        bound = isinstance(found, staticmethod | classmethod)
        original = found.__func__ if bound else found

        @functools.wraps(original)
        def routed(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, type(found)(routed) if bound else routed)

    return install
