"""What each namespace was made from, as files in the home. It blocks its caller.

They only explain why copies can't be used. No hit depends on one.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ..rules.keys import SlotLayout
from .home import Home, write_atomically

MAX_DESCRIPTIONS = 64
MAX_SHOWN, MAX_VALUE_LENGTH = 3, 40
_DERIVED = ("layout", "shards")  # These mostly follow from those before them.
_LABELS = {"vllm": "vLLM", "cache_dtype": "KV cache dtype"}


class Blocks(msgspec.Struct, frozen=True):
    """How the keys of one KV group are made."""

    group: int
    tokens: int
    hash_tokens: int


class Description(msgspec.Struct):
    inputs: dict[str, Any]
    blocks: Blocks


def _file(home: Home, namespace: str) -> Path:
    return home.state / f"namespace-{re.sub(r'[^0-9a-z]', '', namespace)}.json"


def record(home: Home, namespace: str, description: Description) -> None:
    write_atomically(_file(home, namespace), msgspec.json.encode(description).decode())
    files = sorted(home.state.glob("namespace-*.json"), key=lambda file: file.stat().st_mtime)
    for file in files[:-MAX_DESCRIPTIONS]:
        file.unlink()


def read(home: Home, namespace: str) -> Description | None:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode(_file(home, namespace).read_bytes(), type=Description)
    return None


def _changes(name: str, old: Any, new: Any) -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(key, old.get(key), new.get(key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from _changes(name, *pair)
    else:
        label = _LABELS.get(name, name if name.isupper() else name.replace("_", " "))
        values = ["unset" if value is None else str(value) for value in (old, new)]
        is_short = all(len(value) <= MAX_VALUE_LENGTH for value in values)
        yield f"{label} {values[0]} → {values[1]}" if is_short else f"other {label}"


def what_differs(home: Home, old: SlotLayout, new: SlotLayout) -> str:
    """In words, such as "block size 32 → 64"."""
    changes = ["other weights"] * (old.weights != new.weights)
    before, after = read(home, old.namespace), read(home, new.namespace)
    if before and after:
        names = [name for name in before.inputs | after.inputs if name != "weights"]
        for group in ([name for name in names if name not in _DERIVED], *zip(_DERIVED)):
            pairs = ((name, before.inputs.get(name), after.inputs.get(name)) for name in group)
            if changes := changes + [change for pair in pairs for change in _changes(*pair)]:
                break
    changes = list(dict.fromkeys(changes))
    more = [f"and {len(changes) - MAX_SHOWN} more"] * (len(changes) > MAX_SHOWN)
    return ", ".join(changes[:MAX_SHOWN] + more) or "other flags, or another vLLM"
