"""Follows the key file. The keeper's loop owns the `Keyring`, and a thread reads for it."""

import logging
import math
import os
import stat
from functools import partial
from pathlib import Path

from .codec import Key
from .context import Context

logger = logging.getLogger(__name__)

LEAST_BYTES, MOST_BYTES = 32, 4096
READ_SECONDS = 1.0
HOW = "`openssl rand -hex 32` makes one"


def read_key(path: Path) -> Key:
    """Text counts without the space around it, which editors and secret stores add or drop."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise OSError("it is no plain file")
            secret = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise OSError(f"The key file {path} can't be read: {error.strerror or error}") from error
    if len(secret) <= MOST_BYTES and (text := secret.removeprefix(b"\xef\xbb\xbf")).isascii():
        secret = text.strip().replace(b"\r\n", b"\n")
    if not LEAST_BYTES <= len(secret) <= MOST_BYTES:
        raise OSError(f"The key file {path} must hold {LEAST_BYTES} to {MOST_BYTES} bytes. {HOW}")
    return Key(secret)


class Keyring:
    def __init__(self, context: Context) -> None:
        self.path: Path | None = None
        self.key: Key | None = None  # It stays if its file vanishes.
        self.problem: str | None = None
        self._clock, self._jobs = context.clock, context.jobs
        self._read_at, self._is_reading = -math.inf, False

    @property
    def is_lacking(self) -> bool:
        """A key is asked for and not at hand, so nothing may be written."""
        return self.path is not None and self.key is None

    @property
    def is_pending(self) -> bool:
        """Its file has yet to be read for the first time."""
        return self.is_lacking and self.problem is None

    def follow(self, path: Path | None) -> None:
        """Call several times a second."""
        if path != self.path:
            self.path, self.key, self.problem, self._read_at = path, None, None, -math.inf
        if path and not self._is_reading and self._clock() - self._read_at >= READ_SECONDS:
            self._read_at, self._is_reading = self._clock(), True
            self._jobs.run("key", partial(read_key, path), partial(self._read, path))

    def _read(self, path: Path, key: Key | OSError) -> None:
        self._is_reading = False
        if path != self.path:
            self.follow(self.path)
        elif isinstance(key, OSError):
            if str(key) != self.problem:
                logger.warning("%s.", key)
            self.problem = str(key)
        else:
            self.key, self.problem = self.key if self.key and self.key.id == key.id else key, None
