"""Passes on what a request asks to keep: by `pendra_keep`, or by vLLM's `kv_hints`.

The scheduler's thread owns it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.v1.request import Request

from .....ipc import protocol as p
from .....ipc.connection import Answer, Connection
from .....rules.keys import block_keys_of
from .....rules.markers import KEEP, KEPT
from .....rules.units import parse_duration
from ..block_keys import BlockKeys
from .owners import Owner


def _seconds(value: object) -> float | None:
    if isinstance(value, str):
        return parse_duration(value[:100].strip().lower())
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if 0 <= value < 2**63 else None


class Actions(NamedTuple):
    """What `kv_hints` ask of a cache in RAM, by the names of leases."""

    retains: Mapping[str, float]  # For so many seconds.
    releases: Sequence[str] = ()
    invalidations: Sequence[str] = ()
    invalidate_request: bool = False


@dataclass
class Hints:
    """Of one request."""

    retains: dict[str, float] = field(default_factory=dict)  # By name. They begin at its end.
    releases: dict[str, bool] = field(default_factory=dict)  # Whether the copies go too.
    stores_nothing: bool = False
    has_asked: bool = False  # By `KEEP`, which gets an answer.
    seconds: float | None = None
    answer: Answer | None = None
    keys: int = 0

    @classmethod
    def of(cls, request: Request, read: Callable[[Request], Actions]) -> "Hints | None":
        params = request.kv_transfer_params or {}
        if request.kv_hints is None and params.get(KEEP) is None:
            return None
        hints = cls(has_asked=params.get(KEEP) is not None, seconds=_seconds(params.get(KEEP)))
        if request.kv_hints:
            actions = read(request)
            # A prefix, so that no hint can name what a prompt is kept under.
            hints.retains = {f"hint/{name}": ttl for name, ttl in actions.retains.items()}
            hints.releases = {f"hint/{name}": False for name in actions.releases}
            hints.releases |= {f"hint/{name}": True for name in actions.invalidations}
            hints.stores_nothing = actions.invalidate_request and not hints.retains
        return hints

    @property
    def forbids_spills(self) -> bool:
        """What is kept is stored at once."""
        return bool(self.retains or self.seconds or self.stores_nothing)

    def begin(
        self, connection: Connection, request: Request, owner: Owner, block_keys: BlockKeys
    ) -> None:
        for name, drops in self.releases.items():
            connection.notify(p.Unkeep(name, owner.reach, drops))
        if self.seconds is None:
            return
        if keys := block_keys_of(block_keys.keys(request, request.num_prompt_tokens)):
            self.keys, name = len(keys), keys[-1].hex()
            if not self.seconds:
                connection.notify(p.Unkeep(name, owner.reach, drops=False))
                return
            keep = p.Keep(name, keys, owner.reach, owner.salt, self.seconds)
            self.answer = connection.request(keep)[1]

    def end(self, connection: Connection, owner: Owner, keys: list[bytes]) -> None:
        for name, seconds in self.retains.items():
            connection.notify(p.Keep(name, keys, owner.reach, owner.salt, seconds))

    def reply(self, request: Request, block_keys: BlockKeys) -> dict[str, Any] | None:
        """For the response's `kv_transfer_params`."""
        if not self.has_asked:
            return None
        size = max(block_keys.block_tokens.values())
        whole = request.num_prompt_tokens // size * size
        kept = self.answer.result() if self.answer and self.answer.done() else None
        if self.seconds is None:
            return {KEPT: {"problem": f"{KEEP} takes seconds, or a duration such as 24h"}}
        if not (self.seconds and whole):
            kept = p.Kept(0, 0, 0)
        if not isinstance(kept, p.Kept):
            return {KEPT: {"problem": getattr(kept, "reason", "the cache is out of reach")}}
        tiers = {"ram": kept.in_ram, "disk": kept.saved}
        tokens = {tier: whole * keys // (self.keys or 1) for tier, keys in tiers.items()}
        return {KEPT: tokens | {"tokens": whole, "seconds": round(kept.seconds)}}
