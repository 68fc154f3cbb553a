"""Encrypts a folder's plain files, one at a time between its traffic. The keeper's loop owns it."""

import contextlib
import math
from functools import partial

from msgspec.structs import replace

from ..codec import Scratch
from ..context import Context
from .folder import Run
from .index import FolderIndex, footprint
from .reader import Reader
from .runfile import file_size
from .writer import PAUSE_AFTER_ERROR_SECONDS, Writer


class Encrypter:
    def __init__(self, context: Context, reader: Reader, writer: Writer) -> None:
        self._reader, self._writer = reader, writer
        self._clock, self._jobs = context.clock, context.jobs
        self._paused_until = -math.inf

    def is_due(self, index: FolderIndex) -> bool:
        if not (index.plain and index.folder.key) or self._clock() < self._paused_until:
            return False
        return not (index.busy or self._reader.is_busy or self._writer.writing)

    def start(self, index: FolderIndex, has_cap: bool) -> None:
        """An earlier cache folder has no cap, and grows by one file for a moment."""
        run = next(reversed(index.plain))
        size = file_size(run.layout, run.salt, run.keys, encoded=True)
        if self._writer.budget.allowance(self._clock()) < size:
            self._put_off(index, run)
        elif has_cap and index.room < footprint(size):
            if not (index.shrink(footprint(size)) or index.busy):
                self._put_off(index, run)
        else:
            self._writer.budget.spend(size)
            planned, index.encrypting = replace(run, name=index.begin_file(size), size=size), True
            work = partial(_encrypt, index, run, planned)
            self._jobs.run("write", work, partial(self._ended, index, run, planned))

    def _put_off(self, index: FolderIndex, run: Run) -> None:
        """The others go first, so that one bad file holds none up."""
        self._paused_until = self._clock() + PAUSE_AFTER_ERROR_SECONDS
        if run in index.plain:
            index.plain = {run: None} | index.plain

    def _ended(
        self, index: FolderIndex, run: Run, planned: Run, result: Run | OSError | tuple[OSError]
    ) -> None:
        index.encrypting, new = False, None
        if isinstance(result, tuple):
            self._writer.budget.spend(-planned.size)
            index.read_failed(run, result[0])
        else:
            new = self._writer.account(planned, result)
        if new and index.can_move(run) and not self._reader.is_reading(run):
            index.move(run, new)
        elif run in index:
            self._put_off(index, run)
        index.end_file(planned, new, keep=False)


def _encrypt(index: FolderIndex, run: Run, planned: Run) -> Run | tuple[OSError]:
    """In a thread. An error of the read is returned, and one of the write raised."""
    folder, shards = index.folder, []
    try:
        for shard, size in enumerate(run.layout.slot_bytes):
            memory = Scratch().take(size * len(run.keys))
            shards.append([memory[at : at + size] for at in range(0, len(memory), size)])
            folder.read(run, shard, 0, shards[-1])
    except OSError as error:
        return (error.with_traceback(None),)
    new = folder.write(planned, shards)
    with contextlib.suppress(OSError):  # So that a crash just now doesn't renew it.
        folder.stamp([new], index.wall_ahead)
    return new
