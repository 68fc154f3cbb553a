"""vLLM's standalone CPU runner zeroes reused blocks before it tells a connector of the step."""

import sys
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group

from .jobs import Step
from .wraps import wrap


def fence_before_zeroing() -> None:
    """Call in a worker, once its model runner is built."""
    module = sys.modules.get("vllm.v1.worker.cpu.standalone_model_runner")
    if module is None or hasattr(module.KVConnector, "handle_preemptions"):
        return

    @wrap(module.StandaloneCPUModelRunner, "update_requests")
    def fence_first(original: Any, runner: Any, scheduler_output: Any) -> Any:
        if (metadata := scheduler_output.kv_connector_metadata) is not None:
            group = get_kv_transfer_group()  # Ours, or a MultiConnector over it.
            children = getattr(group, "_connectors", [group])
            for child, step in zip(
                children, getattr(metadata, "metadata", [metadata]), strict=True
            ):
                if isinstance(step, Step):
                    child.handle_preemptions(step)
        return original(runner, scheduler_output)
