"""Names each LoRA adapter by its content, which vLLM doesn't. The scheduler's thread owns it."""

import contextlib
import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from ...rules.keys import digest_of
from .digests import Stamp, digest_files, in_background
from .namespace_inputs import pick
from .traits import Traits

LOOK_SECONDS = 0.1  # All that the scheduler waits for an adapter's drive.
_OPTIONS = (
    "lora_dtype target_modules enable_embedding_modules enable_tower_connector_lora "
    "enable_mixed_moe_lora_format enable_moe_shared_loras"
)


@dataclass(eq=False)
class Adapter:
    path: str
    folder: Path
    files: list[Stamp]
    digest: str
    identified: bool
    look: threading.Thread | None = None


def _unique() -> str:
    return secrets.token_hex(16)


def _stamps(folder: Path) -> list[Stamp]:
    try:
        return [Stamp.of(file) for file in sorted(folder.glob("adapter_*")) if file.is_file()]
    except OSError:
        return []


class Adapters:
    def __init__(self, config: VllmConfig, traits: Traits) -> None:
        self._options = pick(config.lora_config, traits.known(_OPTIONS))
        self._by_id: dict[int, Adapter] = {}
        self.invalidated: set[str] = set()  # The pool may hold mixed blocks under these digests.

    def _note(self, request: LoRARequest) -> None:
        """Call before the workers are told to load it."""
        known = self._by_id.get(request.lora_int_id)
        if known is not None and not request.load_inplace:
            if known.path != request.lora_path:
                # A worker keeps what it has under this id, until it evicts that and reloads.
                known.path, known.digest, known.identified = request.lora_path, _unique(), False
            return
        folder = Path(get_adapter_absolute_path(request.lora_path))
        files = _stamps(folder)
        if known is not None and known.identified and known.files == files:
            return
        try:
            content = digest_files(files, None) if files else None
        except OSError:
            content = None
        inputs = {"files": content, "options": self._options, "3d": request.is_3d_lora_weight}
        digest = digest_of(inputs)
        identified = content is not None and digest not in self.invalidated
        digest = digest if identified else _unique()
        adapter = Adapter(request.lora_path, folder, files, digest, identified)
        self._by_id[request.lora_int_id] = adapter

    @contextlib.contextmanager
    def load(self, request: LoRARequest) -> Iterator[None]:
        """Around an order to the workers to load it."""
        self._note(request)
        try:
            yield
        except Exception:  # A worker may still hold the old one.
            adapter = self._by_id[request.lora_int_id]
            adapter.digest, adapter.identified = _unique(), False
            raise

    def for_request(self, request: LoRARequest) -> Adapter | None:
        """None while its drive doesn't answer."""
        self._note(request)
        adapter, found = self._by_id[request.lora_int_id], list[list[Stamp]]()
        if adapter.look is None or not adapter.look.is_alive():
            folder = adapter.folder
            if look := in_background(lambda: found.append(_stamps(folder))):
                adapter.look = look
                look.join(LOOK_SECONDS)
        if not found:
            return None
        if (files := found[0]) != adapter.files:
            # A worker holds the old content until it happens to evict and reload it.
            adapter = Adapter(adapter.path, adapter.folder, files, _unique(), identified=False)
            self._by_id[request.lora_int_id] = adapter
        return adapter

    def removed(self, lora_id: int) -> None:
        self._by_id.pop(lora_id, None)

    def is_current(self, lora_id: int, digest: str) -> bool:
        return lora_id in self._by_id and self._by_id[lora_id].digest == digest
