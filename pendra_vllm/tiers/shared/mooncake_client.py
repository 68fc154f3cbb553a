"""Runs Mooncake's client for a keeper, with a thread and a buffer for each channel.

Its arguments are the address, the descriptor of the buffers, and those of the channels.
"""

import ctypes
import mmap
import os
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

START_SECONDS = 8
_TRANSFERS = ("batch_get_into", "batch_put_from")


def _connect(url: str) -> Any:
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    os.environ.setdefault("GLOG_minloglevel", "3")  # Or each miss is a line in the keeper's log.
    from mooncake.store import MooncakeDistributedStore

    option = dict(parse_qsl((parts := urlsplit(url)).query)).get
    with socket.create_connection((parts.hostname, parts.port or 0)) as probe:
        own_address = probe.getsockname()[0]
    names = option("hostname", own_address), option("metadata", "P2PHANDSHAKE")
    link = option("protocol", "tcp"), option("devices", ""), parts.netloc
    # It gives the store no memory, since that would leave with this keeper.
    if (store := MooncakeDistributedStore()).setup(*names, 0, 0, *link):
        sys.exit("Mooncake's client can't be set up.")
    return store


def _serve(store: Any, channel: Connection, buffer: int) -> None:
    try:
        while True:
            method, *args = msgspec.msgpack.decode(channel.recv_bytes())
            if method in _TRANSFERS:  # The keeper sends the stride, in place of the addresses.
                args[1] = [buffer + at * args[1] for at in range(len(args[0]))]
            channel.send_bytes(msgspec.msgpack.encode(getattr(store, method)(*args)))
    finally:
        os._exit(0)  # The keeper has gone. The client's own clean-up could wait for the master.


def main(url: str, memory_fd: int, *channel_fds: int) -> None:
    signal.alarm(START_SECONDS)  # It ends this process, whoever holds the GIL.
    store, memory = _connect(url), mmap.mmap(memory_fd, 0)
    memory.madvise(mmap.MADV_DONTDUMP)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    if store.register_buffer(start, len(memory)):
        sys.exit("Mooncake's client can't register its buffers.")
    signal.alarm(0)
    for number, fd in enumerate(channel_fds):
        buffer = start + number * len(memory) // len(channel_fds)
        threading.Thread(target=_serve, args=(store, Connection(fd), buffer)).start()
    threading.Event().wait()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
