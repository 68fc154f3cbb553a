"""Which files a worker's weights came from. Their hashing starts as the loading does."""

import contextlib
import threading
from pathlib import Path
from typing import Any

import psutil
from vllm.config import VllmConfig

from ..keeper.home import Home
from .digests import Stamp, digest_files
from .wraps import wrap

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
_loaded: list[Stamp] = []


def forget_files() -> None:
    """Call as a worker starts: an earlier engine may have lived in this process."""
    _loaded.clear()


def note_files(folder: str, files: list[str]) -> None:
    companions = {str(file) for pattern in _COMPANIONS for file in Path(folder).glob(pattern)}
    stamps = [s for s in map(Stamp.of, [*sorted(files), *sorted(companions)]) if s not in _loaded]
    _loaded.extend(stamps)
    threading.Thread(target=_hash, args=(stamps,), name="pendra-hash", daemon=True).start()


def watch_loading() -> None:
    """Call in a worker, before its model loads."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    forget_files()

    @wrap(DefaultModelLoader, "_prepare_weights", unless="on_weight_files")
    def record(original: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = original(*args, **kwargs)
        note_files(*prepared[:2])
        return prepared


def _hash(stamps: list[Stamp]) -> None:
    with contextlib.suppress(OSError):  # Whoever needs the digest meets the error again.
        digest_files(stamps, Home.from_environ())


def loaded_files(config: VllmConfig) -> list[Stamp]:
    """Call once the model has loaded. Raises OSError, with the reason, if they are unknown."""
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    sources = [(config.load_config, config.model_config)]
    if (spec := config.speculative_config) and spec.draft_model_config:
        sources.append((spec.draft_load_config or config.load_config, spec.draft_model_config))
    stamps = list(_loaded)
    for load, model in sources:
        source = Path(model.model_weights or model.model)
        if load.load_format in _FOLDER_FORMATS and source.exists():
            files = source.iterdir() if source.is_dir() else [source]
            found = [Stamp.of(file) for file in sorted(files) if file.is_file()]
            if any(stamp.ctime_ns / 1e9 > psutil.Process().create_time() for stamp in found):
                raise OSError(f"{source} changed while it was loading")
            stamps += found
        elif type(get_model_loader(load)) is not DefaultModelLoader or not _loaded:
            raise OSError(f"--load-format {load.load_format} has no local files to hash")
    for stamp in stamps:
        if not stamp.is_current():
            raise OSError(f"{stamp.path} changed while it was loading")
    return stamps
