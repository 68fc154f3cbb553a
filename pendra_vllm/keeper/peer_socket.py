"""One client's socket, on the keeper's event loop. Written by hand to carry descriptors."""

import asyncio
import contextlib
import logging
import os
import socket
from collections import deque

from ..ipc import protocol as p
from .cache.peer import Peer
from .service import Service

logger = logging.getLogger(__name__)

MAX_UNSENT_BYTES = 2 * p.MAX_FRAME_BYTES


class PeerSocket:
    def __init__(self, sock: socket.socket, service: Service) -> None:
        self._socket = sock
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._peer = Peer(self._send)
        self._frames = p.FrameReader(p.REQUESTS)
        self._outbox: deque[tuple[bytes, int | None]] = deque()
        self._unsent = 0
        self._hung_up = False
        sock.setblocking(False)
        service.connect(self._peer)
        self._loop.add_reader(sock, self._receive)

    def _receive(self) -> None:
        try:
            data = self._socket.recv(256 * 1024)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._hang_up()
            self._loop.remove_reader(self._socket)
            self._socket.close()
            self._service.disconnect(self._peer)
            self._peer.send = lambda *_: None  # Ends a cycle that only a full collection would.
        elif not self._hung_up:
            try:
                for id, message in self._frames.feed(data):
                    self._service.handle(self._peer, id, message)
            except p.ProtocolError as error:
                logger.warning("Hanging up on a client: %s", error)
                self._hang_up()
        self._service.advance()

    def _hang_up(self) -> None:
        """Its leases stay until it closes too, which it does only once its copies have landed."""
        self._hung_up = True
        self._loop.remove_writer(self._socket)
        for _, fd in self._outbox:
            if fd is not None:
                os.close(fd)
        self._outbox.clear()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _send(self, id: int, message: p.Message, fd: int | None) -> None:
        if self._hung_up:
            return
        frame = p.encode_frame(id, message)
        try:
            # Our own descriptor, since the segment may close before this is sent.
            self._outbox.append((frame, None if fd is None else os.dup(fd)))
        except OSError as error:
            logger.warning("Hanging up on a client: %s", error)
            self._hang_up()
            return
        self._unsent += len(frame)
        if self._unsent > MAX_UNSENT_BYTES:
            self._hang_up()
        elif len(self._outbox) == 1 and not self._flush():
            self._loop.add_writer(self._socket, self._resume)

    def _resume(self) -> None:
        if self._flush():
            self._loop.remove_writer(self._socket)

    def _flush(self) -> bool:
        while self._outbox:
            frame, fd = self._outbox[0]
            try:
                if fd is None:
                    sent = self._socket.send(frame)
                else:
                    sent = socket.send_fds(self._socket, [frame], [fd])
                    os.close(fd)
            except BlockingIOError:
                return False
            except OSError:
                self._hang_up()
                break
            self._unsent -= sent
            self._outbox.popleft()
            if sent < len(frame):
                self._outbox.appendleft((frame[sent:], None))
        return True
