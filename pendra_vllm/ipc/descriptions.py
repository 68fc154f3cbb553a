"""What each namespace was made from, as files in the home. It blocks its caller.

They only explain why copies can't be used. No hit depends on one.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ..rules.keys import SlotLayout, digest_of
from ..rules.settings import SettingsError
from .home import Home, own_variables, write_atomically

MAX_DESCRIPTIONS = 64
MAX_SHOWN, MAX_VALUE_LENGTH = 3, 40
_DERIVED = ("layout", "shards")  # These mostly follow from those before them.
_NAMELESS = ("vllm", "cache", "parallel", "kernels", "layout")  # These tell of no model.
_HIDDEN = "hidden, since a key is set: "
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


def _concealed(description: Description) -> Description:
    inputs = dict(description.inputs)
    for name, value in inputs.items():
        if value and name not in _NAMELESS and not str(value).startswith(_HIDDEN):
            inputs[name] = _HIDDEN + digest_of({name: value})
    return Description(inputs, description.blocks)


def conceal(home: Home) -> None:
    """Those from before the key, or from an engine that doesn't know of it."""
    for file in home.state.glob("namespace-*.json"):
        found = read(home, file.stem.removeprefix("namespace-"))
        if found and (hidden := _concealed(found)) != found:
            write_atomically(file, msgspec.json.encode(hidden).decode())


def record(home: Home, namespace: str, description: Description) -> None:
    try:
        has_key = home.key_file(home.settings(own_variables())) is not None
    except SettingsError:
        has_key = True
    description = _concealed(description) if has_key else description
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
