"""Why a prompt's tokens were not reused. Pure, so for any thread."""

from enum import IntEnum


class Reason(IntEnum):
    HELD = 0  # No reason yet: a tier has the block, and only the engine knows why it went unused.
    NEW = 1
    DIVERGED = 2
    EVICTED = 3
    EXPIRED = 4
    CLEARED = 5
    NOT_SAVED = 6
    PRIVATE = 7
    INCOMPATIBLE = 8
    DECLINED = 9
    LOAD_FAILED = 10
    UNAVAILABLE = 11
    TRANSFERRED = 12

    @property
    def label(self) -> str:
        return self.name.lower()


MEANINGS = {
    "new": "nobody had sent them, or they are short of a block",
    "diverged": "a short change earlier in the prompt cut them off",
    "evicted": "they left for lack of room",
    "expired": "they went unused for the ttl",
    "cleared": "they were erased",
    "not_saved": "their store was skipped",
    "private": "only a tier that the request may not read had them",
    "incompatible": "they are held under other weights or flags",
    "declined": "they are held, but computing was quicker, or required",
    "load_failed": "their load failed",
    "unavailable": "the cache was off or out of reach",
    "transferred": "they came from a prefill engine",
}
# By the cause of an eviction.
DEPARTURES = {
    **dict.fromkeys(("full", "pressure", "tenant_cap"), Reason.EVICTED),
    **dict.fromkeys(("cleared", "mode", "moved", "invalidated"), Reason.CLEARED),
    "expired": Reason.EXPIRED,
    "damaged": Reason.LOAD_FAILED,
}
