"""Wraps vLLM's functions and checks its private names, in whichever thread starts a process.

All that we rely on is checked before the first request. A mismatch refuses the start.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import vllm

_PLAIN = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
_IMPLIED = "self", "cls", "_ray_trace_ctx"  # Ray adds the last to all that an actor inherits.


class Mismatch(ValueError):
    def __init__(self, owner: object, name: str, how: str = "is missing") -> None:
        super().__init__(
            f"pendra-vllm can't run on this build of vLLM {vllm.__version__}: "
            f"{getattr(owner, '__name__', type(owner).__name__)}.{name} {how}. "
            "Install a stock vLLM, or leave the pendra connector out."
        )


def unsupported(what: str, until: str) -> ValueError:
    """For a set-up that can't be made safe on this release. `until` is the first where it is."""
    return ValueError(
        f"On vLLM {vllm.__version__}, pendra-vllm can't take {what}. "
        f"Upgrade to vLLM {until} or later, or leave the pendra connector out."
    )


def require(owner: object, names: str) -> None:
    for name in names.split():
        if not hasattr(owner, name):
            raise Mismatch(owner, name)


def _require_parameters(owner: object, name: str, theirs: Any, ours: Any, skip: int) -> None:
    """Ours, past the first `skip`, must be theirs, or their start if ours takes more unnamed."""
    every = list(inspect.signature(ours).parameters.values())[skip:]
    named = [parameter.name for parameter in every if parameter.kind in _PLAIN]
    given = inspect.signature(theirs).parameters
    found, named = ([x for x in names if x not in _IMPLIED] for names in (given, named))
    if found and all(given[name].kind not in _PLAIN for name in found):
        return  # Another plugin's wrap, which passes all on.
    if named != (found if all(x.kind in _PLAIN for x in every) else found[: len(named)]):
        raise Mismatch(owner, name, f"takes ({', '.join(found)})")


def require_overridden(kind: type, names: str) -> None:
    """If vLLM renamed one of these, ours would silently never be called."""
    parent = next(x for x in kind.__mro__[1:] if not x.__module__.startswith("pendra_vllm."))
    require(parent, names)
    for name in names.split():
        _require_parameters(parent, name, getattr(parent, name), getattr(kind, name), 0)


def _reach_ray_actors(owner: Any, name: str, original: object, routed: object) -> None:
    """Ray gives an actor's class a shim for each method, which still holds the original."""
    for kind in owner.__subclasses__():
        if hasattr(kind, "__ray_actor_class__"):
            for cell in getattr(vars(kind).get(name), "__closure__", None) or ():
                if cell.cell_contents is original:
                    cell.cell_contents = routed
        _reach_ray_actors(kind, name, original, routed)


def wrap(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Routes `owner.name` through the decorated function, which gets the original first. Once."""

    def install(wrapper: Callable[..., Any]) -> None:
        require(owner, name)
        found = (inspect.getattr_static if isinstance(owner, type) else getattr)(owner, name)
        is_bound = isinstance(found, staticmethod | classmethod)
        if hasattr(original := found.__func__ if is_bound else found, "is_pendras"):
            return
        _require_parameters(owner, name, original, wrapper, 1)

        @functools.wraps(original)
        def routed(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        vars(routed)["is_pendras"] = True
        setattr(owner, name, type(found)(routed) if is_bound else routed)
        if isinstance(owner, type):
            _reach_ray_actors(owner, name, original, routed)

    return install
