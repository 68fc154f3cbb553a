"""Carries erasures out in the store, when it answers. The keeper's loop owns it.

An order is recorded until it is done, and hides its objects meanwhile, also from the next keeper.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from ...rules.addresses import Address
from ...rules.keys import SlotLayout
from ..base import Erasure, Extent, Scope
from ..context import Context
from .backend import PREFIX
from .link import Link
from .objects import Objects

START_SECONDS, END_SECONDS = 15.0, 1800.0  # It goes through all of the store's names.
RETRY_SECONDS, NOTE_SECONDS = 2.0, 600.0
Pattern = tuple[str | None, ...]  # The first parts of a name. None is any.
_PLAIN = Objects(None)


class _Books(msgspec.Struct):
    orders: list[Pattern] = []
    fleets: dict[str, float] = {}  # The first part under each key used, and when it last was.


class _Wait(msgspec.Struct):
    deadline: float
    orders: set[Pattern] = set()
    problems: list[str] = []


class Erasures:
    def __init__(self, context: Context, record: bytes, save: Callable[[str], None]) -> None:
        self.changes = self.unsaved = 0
        self._context, self._clock, self._save = context, context.clock, save
        self._stores: dict[str, _Books] = {}
        with contextlib.suppress(ValueError):
            self._stores = msgspec.json.decode(record, type=dict[str, _Books])
        self._books, self._objects = _Books(), _PLAIN
        self._waiting: dict[Erasure, _Wait] = {}
        self._is_running, self._retry_at = False, -math.inf

    def use(self, address: Address | None, objects: Objects) -> None:
        self._give_up("the shared store was changed meanwhile")
        self._books = self._stores.setdefault(address.place, _Books()) if address else _Books()
        self._objects = objects

    def _record(self) -> None:
        def saved(_: object) -> None:
            self.unsaved -= 1

        self.unsaved += 1
        text = msgspec.json.encode(self._stores).decode()
        self._context.jobs.run("home", partial(self._save, text), saved)

    def note_write(self) -> None:
        fleet, now = self._objects.fleet, self._context.wall_clock()
        if now - self._books.fleets.get(fleet, 0) > NOTE_SECONDS:
            self._books.fleets[fleet] = now
            self._record()

    def covers(self, layout: SlotLayout, salt: bytes) -> bool:
        return any(self._takes(order, layout, salt) for order in self._books.orders)

    def _takes(self, order: Pattern, layout: SlotLayout, salt: bytes) -> bool:
        parts = self._objects.parts(layout.weights, layout.namespace, salt)
        return all(wanted in (None, part) for wanted, part in zip(order, parts, strict=False))

    def add(self, erasure: Erasure, ttl: float) -> None:
        self._waiting[erasure] = wait = _Wait(self._clock() + START_SECONDS)
        scope, namers, orders = erasure.scope, [self._objects], wait.orders
        since = self._context.wall_clock() - ttl - NOTE_SECONDS
        earlier = {fleet for fleet, at in self._books.fleets.items() if at > since}
        for fleet in earlier - {self._objects.fleet} if erasure.thorough else ():
            if scope == Scope():
                orders.add((PREFIX, fleet, None, None, None))
            elif fleet == _PLAIN.fleet:
                namers.append(_PLAIN)
            else:
                wait.problems = [
                    "the shared store may hold copies under an earlier key, which only "
                    "`clear --shared` of everything takes"
                ]
        for namer in namers:
            orders |= {namer.parts(x, scope.namespace, scope.salt) for x in scope.weights}
        self._books.orders += orders.difference(self._books.orders)
        self.changes, self._retry_at = self.changes + 1, -math.inf
        self._record()

    def advance(self, link: Link | None, writing: Sequence[Extent], problem: str | None) -> None:
        now, books = self._clock(), self._books
        if link and books.orders and not self._is_running and now >= self._retry_at:
            order = books.orders[0]
            # A write in flight could land after it.
            if not any(self._takes(order, each.layout, each.salt) for each in writing):
                self._is_running, ended = True, partial(self._ended, books, order, self.changes)
                for wait in self._waiting.values():
                    wait.deadline = now + END_SECONDS
                link.run("shared-erase", lambda backend: backend.erase(order), ended)
        for erasure, wait in list(self._waiting.items()):
            if not wait.orders or problem or now > wait.deadline:
                del self._waiting[erasure]
                left = [problem or "the shared store doesn't answer"] if wait.orders else []
                erasure.problems = wait.problems + left

    def _give_up(self, problem: str) -> None:
        for erasure in self._waiting:
            erasure.problems = [problem]
        self._waiting.clear()

    def _ended(self, books: _Books, order: Pattern, changes: int, count: int | OSError) -> None:
        self._is_running = False
        if isinstance(count, OSError):
            self._retry_at = self._clock() + RETRY_SECONDS
            self._give_up(f"the shared store can't erase: {count}")
            return
        waiting = [(x, wait.orders) for x, wait in self._waiting.items() if order in wait.orders]
        for erasure, _ in waiting:
            erasure.erased_objects += count
        if changes != self.changes:  # It may have been asked for again, after it had begun.
            return
        books.orders.remove(order)
        if not any(order[2:]) and order[1] != self._objects.fleet:
            books.fleets.pop(str(order[1]), None)
        self.changes += 1
        self._record()
        for _, orders in waiting:
            orders.remove(order)
