"""vLLM's offloading scheduler, with its walk over a prompt's known hits done in one go."""

from collections.abc import Iterable, Sequence
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import (
    OffloadingConnectorScheduler,
)
from vllm.v1.kv_offload.base import OffloadKey, ReqContext

from .manager import PendraManager


class PendraScheduler(OffloadingConnectorScheduler):
    manager: PendraManager

    def _maximal_prefix_lookup(
        self,
        keys: Iterable[OffloadKey],
        req_context: ReqContext,
        req: Any,
        group_config: Any,
        start_chunk_idx: int,
        *,
        probe: Any,
    ) -> int | None:
        assert isinstance(keys, Sequence)
        hits = self.manager.leading_hits(keys, req_context)
        probe.readable_keys.update(hits)
        rest = super()._maximal_prefix_lookup(
            keys[len(hits) :],
            req_context,
            req,
            group_config,
            start_chunk_idx + len(hits),
            probe=probe,
        )
        probe.num_readable_prefix_chunks += len(hits)
        return None if rest is None else len(hits) + rest
