"""A home's cache folders on their real drives, and its record of them. It blocks: for threads."""

import contextlib
import json
import os
from pathlib import Path

from .. import host
from ..ipc.home import Home, write_atomically
from ..rules.budgets import Capacity
from ..rules.settings import Settings
from ..tiers.disk.folder import SUBFOLDER, Folder


class HomeDrives:
    def __init__(self, home: Home, will_write: bool) -> None:
        self._home, self._will_write = home, will_write

    def _records(self) -> dict[Path, str]:
        """The mount point of each folder, as it was first opened."""
        found = {}
        for record in sorted(self._home.state.glob("folder-*")):
            with contextlib.suppress(FileNotFoundError, ValueError):
                folder, mount = json.loads(record.read_text())
                found[Path(folder)] = mount
        return found

    def used_folders(self) -> list[Path]:
        """The real path of each that a keeper of this home has opened, and of the default one."""
        default = Path(os.path.realpath(self._home.cache_dirs(Settings())[0]))
        return list(dict.fromkeys([default, *self._records()]))

    def note(self, path: Path) -> None:
        if not (record := self._home.folder_record(path)).exists():
            write_atomically(record, json.dumps([str(path), host.mount_of(path)[0]]))

    def read(self, path: Path) -> Capacity | None:
        return host.read_drive(path)

    def open(self, path: Path, create: bool) -> Folder | None:
        if not (path / SUBFOLDER).is_dir():
            mount = self._records().get(path, "/")
            if not Path(host.mount_of(path)[0]).is_relative_to(mount):
                record = self._home.folder_record(path)
                raise OSError(f"{mount} isn't mounted. If it is gone for good, delete {record}")
            if not create:
                return None
        with contextlib.ExitStack() as stack:
            stack.callback((folder := Folder(path)).close)
            if self._will_write:  # No copy may go where `clear` wouldn't look.
                self.note(path)
            stack.pop_all()
        return folder
