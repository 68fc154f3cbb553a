"""Valkey or Redis, as one server or a cluster. The server expires and evicts by itself."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import valkey
from valkey import exceptions

from ...rules.addresses import Address
from ..codec import Scratch
from .backend import CONTROL_SECONDS, PREFIX, Fill, Refused, Take

_OPTIONS: dict[str, Any] = {
    "socket_timeout": CONTROL_SECONDS,
    "socket_connect_timeout": CONTROL_SECONDS,
}
READ_BYTES = 1 << 20  # At once. The client's 64 KiB takes the GIL too often.
SCAN_NAMES = 1000


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except (
        exceptions.OutOfMemoryError,
        exceptions.ReadOnlyError,
        exceptions.NoPermissionError,
    ) as error:
        raise Refused(str(error).rpartition("caused error: ")[2]) from None
    except exceptions.TimeoutError:
        raise TimeoutError("it doesn't answer") from None
    except Exception as error:  # A reply that makes no sense raises any kind.
        # The text of an error in a pipeline begins with its command, value and all.
        raise OSError(str(error).rpartition("caused error: ")[2][:200] or repr(error)) from None


class Valkey:
    def __init__(self, address: Address) -> None:
        self._url, self._scratch = address.url, Scratch()
        self._client: Any = None

    def connect(self) -> None:
        self.close()  # A cluster's nodes may have changed.
        with _as_os_errors():
            self._client = client = self._new_client()
            if isinstance(client, valkey.ValkeyCluster):
                client.ping(target_nodes=client.PRIMARIES)

    def ping(self, ttl: float) -> None:
        self._run([("EXISTS", PREFIX)])  # Unlike PING, it fails while a cluster is down.

    def _new_client(self) -> Any:
        single: Any = valkey.Valkey.from_url(self._url, socket_read_size=READ_BYTES, **_OPTIONS)
        try:
            single.execute_command("CLUSTER", "SLOTS")  # Many users may not run INFO.
        except exceptions.ResponseError:
            return single
        single.close()
        options = _OPTIONS | {"cluster_error_retry_attempts": 1, "require_full_coverage": True}
        return valkey.ValkeyCluster.from_url(self._url, **options)  # type: ignore[no-untyped-call]

    def _run(self, commands: Sequence[tuple[object, ...]], raises: bool = True) -> list[Any]:
        """In one round trip to each node."""
        with _as_os_errors():
            if (client := self._client) is None:
                raise OSError("it isn't connected")
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            if isinstance(client, valkey.ValkeyCluster):
                # With redirections, each command for a frozen node waits out a timeout of its own.
                replies = pipeline.send_cluster_commands(pipeline.command_stack, False, False)
            else:
                replies = pipeline.execute(raise_on_error=False)
            for reply in replies:
                if isinstance(reply, Exception) and (raises or "WRONGTYPE" not in str(reply)):
                    raise reply
            return list(replies)

    def find(self, names: Sequence[str], ttl: float) -> list[str | None]:
        counts = self._run([("EXISTS", name) for name in names])
        return [name if count else None for name, count in zip(names, counts, strict=True)]

    def get(self, found: Sequence[str], most_bytes: int, take: Take, ttl: float) -> None:
        replies = self._run([("GETEX", name, "PX", _ms(ttl)) for name in found], raises=False)
        for place, value in enumerate(replies):
            take(
                place,
                None if value is None else memoryview(value if isinstance(value, bytes) else b""),
            )

    def put(self, names: Sequence[str], most_bytes: int, fill: Fill, ttl: float) -> None:
        room, commands = self._scratch.take(len(names) * most_bytes), []
        for place, name in enumerate(names):
            own = room[place * most_bytes :][:most_bytes]
            commands.append(("SET", name, own[: fill(place, own)], "PX", _ms(ttl)))
        self._run(commands)

    def remove(self, found: Sequence[str]) -> None:
        self._run([("UNLINK", name) for name in found])

    def erase(self, parts: Sequence[str | None]) -> int:
        pattern, count = ":".join([*(part or "*" for part in parts), "*"]), 0
        # A new client, since a cluster's forgets each node that has failed, and scans without it.
        with _as_os_errors(), contextlib.closing(self._new_client()) as client:
            names = client.scan_iter(pattern, SCAN_NAMES)
            while some := list(itertools.islice(names, SCAN_NAMES)):
                self.remove(some)
                count += len(some)
        return count

    def expire(self) -> None:
        """The server does."""

    def close(self) -> None:
        client, self._client = self._client, None
        with contextlib.suppress(Exception):
            client.close()


def _ms(ttl: float) -> int:
    return math.ceil(min(ttl, 1e9) * 1000)
