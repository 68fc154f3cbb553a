"""Follows the settings file, on the keeper's loop. One that breaks or vanishes changes nothing."""

import logging
from collections.abc import Callable, Mapping
from functools import partial

from ..rules.settings import SettingsError
from ..tiers.context import Jobs

logger = logging.getLogger(__name__)

STEADY_SECONDS = 0.15
VANISHED = "it is gone or blank, so the last settings hold. `pendra-vllm config set` writes it."
Entries = Mapping[str, str]


class SettingsFile:
    def __init__(
        self,
        read: Callable[[], Entries | None],
        clock: Callable[[], float],
        jobs: Jobs,
        on_change: Callable[[Entries], None],
    ) -> None:
        """`read` gives None for no file. `on_change` gets the entries from before."""
        self._last_read = read()
        self.entries: Entries = self._last_read or {}
        self.problem: str | None = None
        self.reads_begun = self.reads_ended = 0
        self._read_since = clock()
        self._read, self._clock, self._jobs, self._on_change = read, clock, jobs, on_change

    @property
    def has_vanished(self) -> bool:
        return self._last_read is None and bool(self.entries)

    def follow(self, *, at_once: bool = False) -> None:
        """`at_once`: the file is known to be whole."""

        def read() -> Entries | SettingsError | None:
            try:
                return self._read()
            except SettingsError as error:
                return error.with_traceback(None)

        if at_once or self.reads_begun == self.reads_ended:
            self.reads_begun += 1
            self._jobs.run("home", read, partial(self._take, at_once))

    def recall(self, entries: Entries) -> None:
        """What an engine knows of a file that vanished before this keeper began."""
        if self._last_read is None and not self.entries:
            self._change(entries)

    def _take(self, at_once: bool, entries: Entries | Exception | None) -> None:
        self.reads_ended += 1
        now, problem = self._clock(), None
        if isinstance(entries, Exception):
            problem = str(entries)
        else:
            if entries != self._last_read:
                self._last_read, self._read_since = entries, now
            # An editor's save passes through a short file, or none.
            if at_once or now - self._read_since >= STEADY_SECONDS:
                problem = VANISHED if self.has_vanished else None
                self._change(self.entries if entries is None else entries)
        if problem and problem != self.problem:
            logger.warning("The settings file is ignored: %s", problem)
        self.problem = problem

    def _change(self, entries: Entries) -> None:
        if entries != self.entries:
            before, self.entries = self.entries, entries
            self._on_change(before)
