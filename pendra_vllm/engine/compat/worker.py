"""Wraps in a worker, on the model's thread: its start, its loaders, its adapters, its runner."""

import contextlib
import glob
import os
import sys
from typing import Any

from ...ipc.home import Home
from ...transfer.runtime import Runtime
from ..connector.jobs import Step
from ..connector.worker.room import make_room
from ..identity.weights import LoadedWeights
from .core import children_of
from .identity import refuse_non_causal_layers
from .older import worker as older
from .release import since
from .wraps import require, wrap

loading = LoadedWeights()  # The latest worker's. vLLM's loaders don't say whom they load for.
starting = contextlib.ExitStack()  # Until the connector's handshake.


def watch_start(worker: Any) -> None:
    """Call as a worker is built, before its model loads."""
    from vllm.model_executor import model_loader as loaders

    global loading
    loading = worker.pendra_weights = LoadedWeights(worker)
    with contextlib.suppress(OSError):
        starting.enter_context(Home.from_environ().starting())
    require(loaders.ShardedStateLoader, "_render_default_pattern")
    refuse_non_causal_layers(type(worker))

    @wrap(loaders.DefaultModelLoader, "_prepare_weights")
    def record(original: Any, *args: Any, **kwargs: Any) -> Any:
        loading.note_files(*(prepared := original(*args, **kwargs))[:2])
        return prepared

    @wrap(loaders.RunaiModelStreamerLoader, "_prepare_weights")
    def record_streamed(original: Any, self: Any, model_name_or_path: str, *rest: Any) -> Any:
        files = original(self, model_name_or_path, *rest)
        loading.note_download(model_name_or_path, files)
        return files

    @wrap(loaders.ShardedStateLoader, "_prepare_weights")
    def record_shards(original: Any, self: Any, model_name_or_path: str, *rest: Any) -> Any:
        folder = original(self, model_name_or_path, *rest)
        with contextlib.suppress(Exception):  # The checksum names them instead.
            pattern = os.path.join(folder, self._render_default_pattern(self.pattern, part="*"))
            loading.note_download(model_name_or_path, glob.glob(pattern))
        return folder

    if worker.vllm_config.lora_config:
        from vllm.lora.model_manager import LoRAModelManager

        from ..identity.checksum import note_adapter

        @wrap(LoRAModelManager, "activate_adapter")
        def activate(original: Any, self: Any, lora_id: int) -> Any:
            if is_new := original(self, lora_id):
                require(self, "model modules lora_index_to_id")
                note_adapter(self, lora_id)
            return is_new

    # vLLM measures free memory just after this call. Another platform's worker may lack it.
    modules = (sys.modules[kind.__module__] for kind in type(worker).__mro__)
    name = "init_worker_distributed_environment"
    if module := next((module for module in modules if hasattr(module, name)), None):

        @wrap(module, name)
        def make_room_first(original: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
            if vllm_config.kv_transfer_config:
                make_room(vllm_config)
            return original(vllm_config, *args, **kwargs)


def find_runtime() -> Runtime | None:
    if not since("0.36"):
        return older.find_runtime()
    from vllm.v1.kv_offload.cpu.platforms.factory import get_device_runtime

    runtime = get_device_runtime()
    return runtime if runtime.capabilities.cpu_offload else None


def fence_before_zeroing() -> None:
    """Some of vLLM's runners zero reused blocks before they tell a connector of the step."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    def fence_first(
        original: Any, self: Any, scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if (metadata := scheduler_output.kv_connector_metadata) is not None:
            steps = getattr(metadata, "metadata", [metadata])
            for child, step in zip(children_of(get_kv_transfer_group()), steps, strict=True):
                if isinstance(step, Step):
                    child.handle_preemptions(step)
        return original(self, scheduler_output, *args, **kwargs)

    if cpu := sys.modules.get("vllm.v1.worker.cpu.standalone_model_runner"):
        wrap(cpu.StandaloneCPUModelRunner, "update_requests")(fence_first)
    if not since("0.36") and (gpu := sys.modules.get("vllm.v1.worker.gpu.model_runner")):
        wrap(gpu.GPUModelRunner, "execute_model")(fence_first)
