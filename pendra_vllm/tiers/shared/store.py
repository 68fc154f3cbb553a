"""The shared tier, as a `Store` over a link. The keeper's loop owns it.

The operator's store owns the cap and the order of eviction, so it has neither of its own.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ...rules.addresses import Address
from ...rules.keys import SlotLayout
from ...rules.rates import Rate
from ...rules.settings import Settings
from ...rules.units import DAY, MIB
from ..base import Erasure, Extent, Holding, Outcome, StoreStatus, Transfer, Write
from ..codec import Damaged, Packing
from ..context import Context
from ..kept import Kept
from ..keyring import Keyring
from .backend import Backend, Refused
from .erasures import Erasures
from .known import Found, Known
from .link import Link
from .objects import Objects

NO_LIMIT = 2**60
WRITES_AT_ONCE, PROBES_AT_ONCE = 2, 256
OPENING_KEYS = 64  # If the store has none of these, the rest isn't asked about.
TRANSFER_SECONDS, RATE_VALID_SECONDS, PAUSE_SECONDS = 10.0, 30.0, 2.0
LEAST_TIMED_BYTES = MIB  # Less shows the round trip, not the link.


class _Sent(NamedTuple):
    names: list[str | None]
    size: int
    seconds: float  # On the link.


@dataclass(eq=False)
class _Call:
    transfer: Transfer
    extent: Extent
    began_at: float
    is_write: bool
    has_ended: bool = False  # For its caller. Its thread may go on.

    def end(self, outcome: Outcome) -> None:
        if not self.has_ended:
            self.has_ended = True
            self.transfer.end(outcome)


class SharedStore:
    name, backlog_share, write_share, has_work = "shared", 0.25, 1.0, False

    def __init__(
        self,
        context: Context,
        keyring: Keyring,
        record: bytes = b"",
        save: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`record` is what `save` was last given."""
        self.kept = Kept()
        self.address: Address | None = None
        self.link: Link | None = None
        self._context, self._keyring = context, keyring
        self._clock, self._stats = context.clock, context.stats
        self._objects, self._known = Objects(None), Known(context)
        self._erasures = Erasures(context, record, save)
        self._packing, self._link_rate = Packing(context.clock), Rate(context.clock)
        self._read_rate = Rate(context.clock, RATE_VALID_SECONDS)
        self._calls: set[_Call] = set()
        self._probes: list[float] = []  # When each that is under way began.
        self._ttl, self._paused_until = float(DAY), -math.inf
        self._barred: str | None = None  # By the settings.
        self._refusal: str | None = None  # Of the last write.

    def govern(self, settings: Settings) -> None:
        self.address = address = settings.shared if isinstance(settings.shared, Address) else None
        keyring, self._ttl = self._keyring, settings.ttl
        self._barred = settings.shared_problem or (keyring.problem if keyring.is_lacking else None)
        wanted = None if self._barred or keyring.is_lacking else address
        if wanted != (self.link and self.link.address) or keyring.key is not self._objects.key:
            if self.link:
                self.link.close()
            self._lost()
            self.link = Link(wanted, self._context, self._lost) if wanted else None
            self._objects, self._link_rate = Objects(keyring.key), Rate(self._clock)
            self._refusal = None
            self._erasures.use(wanted, self._objects)

    def _lost(self) -> None:
        """It may come back empty. Nobody waits for it meanwhile."""
        self._known.clear()
        for call in self._calls:
            call.end(Outcome.UNAVAILABLE)

    @property
    def _up(self) -> Link | None:
        return self.link if self.link and self.link.is_up else None

    @property
    def round_trip(self) -> float | None:
        """None if it isn't worth asking just now."""
        if self.link is None or len(self._probes) >= PROBES_AT_ONCE:
            return None
        return self.link.round_trip(self._probes[0] if self._probes else math.inf)

    @property
    def limit(self) -> int:
        return NO_LIMIT if self._up else 0

    @property
    def write_room(self) -> float:
        return self.limit

    @property
    def read_rate(self) -> float | None:
        return self._read_rate.recent()

    def find(
        self, layout: SlotLayout, salt: bytes, keys: Sequence[bytes], then: Callable[[], object]
    ) -> None:
        """Asks the store, so that `contains` knows of these. It calls `then` whatever happens."""

        def work(backend: Backend) -> list[str | None]:
            found = backend.find(objects.names(layout, salt, keys[:OPENING_KEYS]), ttl)
            if any(found) and (rest := keys[OPENING_KEYS:]):
                return found + backend.find(objects.names(layout, salt, rest), ttl)
            return found + [None] * (len(keys) - len(found))

        def ended(names: list[str | None] | OSError) -> None:
            self._probes.remove(began_at)
            is_current = link is self._up and erasures == self._erasures.changes
            if not isinstance(names, OSError) and is_current:
                self._known.note(layout, salt, keys, names)
            then()

        objects, ttl, erasures = self._objects, self._ttl, self._erasures.changes
        began_at = self._clock()
        if (link := self._up) and keys and not self._erasures.covers(layout, salt):
            self._probes.append(began_at)
            link.run("shared-find", work, ended)
        else:
            then()

    def contains(
        self, namespace: str, keys: Sequence[bytes], readable: bool = False
    ) -> Sequence[Extent | None]:
        return self._known.get(namespace, keys)

    def keys(self, namespace: str, first_byte: int) -> Iterable[bytes]:
        own = self._known.by_namespace.get(namespace)
        return () if own is None else own.parts[first_byte]

    def recent(self, namespace: str) -> Sequence[tuple[Extent, float]]:
        return ()

    def holdings(self) -> Iterator[Holding]:
        return (Holding(x.layout, x.salt, size, x.found_at) for x, size in self._known.sizes())

    def was_read(self, namespace: str, keys: Sequence[bytes]) -> None:
        """Nothing is read ahead from it."""

    def touch(self, namespace: str, keys: Sequence[bytes]) -> None:
        """A round trip for each local hit would cost more than writing it again."""

    def read(self, extent: Extent, first: int, transfer: Transfer, ahead: bool = False) -> None:
        def take(place: int, value: memoryview | None) -> None:
            key = extent.keys[first + place]
            try:
                if value is None:
                    missing.append(key)
                else:
                    own = {shard: each[place] for shard, each in slots.items()}
                    objects.decode(extent.layout, key, value, own)
            except Damaged:
                damaged.append(key)

        def work(backend: Backend) -> int:
            slots.update({} if call.has_ended else transfer.slots())
            if count := max(map(len, slots.values()), default=0):
                backend.get(names[first:][:count], objects.most_bytes(extent.layout), take, ttl)
            return count

        def ended(count: int | OSError) -> None:
            slots.clear()
            if isinstance(count, OSError):
                self._stats.shared_errors["read"] += 1
                self._end(call, Outcome.UNAVAILABLE)
                return
            self._known.forget(extent.layout.namespace, missing)
            if damaged:
                self._stats.shared_errors["damaged"] += 1
                self.discard(extent.layout.namespace, damaged, "damaged")
            elif count and not missing:
                self._read_rate.record(count * extent.layout.block_bytes, call.began_at)
            outcome = Outcome.DONE if count and not missing else Outcome.MISSING
            self._end(call, Outcome.CORRUPT if damaged else outcome)

        link = self._up
        assert isinstance(extent, Found) and link
        objects, ttl, names = self._objects, self._ttl, extent.names
        missing, damaged, slots = list[bytes](), list[bytes](), dict[int, Sequence[memoryview]]()
        self._calls.add(call := _Call(transfer, extent, self._clock(), is_write=False))
        link.run("shared-read", work, ended)

    def _end(self, call: _Call, outcome: Outcome) -> None:
        self._calls.remove(call)
        call.end(outcome)
        call.transfer.release()

    def write(self, write: Write, urgent: bool) -> tuple[int, str] | None:
        extent = write.extent()
        if (link := self._up) is None or self._clock() < self._paused_until:
            return 0, "error"
        if len(writing := [call for call in self._calls if call.is_write]) >= WRITES_AT_ONCE:
            return (0, "backlog") if all(call.has_ended for call in writing) else None
        if self._erasures.covers(extent.layout, extent.salt):
            return None
        self._erasures.note_write()
        self._calls.add(call := _Call(write, extent, self._clock(), is_write=True))
        shards, rate = list(write.slots().values()), self._link_rate.recent() or math.inf
        work = partial(self._put, self._objects, extent, shards, rate)
        link.run("shared-write", work, partial(self._written, call, link))
        return len(extent.keys), "error"

    def _put(
        self,
        objects: Objects,
        extent: Extent,
        shards: list[Sequence[memoryview]],
        link_rate: float,
        backend: Backend,
    ) -> _Sent:
        """In a thread."""

        def fill(at: int, out: memoryview) -> int:
            began, slots = time.monotonic(), [slots[absent[at]] for slots in shards]
            sizes.append(objects.encode(layout, extent.keys[absent[at]], slots, out, packs))
            encoding.append(time.monotonic() - began)
            return sizes[-1]

        layout, ttl, sizes, encoding = extent.layout, self._ttl, list[int](), list[float]()
        found = backend.find(names := objects.names(layout, extent.salt, extent.keys), ttl)
        if not (absent := [place for place, name in enumerate(found) if name is None]):
            return _Sent(found, 0, 0)
        packs = self._packing.pays(layout.namespace, shards[0][absent[0]], link_rate)
        began = time.monotonic()
        backend.put([names[place] for place in absent], objects.most_bytes(layout), fill, ttl)
        seconds = time.monotonic() - began - sum(encoding)
        return _Sent(backend.find(names, ttl), sum(sizes), seconds)

    def _written(self, call: _Call, link: Link, sent: _Sent | OSError) -> None:
        layout, salt, keys = call.extent.layout, call.extent.salt, call.extent.keys
        if isinstance(sent, OSError):
            self._stats.shared_errors["write"] += 1
            if isinstance(sent, Refused):
                self._refusal = f"The shared store at {link.address} takes no writes: {sent}"
                self._paused_until = self._clock() + PAUSE_SECONDS
            self._end(call, Outcome.UNAVAILABLE)
            return
        self._stats.shared_written_bytes += sent.size
        self._refusal = None if sent.size else self._refusal
        if sent.size >= LEAST_TIMED_BYTES:
            self._link_rate.record(sent.size, self._clock() - sent.seconds)
        if link is self._up and not self._erasures.covers(layout, salt):
            self._known.note(layout, salt, keys, sent.names)
        self._end(call, Outcome.DONE)

    def discard(self, namespace: str, keys: Sequence[bytes], cause: str) -> None:
        wanted, extents = set(keys), set(filter(None, self._known.get(namespace, keys)))
        pairs = (pair for found in extents for pair in zip(found.keys, found.names, strict=True))
        names = [name for key, name in pairs if key in wanted]
        self._known.forget(namespace, keys)
        if names and (link := self._up):
            link.run("shared-write", lambda backend: backend.remove(names), bool)

    def erase(self, erasure: Erasure) -> None:
        self._known.erase(erasure.matches)
        erasure.places = [f"the shared store at {self.address}"]
        if self.link is None:
            erasure.problems = [self._barred or "the shared store's key isn't at hand"]
        else:
            self._erasures.add(erasure, self._ttl)
            self.advance()

    @property
    def is_recording(self) -> bool:
        """Until then, the next keeper wouldn't know of an erasure."""
        return self._erasures.unsaved > 0

    def expire(self, ttl: float) -> tuple[Sequence[Extent], bool]:
        return (), self._known.expire(self._ttl)

    def advance(self) -> None:
        if self.link:
            self.link.advance(self._ttl)
            before = self._clock() - TRANSFER_SECONDS
            if any(call.began_at < before and not call.has_ended for call in self._calls):
                self.link.give_up()
        writing = [call.extent for call in self._calls if call.is_write]
        self._erasures.advance(self._up, writing, self._down_for)

    @property
    def _down_for(self) -> str | None:
        return self._barred or (self.link.problem if self.link else None)

    def status(self) -> StoreStatus:
        how = "encrypted" if self._keyring.path else "not encrypted"
        problem = self._down_for or self._refusal
        return StoreStatus(0, f"the store's own, at {self.address}; {how}", problem, True, 0, {})
