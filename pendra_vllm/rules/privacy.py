"""Who may use which tier: ownership, modes and the private markers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from .settings import DEFINITIONS, MODES, Mode, resolve

MARKER = "pendra_private"
SALT_PREFIX = "pendra-private"
_MAX_DEPTH = 64  # Past any schema of a tool or a reply.


@dataclass(frozen=True)
class Policy:
    """What binds one engine's copies."""

    mode: Mode
    all_private: bool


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
    all_private = engine.private == "all" or (keeper_sets("private") and keeper.private == "all")
    return Policy(min(modes, key=MODES.index), all_private)


def may_use_disk(policy: Policy, private_request: bool) -> bool:
    """The one decision: whether a request may save, read or refresh disk copies."""
    return policy.mode == "memory+nvme" and not policy.all_private and not private_request


def _letters(name: object) -> str:
    return re.sub(r"[^a-z]", "", name[:64].lower()) if isinstance(name, str) else ""


def salt_is_private(salt: object) -> bool:
    return _letters(salt).startswith(_letters(SALT_PREFIX))


def carries_marker(fields: object, depth: int = 0) -> bool:
    """Whether a marker stands in these nested objects, in its right place or not."""
    if isinstance(fields, list) and fields and isinstance(fields[0], dict):  # Not token lists.
        return any(carries_marker(item, depth + 1) for item in fields)
    if not isinstance(fields, dict):
        return False
    if depth > _MAX_DEPTH:
        return True  # Too deep to search, so it can't be called public.
    for name, value in fields.items():
        letters = _letters(name)
        if letters == "pendraprivate" and value is not False:
            return True
        if (letters == "cachesalt" and salt_is_private(value)) or carries_marker(value, depth + 1):
            return True
    return False
