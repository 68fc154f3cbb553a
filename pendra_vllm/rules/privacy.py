"""Where blocks may go, and what the settings allow an engine. Pure, so for any thread."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from .settings import DEFINITIONS, MODES, Mode, resolve


class Reach(IntEnum):
    """How far blocks may go.

    A request's reach only falls. A block's only rises: a public request with the very same tokens
    makes it public, whoever computed it.
    """

    NOWHERE = 0  # Erased, or its weights have changed: it neither loads nor stores.
    PRIVATE = 1  # RAM, and no KV event. Marked, or not known to be public.
    RAM = 2  # Public, but the mode or its keys rule the disk out.
    ANY = 3  # Only such a request may save, read or refresh what is below RAM.


class Policy(NamedTuple):
    """What the settings allow one engine."""

    mode: Mode
    reach: Reach


def policy_for(
    engine_variables: Mapping[str, str],
    keeper_variables: Mapping[str, str],
    file: Mapping[str, str],
) -> Policy:
    """`keeper_variables` are those of `pendra-vllm keeper`. They bind all; the stricter wins."""
    engine, keeper = resolve(engine_variables, file), resolve(keeper_variables, file)

    def keeper_sets(*keys: str) -> bool:
        return any(DEFINITIONS[key].variable in keeper_variables for key in keys)

    modes = [engine.mode, keeper.mode] if keeper_sets("mode", "ownership") else [engine.mode]
    mode = min(modes, key=MODES.index)
    if engine.private == "all" or (keeper_sets("private") and keeper.private == "all"):
        return Policy(mode, Reach.PRIVATE)
    return Policy(mode, Reach.ANY if mode == "memory+nvme" else Reach.RAM)
