"""vLLM's own RAM tier as a policy to replay, through the calls that its scheduler makes."""

import itertools
from collections.abc import Sequence

from vllm.v1.kv_offload.base import (
    CompletedTransfer,
    LookupResult,
    ReqContext,
    StepEndContext,
    StoreTrigger,
    make_offload_key,
)
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager


class Arc:
    def __init__(self, capacity: int) -> None:
        self._manager = CPUOffloadingManager(capacity, cache_policy="arc")
        self._requests = map(str, itertools.count())

    def serve(self, blocks: Sequence[int]) -> int:
        manager, trigger = self._manager, StoreTrigger.ON_COMPUTE
        keys = [make_offload_key(str(block).encode(), 0) for block in blocks]
        positions = {key: end for end, key in enumerate(keys, 1)}
        request = ReqContext(next(self._requests), _offload_key_positions=positions)
        manager.on_new_request(request)
        hits = list(
            itertools.takewhile(lambda k: manager.lookup(k, request) is LookupResult.HIT, keys)
        )
        if hits and manager.commit_hits(hits, request):
            manager.prepare_load(hits, request)
            manager.on_step_end(StepEndContext([CompletedTransfer(hits, request, None)]))
        if (rest := keys[len(hits) :]) and (
            store := manager.prepare_store(rest, request, trigger=trigger)
        ):
            stored = CompletedTransfer(store.keys_to_store, request, trigger)
            manager.on_step_end(StepEndContext([stored]))
        manager.on_request_finished(request)
        return len(hits)
