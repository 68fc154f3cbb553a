"""A network with only a loopback, and a link that can be slow or cut."""

import contextlib
import ctypes
import os
import queue
import socket
import subprocess
import threading
import time

_libc = ctypes.CDLL(None, use_errno=True)
CLONE_NEWNET = 0x40000000


class Network:
    """For programs that listen on every interface. It is entered by one thread at a time."""

    def __init__(self):
        self._outside = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        if _libc.unshare(CLONE_NEWNET):
            raise PermissionError(ctypes.get_errno(), "no right to make a network namespace")
        self._inside = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        finally:
            self.__exit__()

    def __enter__(self):
        """The threads and processes that this thread starts are inside for good."""
        assert _libc.setns(self._inside, CLONE_NEWNET) == 0

    def __exit__(self, *_):
        assert _libc.setns(self._outside, CLONE_NEWNET) == 0


class Link:
    """Forwards a local port. `delay` is added to each round trip, and `rate` is bytes a second."""

    def __init__(self, port, to_port):
        self.delay, self.rate, self.carried_bytes = 0.0, None, 0
        self._is_cut, self._sockets, self._free_at = False, [], 0.0
        self._listener = socket.create_server(("127.0.0.1", port))
        threading.Thread(target=self._accept, args=(to_port,), daemon=True).start()

    def _accept(self, to_port):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                far = socket.socket()
                if self._is_cut or far.connect_ex(("127.0.0.1", to_port)):
                    near.close(), far.close()
                    continue
                self._sockets += near, far
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    on_the_way = queue.Queue(64)
                    for work, end in ((self._take, source), (self._give, sink)):
                        threading.Thread(target=work, args=(end, on_the_way), daemon=True).start()

    def _take(self, source, on_the_way):
        with contextlib.suppress(OSError):
            while data := source.recv(2**18):
                self.carried_bytes += len(data)
                takes = len(data) / self.rate if self.rate else 0
                self._free_at = max(self._free_at, time.monotonic()) + takes
                on_the_way.put((self._free_at + self.delay / 2, data))
        on_the_way.put(None)

    def _give(self, sink, on_the_way):
        for due, data in iter(on_the_way.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            with contextlib.suppress(OSError):
                sink.sendall(data)
        _hang_up(sink)

    @contextlib.contextmanager
    def cut(self):
        self._is_cut = True
        while self._sockets:
            _hang_up(self._sockets.pop())
        try:
            yield
        finally:
            self._is_cut = False

    def close(self):
        with self.cut():
            _hang_up(self._listener)


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
