"""Keeps private requests out of the KV events of vLLM's own pool, which carry token ids.

Their hashes are left out too, since a subscriber could test guesses against them. The
scheduler's thread owns it.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Protocol

from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVCacheEvent
from vllm.v1.core.kv_cache_utils import ExternalBlockHash
from vllm.v1.request import Request

from ...rules.privacy import Reach

ID_BYTES = 8


class Filtered(Protocol):
    request: Request

    @property
    def reach(self) -> Reach: ...
    @property
    def may_be_announced(self) -> bool: ...


def id_of(block_hash: ExternalBlockHash) -> bytes:
    """The part of a hash that an event holds in either of its forms."""
    return block_hash.to_bytes(ID_BYTES) if isinstance(block_hash, int) else block_hash[-ID_BYTES:]


class PrivacyFilter:
    """A `BlockStored` passes only if a public request has its tokens; a removal, unless hidden."""

    def __init__(self) -> None:
        self._requests: dict[Filtered, list[bytes]] = {}  # With the ids counted for each.
        self._public: Counter[bytes] = Counter()
        self._hidden: Counter[bytes] = Counter()

    def admit(self, state: Filtered) -> None:
        self._requests[state], request = [], state.request
        if state.reach <= Reach.PRIVATE:  # Its hits are no new blocks, to be counted as hidden.
            request.kv_cache_report_mode = "incremental"
        elif self._hidden and not self._hidden.keys().isdisjoint(map(id_of, request.block_hashes)):
            request.kv_cache_report_mode = "full"  # So that the blocks it hits are shown now.

    def apply(self, events: Iterable[KVCacheEvent]) -> Iterator[KVCacheEvent]:
        for state, counted in self._requests.items():
            if len(counted) < len(hashes := state.request.block_hashes) and state.may_be_announced:
                counted += (new := list(map(id_of, hashes[len(counted) :])))
                self._public.update(new)
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self._hidden.clear()
            elif isinstance(event, BlockRemoved):
                event.block_hashes = [h for h in event.block_hashes if not self._was_hidden(h)]
                if not event.block_hashes:
                    continue
            elif isinstance(event, BlockStored):
                ids = list(map(id_of, event.block_hashes))
                if not ids or ids[-1] not in self._public:
                    self._hidden.update(ids)
                    continue
                # Where a group leaves blocks out, the tokens may run past the last hash.
                if len(event.token_ids) > len(ids) * event.block_size and not self._is_public(
                    event
                ):
                    event.token_ids = []
                owners = (x.request for x, counted in self._requests.items() if ids[-1] in counted)
                if event.session_id and all(x.session_id != event.session_id for x in owners):
                    event.session_id = None  # A private request made the same blocks first.
                for id in ids:
                    self._hidden.pop(id, None)
            yield event
        for state in [t for t in self._requests if t.request.is_finished()]:
            for id in self._requests.pop(state):
                _count_down(self._public, id)

    def _is_public(self, event: BlockStored) -> bool:
        """Whether a public request has all of the event's tokens."""
        last, tokens = id_of(event.block_hashes[-1]), array("i", event.token_ids).tobytes()
        owners = (t.request for t, counted in self._requests.items() if last in counted)
        return any(tokens in array("i", request.all_token_ids[:]).tobytes() for request in owners)

    def _was_hidden(self, block_hash: ExternalBlockHash) -> bool:
        if hidden := (id := id_of(block_hash)) in self._hidden:
            _count_down(self._hidden, id)
        return hidden


def _count_down(counts: Counter[bytes], id: bytes) -> None:
    counts[id] -= 1
    if not counts[id]:
        del counts[id]
