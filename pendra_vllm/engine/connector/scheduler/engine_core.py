"""vLLM's engine core, as far as the scheduler's side uses it. For any of that side's threads."""

import contextlib
import weakref
from typing import Any

from vllm.distributed.kv_events import KVEventBatch
from vllm.v1.engine import EngineCoreRequestType


class Core:
    def __init__(self, core: Any) -> None:
        self._core = weakref.proxy(core)  # It owns us, and the GPU's memory.

    def own_model(self) -> Any:
        """The model, if it lives in this process."""
        worker = getattr(self._core.model_executor, "driver_worker", None)
        return worker.get_model() if worker is not None else None

    def is_in_callers_hands(self) -> bool:
        """Whether the caller's own code runs between our steps, beside the model."""
        return self.own_model() is not None and not hasattr(self._core, "input_queue")

    def weights_are_away(self) -> bool:
        with contextlib.suppress(ReferenceError):  # A caller may keep only the model.
            return "weights" in self._core.model_executor.sleeping_tags
        return True

    def call_workers(self, function: Any, *args: Any) -> list[Any]:
        return list(self._core.model_executor.collective_rpc(function, args=args))

    def hit_counts(self) -> Any:
        return self._core.scheduler.connector_prefix_cache_stats

    def publish(self, batch: KVEventBatch) -> None:
        with contextlib.suppress(RuntimeError, ReferenceError):  # The engine is stopping.
            self._core.scheduler.kv_event_publisher.publish(batch)

    def wake(self) -> None:
        """An idle engine takes no step by itself."""
        with contextlib.suppress(AttributeError, ReferenceError):  # Its caller takes the steps.
            self._core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))
