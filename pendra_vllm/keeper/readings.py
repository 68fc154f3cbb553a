"""What the keeper reads of its host. It is passed in, so that a simulation can drive it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..rules.budgets import Capacity
from ..tiers.folder import Folder


@dataclass(frozen=True)
class Readings:
    home: Path
    read_memory: Callable[[], Capacity]
    # These may hang, so once the keeper serves, only threads call them.
    read_settings_file: Callable[[], Mapping[str, str] | None]
    read_drive: Callable[[Path], Capacity | None]
    open_folder: Callable[[Path], Folder]
    used_folders: Sequence[Path] = ()  # Their real paths.
