"""Speaks to a real keeper as an engine does, for tests of the keeper that need no model."""

import hashlib
import itertools
import mmap
import os

from pendra_vllm.keeper import protocol as p
from pendra_vllm.keeper.link import Link
from pendra_vllm.rules.keys import Layout, salt_digest

BLOCK = 256 * 1024


def keys_of(name, count):
    return [hashlib.sha256(f"{name}/{i}".encode()).digest()[:24] for i in range(count)]


class Borrower:
    _chains = itertools.count(1)

    def __init__(self, host, model="a", variables=None, version=p.VERSION, attach=True):
        self._segments = {}
        self.link = Link(host.home, self._on_push)
        try:
            engine_id = f"{model}-{next(self._chains)}"
            hello = p.Hello(version, "worker", os.getpid(), engine_id, variables or {})
            self.link.call(hello, p.Welcome)
            self._layout = Layout(model, model, model, (BLOCK,))
            if attach:
                self.attach()
        except OSError:
            self.link.close()
            raise

    def attach(self):
        self.link.call(p.Attach(self._layout, 0), p.Done)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.link.close()

    def _on_push(self, link, push, fd):
        if isinstance(push, p.Map):
            self._segments[push.segment] = mmap.mmap(fd, 0)
            os.close(fd)
        else:
            self._segments.pop(push.segment).close()
            link.tell(p.Unmapped(push.segment))

    def _slots(self, keys, grant):
        for key, segment, index in zip(keys, grant.segments, grant.indexes, strict=False):
            if index >= 0:
                yield (
                    key * (BLOCK // 24) + key[: BLOCK % 24],
                    self._segments[segment],
                    index * BLOCK,
                )

    def store(self, keys, private=False, salt=None):
        chain = next(self._chains)
        for first in range(0, len(keys), 64):
            part = keys[first : first + 64]
            lease, answer = self.link.ask(
                p.Reserve([p.Span(part, private, chain, first, salt_digest(salt))])
            )
            if isinstance(grant := answer.result(20), p.Granted):
                for content, memory, offset in self._slots(part, grant):
                    memory[offset : offset + BLOCK] = content
                self.link.call(p.Release(lease, True), p.Done)
        self.use(keys, private, chain, reused=0)

    def use(self, keys, private=False, chain=0, reused=None, worked=False):
        self.link.tell(
            p.Used(keys, private, chain, len(keys) if reused is None else reused, worked)
        )
        self.link.call(p.GetStatus(), p.Status)

    def tiers(self, keys, private=False):
        """A letter for each key: r for RAM, d for disk, or a dot."""
        found = self.link.call(p.Lookup(keys, private), p.Found)
        return "".join(".rd"[tier] for tier in found.tiers)

    def loads_right(self, keys):
        lease, answer = self.link.ask(p.Fetch(keys, False))
        grant = answer.result(20)
        right = isinstance(grant, p.Granted) and all(
            memory[offset : offset + BLOCK] == content
            for content, memory, offset in self._slots(keys, grant)
        )
        self.link.call(p.Release(lease), p.Done)
        return right
