"""Gets each worker's report to the scheduler on vLLM 0.35 and 0.34, as an engine starts."""

from typing import Any

from vllm.config import ParallelConfig
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.distributed.parallel_state import get_pcp_group

from ..core import children_of
from ..wraps import wrap


def is_twin(parallel: ParallelConfig) -> bool:
    """A rank with the KV of an earlier one, whose report vLLM would replace with this one's."""
    return (
        parallel.prefill_context_parallel_size > 1
        and parallel.decode_context_parallel_size == 1
        and get_pcp_group().rank_in_group > 0
    )


def ask_every_child_034() -> None:
    """Its MultiConnector takes the first report that it gets, and gives that one to all."""

    @wrap(MultiConnector, "get_handshake_metadata")
    def gather(original: Any, self: Any) -> list[Any] | None:
        reports = [child.get_handshake_metadata() for child in children_of(self)]
        return reports if any(report is not None for report in reports) else None

    @wrap(MultiConnector, "set_xfer_handshake_metadata_pp_aware")
    def deal(original: Any, self: Any, metadata: dict[tuple[int, int], Any]) -> None:
        for place, child in enumerate(children_of(self)):
            own = {rank: x[place] for rank, x in metadata.items() if x[place] is not None}
            child.set_xfer_handshake_metadata_pp_aware(own)
