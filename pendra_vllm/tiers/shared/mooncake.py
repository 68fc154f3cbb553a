"""Mooncake Store, through a process of its own.

Its client holds the GIL for over a minute while it looks for a master, and its calls take no
timeout. So it runs in `mooncake_client.py`, which is killed when it is late.

It takes no expiry either. So a name ends in the time by which its object must be gone, in steps of
half the ttl. A reader tries both that are still to come, and any keeper removes the past ones.
"""

import contextlib
import math
import mmap
import os
import queue
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from ...rules.addresses import Address
from ...rules.units import MIB
from .backend import CONTROL_SECONDS, DATA_SECONDS, PREFIX, Fill, Refused, Take

CHANNELS, CHANNEL_BYTES = 12, 64 * MIB  # Pages are taken only as they are used.
START_SECONDS, ERASE_SECONDS = 10.0, 120.0
NOT_FOUND, NOT_READY, NO_ROOM, TOO_SMALL = -704, -703, -200, -600  # Mooncake's `ErrorCode`.
DIGITS = 12


def ends(ttl: float, now: float) -> list[str]:
    """The later one is for writing."""
    step = math.ceil(min(ttl, 1e9) / 2)
    return [f"{(int(now) // step + ahead) * step:0{DIGITS}}" for ahead in (2, 1)]


def up_to(number: int) -> str:
    """A pattern for the numbers of `DIGITS` digits that are no greater."""
    text = f"{number + 1:0{DIGITS}}"
    lower = [(at, int(digit) - 1) for at, digit in enumerate(text) if digit != "0"]
    return "|".join(f"{text[:at]}[0-{most}][0-9]{{{DIGITS - at - 1}}}" for at, most in lower)


class _Process:
    def __init__(self, address: Address) -> None:
        os.ftruncate(fd := os.memfd_create("pendra-mooncake"), CHANNELS * CHANNEL_BYTES)
        (memory := mmap.mmap(fd, 0)).madvise(mmap.MADV_DONTDUMP)
        pairs = [socket.socketpair() for _ in range(CHANNELS)]
        fds = [fd, *(theirs.detach() for _, theirs in pairs)]
        command = [sys.executable, "-P", "-m", f"{__package__}.mooncake_client", address.url]
        try:
            self.child = subprocess.Popen([*command, *map(str, fds)], pass_fds=fds)
        finally:
            for each in fds:
                os.close(each)
        self.idle = queue.LifoQueue[tuple[Connection, memoryview]]()
        for number, (ours, _) in enumerate(pairs):
            room = memoryview(memory)[number * CHANNEL_BYTES :][:CHANNEL_BYTES]
            self.idle.put((Connection(ours.detach()), room))

    def call(self, channel: Connection, seconds: float, *message: object) -> Any:
        try:
            channel.send_bytes(msgspec.msgpack.encode(message))
            if not channel.poll(seconds):
                raise TimeoutError("it doesn't answer")
            return msgspec.msgpack.decode(channel.recv_bytes())
        except (OSError, EOFError) as error:
            self.close()
            raise (
                error if isinstance(error, TimeoutError) else OSError("its client ended")
            ) from None

    def close(self) -> None:
        self.child.kill()
        self.child.wait()


def _check(codes: Sequence[int], allowed: Sequence[int] = ()) -> None:
    if failed := next((code for code in codes if code < 0 and code not in allowed), None):
        raise Refused("it is full") if failed == NO_ROOM else OSError(f"Mooncake's error {failed}")


class Mooncake:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._process: _Process | None = None
        self._expired_up_to = self._next_end = ""

    @contextlib.contextmanager
    def _channel(self) -> Iterator[tuple[_Process, Connection, memoryview]]:
        if (process := self._process) is None:
            raise OSError("it isn't connected")
        channel = process.idle.get()
        try:
            yield process, *channel
        finally:
            process.idle.put(channel)

    def _call(self, seconds: float, *message: object) -> Any:
        with self._channel() as (process, channel, _):
            return process.call(channel, seconds, *message)

    def connect(self) -> None:
        self.close()
        parts = self._address.parts
        socket.create_connection((parts.hostname, parts.port or 0), CONTROL_SECONDS).close()
        self._process = _Process(self._address)
        _check(self._call(START_SECONDS, "batch_is_exist", [PREFIX]))

    def ping(self, ttl: float) -> None:
        _check(self._call(CONTROL_SECONDS, "batch_is_exist", [PREFIX]))
        self._next_end = ends(ttl, time.time())[1]

    def find(self, names: Sequence[str], ttl: float) -> list[str | None]:
        suffixes = ends(ttl, time.time())
        full = [f"{name}:{end}" for name in names for end in suffixes]
        _check(flags := self._call(CONTROL_SECONDS, "batch_is_exist", full))
        there = [name if flag else None for name, flag in zip(full, flags, strict=True)]
        return [later or sooner for later, sooner in zip(there[::2], there[1::2], strict=True)]

    def _batches(self, count: int, most_bytes: int) -> Iterator[range]:
        if not (step := CHANNEL_BYTES // most_bytes):
            raise Refused(f"a block of over {CHANNEL_BYTES // MIB} MiB is too large for it")
        return (range(first, min(first + step, count)) for first in range(0, count, step))

    def get(self, found: Sequence[str], most_bytes: int, take: Take, ttl: float) -> None:
        for places in self._batches(len(found), most_bytes):
            with self._channel() as (process, channel, room):
                names = found[places.start : places.stop]
                order = "batch_get_into", names, most_bytes, [most_bytes] * len(names)
                sizes = process.call(channel, DATA_SECONDS, *order)
                _check(sizes, (NOT_FOUND, NOT_READY, TOO_SMALL))
                for at, size in enumerate(sizes):
                    is_there = size >= 0 or size == TOO_SMALL
                    take(places[at], room[at * most_bytes :][: max(size, 0)] if is_there else None)

    def put(self, names: Sequence[str], most_bytes: int, fill: Fill, ttl: float) -> None:
        end = ends(ttl, time.time())[0]
        for places in self._batches(len(names), most_bytes):
            with self._channel() as (process, channel, room):
                rooms = (room[at * most_bytes :][:most_bytes] for at in range(len(places)))
                sizes, full = list(map(fill, places, rooms)), [f"{names[x]}:{end}" for x in places]
                _check(
                    process.call(channel, DATA_SECONDS, "batch_put_from", full, most_bytes, sizes)
                )

    def remove(self, found: Sequence[str]) -> None:
        _check(self._call(CONTROL_SECONDS, "batch_remove", found, True), (NOT_FOUND,))

    def _remove_all(self, pattern: str) -> int:
        _check([count := self._call(ERASE_SECONDS, "remove_by_regex", pattern, True)])
        return int(count)

    def erase(self, parts: Sequence[str | None]) -> int:
        return self._remove_all(f"^{':'.join(part or '[^:]*' for part in parts)}:.*$")

    def expire(self) -> None:
        """Once in each step, since the master goes through all of its names."""
        if (end := self._next_end) != self._expired_up_to:
            self._remove_all(f"^{PREFIX}:.*:({up_to(int(time.time()))})$")
            self._expired_up_to = end

    def close(self) -> None:
        if self._process:
            self._process.close()
