"""The keeper's lock and socket, made again if deleted. It blocks, so it runs in a thread."""

import contextlib
import fcntl
import os
import socket

from ..ipc.home import NO_KEEPER, Home, locked


class AlreadyRunning(OSError):
    pass


class Doorway:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._lock = -1
        self._socket: os.stat_result | None = None

    def mend(self) -> socket.socket | None:
        """Returns a new listener if one was needed. Raises if another keeper has the home."""
        home = self._home
        has_lock = self._lock >= 0 and _is_at(home.lock_file, os.fstat(self._lock))
        has_socket = self._socket is not None and _is_at(home.socket_file, self._socket)
        if has_lock and has_socket:
            return None
        home.create()
        try:
            # One with another host_id has another lock, so only its socket shows that it runs here.
            with locked(home.start_lock):
                if not has_lock:
                    self._take_lock()
                if has_socket:
                    return None
                with contextlib.suppress(*NO_KEEPER), home.connect(timeout=1):
                    raise BlockingIOError
                return self._listen()
        except BlockingIOError:
            raise AlreadyRunning(f"A keeper is already running for {home.path}.") from None

    def _take_lock(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1
        self._lock = os.open(self._home.lock_file, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _listen(self) -> socket.socket:
        home, listener = self._home, socket.socket(socket.AF_UNIX)
        home.socket_file.unlink(missing_ok=True)
        with home.socket_address() as address:
            listener.bind(address)
            os.chmod(address, 0o600)
        listener.listen(256)
        listener.setblocking(False)
        self._socket = home.socket_file.stat()
        return listener

    def close(self) -> None:
        if self._socket is not None and _is_at(self._home.socket_file, self._socket):
            self._home.socket_file.unlink()


def _is_at(path: os.PathLike[str], own: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), own)
    except FileNotFoundError:
        return False
