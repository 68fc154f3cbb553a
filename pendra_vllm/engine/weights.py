"""Where a worker's weights came from. The hashing of files starts as their loading does."""

import contextlib
import glob
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
from vllm.config import LoadConfig, ModelConfig, VllmConfig

from ..keeper.home import Home
from ..rules.keys import digest_of
from ..transfer.faults import Contained
from .digests import Stamp, digest_files, in_background
from .wraps import wrap

RANKS_PATIENCE = timedelta(seconds=120)
# Beside the weights, these decide how they are read or what they are fed.
_COMPANIONS = ("*.py", "*process*config.json", "*quant*.json")
# Loaders that read a local folder or file by themselves.
_FOLDER_FORMATS = {
    "bitsandbytes",
    "gguf",
    "runai_streamer",
    "runai_streamer_sharded",
    "sharded_state",
}


@dataclass
class _Loading:
    worker: Callable[[], Any] = lambda: None
    files: list[Stamp] = field(default_factory=list)
    downloads: set[str] = field(default_factory=set)  # Hub ids whose files are among them.
    error: Exception | None = None
    name: str | None = None  # By the checksum. Empty if that failed.


_loading = _Loading()


def forget_files() -> None:
    """Call as a worker starts: an earlier engine may have lived in this process."""
    global _loading
    _loading = _Loading(_loading.worker)


def _stamps(folder: str | Path, files: list[str]) -> list[Stamp]:
    companions = {str(file) for pattern in _COMPANIONS for file in Path(folder).glob(pattern)}
    return list(map(Stamp.of, [*sorted(files), *sorted(companions)]))


def note_files(folder: str, files: list[str]) -> None:
    def hash_ahead() -> None:
        with contextlib.suppress(Exception):  # Whoever needs the digest meets the error again.
            digest_files(stamps, Home.from_environ())

    try:
        stamps = [stamp for stamp in _stamps(folder, files) if stamp not in _loading.files]
    except Exception as error:
        _loading.error = error
    else:
        _loading.files += stamps
        in_background(hash_ahead)


def _note_download(source: str, find: Callable[[], list[str]]) -> None:
    """A local folder is named by all of its files, and a bucket has none that we can read."""
    with contextlib.suppress(Exception):  # The checksum names them instead.
        if not os.path.exists(source) and all(map(os.path.isfile, files := find())):
            note_files(os.path.dirname(min(files, key=len)), files)
            _loading.downloads.add(source)


def watch_loading(worker: Any) -> None:
    """Call in a worker, before its model loads."""
    from vllm.model_executor import model_loader as loaders

    forget_files()
    _loading.worker = weakref.ref(worker)

    @wrap(loaders.DefaultModelLoader, "_prepare_weights", unless="on_weight_files")
    def record(original: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = original(*args, **kwargs)
        note_files(*prepared[:2])
        return prepared

    @wrap(loaders.RunaiModelStreamerLoader, "_prepare_weights")
    def record_streamed(original: Any, loader: Any, source: str, *args: Any, **kwargs: Any) -> Any:
        files = original(loader, source, *args, **kwargs)
        _note_download(source, lambda: files)
        return files

    @wrap(loaders.ShardedStateLoader, "_prepare_weights")
    def record_shards(original: Any, loader: Any, source: str, *args: Any, **kwargs: Any) -> Any:
        def own_files() -> list[str]:
            pattern = loader._render_default_pattern(loader.pattern, part="*")
            return glob.glob(os.path.join(folder, pattern))

        folder = original(loader, source, *args, **kwargs)
        _note_download(source, own_files)
        return folder


def _sources(config: VllmConfig) -> list[tuple[LoadConfig, ModelConfig]]:
    sources = [(config.load_config, config.model_config)]
    if (spec := config.speculative_config) and spec.draft_model_config:
        sources.append((spec.draft_load_config or config.load_config, spec.draft_model_config))
    return sources


def loaded_files(config: VllmConfig) -> list[Stamp]:
    """Call once the model has loaded. Empty if a loader left none. Raises if they have changed."""
    from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader_cls

    if _loading.error:
        raise _loading.error
    stamps = list(_loading.files)
    for load, model in _sources(config):
        if (name := model.model_weights or model.model) in _loading.downloads and (
            load.load_format in _FOLDER_FORMATS
        ):
            continue
        if load.load_format in _FOLDER_FORMATS and (source := Path(name)).exists():
            files = source.iterdir() if source.is_dir() else [source]
            found = [Stamp.of(file) for file in sorted(files) if file.is_file()]
            if any(stamp.ctime_ns / 1e9 > psutil.Process().create_time() for stamp in found):
                raise OSError(f"{source} changed while it was loading")
            stamps += found
        elif get_model_loader_cls(load) is not DefaultModelLoader or not _loading.files:
            return []
    for stamp in stamps:
        if not stamp.is_current():
            raise OSError(f"{stamp.path} changed while it was loading")
    return stamps


def _live_models(worker: Any, config: VllmConfig) -> list[torch.nn.Module]:
    """This rank's, which must be awake. Raises if they don't show all of their weights."""
    from vllm.distributed import get_pp_group

    offload = config.offload_config
    if offload.offload_backend == "prefetch" or offload.prefetch.offload_group_size:
        raise OSError("offloaded layers take turns in the same memory")
    if config.engram_config:
        raise OSError("Engram tables are kept outside the model")
    if worker is None:
        raise OSError("the worker's model can't be found")
    models = [worker.get_model()]
    if any(model is not config.model_config for _, model in _sources(config)):
        if (draft := worker.get_draft_model()) is not None:
            models.append(draft)
        elif get_pp_group().is_last_rank:
            raise OSError("the draft model can't be found")
    return models


def live_checksum(config: VllmConfig) -> str:
    from .checksum import checksum

    return checksum(_live_models(_loading.worker(), config))


def live_fingerprint(worker: Any) -> str | None:
    """Runs in each worker. None if it can't show whether the weights have changed."""
    from .checksum import fingerprint

    config = worker.vllm_config
    parallel = config.parallel_config
    # Experts that move by themselves, or that another engine holds.
    if parallel.enable_eplb or (config.model_config.is_moe and parallel.data_parallel_size > 1):
        return None
    with Contained("measure the weights"), contextlib.suppress(OSError):
        if not worker.has_incomplete_weight_update():
            return fingerprint(_live_models(worker, config))
    return None


def _own_name(config: VllmConfig, home: Home) -> str:
    from vllm.transformers_utils.repo_utils import try_get_local_file

    sources = []
    for load, model in _sources(config):
        if load.load_format == "dummy":
            raise OSError("--load-format dummy makes them up")
        if not isinstance(
            file := try_get_local_file(model.model, "config.json", model.revision), Path
        ):
            raise OSError(f"{model.model} has no local config.json")
        sources.append((load.load_format, digest_files(_stamps(file.parent, []), home)))
    return digest_of({"checksum": live_checksum(config), "sources": sources})


def _of_all_ranks(own: str) -> list[str]:
    """A block depends on ranks that don't report to our scheduler, such as other engines' experts.

    Through torch's store, since a collective would hang if one rank stayed away.
    """
    store = torch.distributed.distributed_c10d._get_default_store()
    keys = [f"pendra-weights-{rank}" for rank in range(torch.distributed.get_world_size())]
    store.set(keys[torch.distributed.get_rank()], own)
    if not own:
        return [own]
    store.wait(keys, RANKS_PATIENCE)
    return [store.get(key).decode() for key in keys]


def name_by_checksum(config: VllmConfig, home: Home) -> str:
    """For weights without files. Every rank must call it. Raises if it can't be sure."""
    parallel = config.parallel_config
    if parallel.enable_elastic_ep or parallel.distributed_executor_backend == "external_launcher":
        raise OSError("they have no local files, and the ranks may come and go")
    if _loading.name is None:  # Once: vLLM asks again at a wake-up, while they may still sleep.
        _loading.name = own = ""
        try:
            own = _own_name(config, home)
        finally:
            names = _of_all_ranks(own)
        _loading.name = digest_of({"ranks": names}) if all(names) else ""
    if not _loading.name:
        raise OSError("they have no local files, and a rank has no checksum of them")
    return _loading.name
