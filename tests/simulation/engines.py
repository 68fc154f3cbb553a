"""Simulated engines. They check every byte that they are lent, for as long as it is lent."""

import hashlib
import itertools
import mmap
from dataclasses import dataclass

from pendra_vllm.ipc import protocol as p
from pendra_vllm.keeper.cache.peer import Peer
from pendra_vllm.rules.keys import SlotLayout

LAYOUTS = [SlotLayout("a", "a", "a", (4096,)), SlotLayout("b", "b", "b", (8192, 4096))]


def content(layout, shard, key):
    seed = hashlib.sha256(f"{layout.namespace}{shard}".encode() + key).digest()
    return seed * (layout.slot_bytes[shard] // len(seed))


@dataclass(eq=False)
class Loan:
    id: int
    request: p.Reserve | p.Fetch
    slots: list | None = None  # Key, memory and offset; None until it is granted.
    places: list | None = None  # Of each slot, among the keys.

    @property
    def keys(self):
        spans = getattr(self.request, "spans", [self.request])
        return [key for span in spans for key in span.keys]


class Worker:
    def __init__(self, service, layout, shard, variables, counts, settings=None):
        """With no shard, it is the engine's scheduler."""
        self.layout, self.shard, self.variables = layout, shard, variables
        self.settings = settings or {}
        self.orders = []
        self.on_reply = {}
        self.loans = {}
        self.segments = {}
        self.answers = {}
        self.to_acknowledge = []
        self.peer = Peer(self._receive)
        self._service = service
        self._counts = counts
        self._ids = itertools.count(1)
        service.connect(self.peer)
        role = "scheduler" if shard is None else "worker"
        hello = p.Hello(p.VERSION, role, 1, layout.namespace, variables, self.settings)
        assert not isinstance(self.call(hello), p.Refused)
        self.call(p.Attach(layout, shard, pins=True))

    def call(self, message, id=None):
        id = id or next(self._ids)
        self._service.handle(self.peer, id, message)
        self._service.advance()
        return self.answers.pop(id, None)

    def ask(self, message, then):
        self.on_reply[id := next(self._ids)] = then
        self.call(message, id)

    def borrow(self, request):
        id = next(self._ids)
        self.loans[id] = Loan(id, request)
        self.call(request, id)

    def _receive(self, id, message, fd):
        if isinstance(message, p.Map):
            self.segments[message.segment] = mmap.mmap(fd, 0)
        elif isinstance(message, p.Unmap):
            memory = self.segments.pop(message.segment)
            lent = (slot[1] for loan in self.loans.values() for slot in loan.slots or ())
            assert all(other is not memory for other in lent), "a leased segment was taken back"
            memory.close()
            self.to_acknowledge.append(message.segment)
        elif isinstance(message, p.SettingsUpdate):
            self.settings = message.settings
        elif isinstance(message, p.Erase):
            self.orders.append(message)
        elif id in self.on_reply:
            self.on_reply.pop(id)(message)
        elif (loan := self.loans.get(id)) is None:
            self.answers = {id: message}
        elif isinstance(message, p.Granted):
            self._granted(loan, message)
        else:
            self._counts[f"refused: {message.reason}"] += 1
            del self.loans[id]

    def _granted(self, loan, grant):
        size = self.layout.slot_bytes[self.shard]
        places = zip(loan.keys, grant.segments, grant.indexes, strict=True)
        loan.slots = [(k, self.segments[s], i * size) for k, s, i in places if i >= 0]
        loan.places = [place for place, index in enumerate(grant.indexes) if index >= 0]
        if isinstance(loan.request, p.Fetch):
            assert len(loan.slots) == len(loan.request.keys)
            self.verify(loan)
        else:
            self.scribble(loan)  # A copy that has only begun.

    def scribble(self, loan):
        for _, memory, offset in loan.slots:
            memory[offset : offset + 64] = b"\xff" * 64

    def verify(self, loan):
        for key, memory, offset in loan.slots:
            expected = content(self.layout, self.shard, key)
            assert memory[offset : offset + len(expected)] == expected, "wrong bytes were lent"

    def finish(self, loan, succeed=True, lost=()):
        filled = succeed and loan.slots is not None and isinstance(loan.request, p.Reserve)
        if filled:
            for place, (key, memory, offset) in zip(loan.places, loan.slots, strict=True):
                assert memory[offset : offset + 64] == b"\xff" * 64, "a slot was lent twice"
                if place in lost:
                    continue
                data = content(self.layout, self.shard, key)
                memory[offset : offset + len(data)] = data
            self._counts["blocks stored"] += len(loan.slots)
        elif loan.slots and isinstance(loan.request, p.Fetch):
            self.verify(loan)
            self._counts["blocks loaded"] += len(loan.slots)
        del self.loans[loan.id]
        self.call(p.Release(loan.id, filled, list(lost)))

    def close(self):
        for memory in self.segments.values():
            memory.close()
