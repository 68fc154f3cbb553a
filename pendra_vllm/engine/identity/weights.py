"""Names one worker's weights: by their files, hashed as they load. For the model's thread."""

import contextlib
import os
import weakref
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
from vllm.config import LoadConfig, ModelConfig, VllmConfig

from ...faults import Contained
from ...ipc.home import Home
from ...rules.keys import digest_of
from .checksum import Fingerprinter, checksum
from .digests import Stamp, digest_files, in_background
from .traits import Traits

RANKS_TIMEOUT = timedelta(seconds=120)
# Beside the weights, these decide how they are read or what they are fed.
_COMPANIONS = ("*.py", "*process*config.json", "*quant*.json")
# Loaders that read a local folder or file by themselves.
_FOLDER_FORMATS = "bitsandbytes gguf runai_streamer runai_streamer_sharded sharded_state".split()


def _stamps(folder: str | Path, files: list[str]) -> list[Stamp]:
    companions = {str(file) for pattern in _COMPANIONS for file in Path(folder).glob(pattern)}
    return list(map(Stamp.of, [*sorted(files), *sorted(companions)]))


def _sources(config: VllmConfig) -> list[tuple[LoadConfig, ModelConfig]]:
    sources = [(config.load_config, config.model_config)]
    if (spec := config.speculative_config) and spec.draft_model_config:
        sources.append((spec.draft_load_config or config.load_config, spec.draft_model_config))
    return sources


def _of_all_ranks(own: str) -> list[str]:
    """A block depends on ranks that don't report to our scheduler, such as other engines' experts.

    Through torch's store, since a collective would hang if one rank stayed away.
    """
    store = torch.distributed.distributed_c10d._get_default_store()
    keys = [f"pendra-weights-{rank}" for rank in range(torch.distributed.get_world_size())]
    store.set(keys[torch.distributed.get_rank()], own)
    if not own:
        return [own]
    store.wait(keys, RANKS_TIMEOUT)
    return [store.get(key).decode() for key in keys]


def live_fingerprint(worker: Any) -> str | None:
    """What the scheduler has each worker run."""
    weights: LoadedWeights = worker.pendra_weights
    return weights.fingerprint(worker.vllm_config)


class LoadedWeights:
    def __init__(self, worker: Any = None) -> None:
        self._worker = weakref.ref(worker) if worker else lambda: None
        self._files: list[Stamp] = []
        self._downloads: set[str] = set()  # Hub ids whose files are among them.
        self._error: Exception | None = None
        self._name: str | None = None  # By the checksum. Empty if that failed.
        self._fingerprinter = Fingerprinter()

    def note_files(self, folder: str, files: list[str]) -> None:
        def hash_ahead() -> None:
            with contextlib.suppress(Exception):  # Whoever needs the digest meets the error again.
                digest_files(stamps, Home.from_environ())

        try:
            stamps = [stamp for stamp in _stamps(folder, files) if stamp not in self._files]
        except Exception as error:
            self._error = error
        else:
            self._files += stamps
            in_background(hash_ahead)

    def note_download(self, source: str, files: list[str]) -> None:
        """A local folder is named by all of its files, and a bucket has none that we can read."""
        if files and not os.path.exists(source) and all(map(os.path.isfile, files)):
            self.note_files(os.path.dirname(min(files, key=len)), files)
            self._downloads.add(source)

    def loaded_files(self, config: VllmConfig, traits: Traits) -> list[Stamp]:
        """Call after loading. Empty if a loader left none. Raises if they have changed."""
        from vllm.model_executor.model_loader import DefaultModelLoader

        if self._error:
            raise self._error
        stamps = list(self._files)
        for load, model in _sources(config):
            if (name := model.model_weights or model.model) in self._downloads and (
                load.load_format in _FOLDER_FORMATS
            ):
                continue
            if load.load_format in _FOLDER_FORMATS and (source := Path(name)).exists():
                files = source.iterdir() if source.is_dir() else [source]
                found = [Stamp.of(file) for file in sorted(files) if file.is_file()]
                if any(stamp.ctime_ns / 1e9 > psutil.Process().create_time() for stamp in found):
                    raise OSError(f"{source} changed while it was loading")
                stamps += found
            elif traits.loader_class(load) is not DefaultModelLoader or not self._files:
                return []
        for stamp in stamps:
            if not stamp.is_current():
                raise OSError(f"{stamp.path} changed while it was loading")
        return stamps

    def _live_models(self, config: VllmConfig) -> list[torch.nn.Module]:
        """This rank's, which must be awake. Raises if they don't show all of their weights."""
        from vllm.distributed import get_pp_group

        offload = config.offload_config
        if offload.offload_backend == "prefetch" or offload.prefetch.offload_group_size:
            raise OSError("offloaded layers take turns in the same memory")
        if config.engram_config:
            raise OSError("Engram tables are kept outside the model")
        if (worker := self._worker()) is None:
            raise OSError("the worker's model can't be found")
        models = [worker.get_model()]
        if any(model is not config.model_config for _, model in _sources(config)):
            if (draft := worker.get_draft_model()) is not None:
                models.append(draft)
            elif get_pp_group().is_last_rank:
                raise OSError("the draft model can't be found")
        return models

    def checksum(self, config: VllmConfig) -> str:
        return checksum(self._live_models(config))

    def fingerprint(self, config: VllmConfig) -> str | None:
        """None if it can't show whether the weights have changed."""
        parallel = config.parallel_config
        # Experts that move by themselves, or that another engine holds.
        if parallel.enable_eplb or (config.model_config.is_moe and parallel.data_parallel_size > 1):
            return None
        with Contained("measure the weights"), contextlib.suppress(OSError):
            if (worker := self._worker()) and not worker.has_incomplete_weight_update():
                return self._fingerprinter.measure(self._live_models(config))
        return None

    def _own_name(self, config: VllmConfig, home: Home) -> str:
        from vllm.transformers_utils.repo_utils import try_get_local_file

        sources = []
        for load, model in _sources(config):
            if load.load_format == "dummy":
                raise OSError("--load-format dummy makes them up")
            file = try_get_local_file(model.model, "config.json", model.revision)
            if not isinstance(file, Path):
                raise OSError(f"{model.model} has no local config.json")
            sources.append((load.load_format, digest_files(_stamps(file.parent, []), home)))
        return digest_of({"checksum": self.checksum(config), "sources": sources})

    def name_by_checksum(self, config: VllmConfig, home: Home) -> str:
        """For weights without files. Every rank must call it. Raises if it can't be sure."""
        parallel = config.parallel_config
        if (
            parallel.enable_elastic_ep
            or parallel.distributed_executor_backend == "external_launcher"
        ):
            raise OSError("they have no local files, and the ranks may come and go")
        if self._name is None:  # Once: vLLM asks again at a wake-up, while they may still sleep.
            self._name = own = ""
            try:
                own = self._own_name(config, home)
            finally:
                names = _of_all_ranks(own)
            self._name = digest_of({"ranks": names}) if all(names) else ""
        if not self._name:
            raise OSError("they have no local files, and a rank has no checksum of them")
        return self._name
