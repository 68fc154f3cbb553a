"""Who may use which tier: ownership and modes."""

from collections.abc import Mapping
from dataclasses import dataclass

from .settings import DEFINITIONS, MODES, Mode, resolve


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
