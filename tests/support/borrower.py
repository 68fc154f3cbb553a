"""Speaks to a real keeper as an engine does, for tests of the keeper that need no model."""

import hashlib
import itertools
import mmap
import os

from pendra_vllm.ipc import protocol as p
from pendra_vllm.ipc.connection import Connection
from pendra_vllm.rules.keys import SlotLayout, salt_digest
from pendra_vllm.rules.privacy import Reach

BLOCK = 256 * 1024


def keys_of(name, count):
    return [hashlib.sha256(f"{name}/{i}".encode()).digest()[:24] for i in range(count)]


class Borrower:
    _tags = itertools.count(1)

    def __init__(self, host, model="a", variables=None, version=p.VERSION, attach=True):
        self._segments = {}
        self.connection = Connection(host.home, self._on_push)
        try:
            engine_id = f"{model}-{next(self._tags)}"
            hello = p.Hello(version, "worker", os.getpid(), engine_id, variables or {})
            self.connection.call(hello, p.Welcome)
            self._layout = SlotLayout(model, model, model, (BLOCK,))
            if attach:
                self.attach()
        except OSError:
            self.connection.close()
            raise

    def attach(self):
        self.connection.call(p.Attach(self._layout, 0), p.Done)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.close()

    def _on_push(self, connection, push, fd):
        if isinstance(push, p.Map):
            self._segments[push.segment] = mmap.mmap(fd, 0)
            os.close(fd)
        else:
            self._segments.pop(push.segment).close()
            connection.notify(p.Unmapped(push.segment))

    def _slots(self, keys, grant):
        for key, segment, index in zip(keys, grant.segments, grant.indexes, strict=False):
            if index >= 0:
                yield (
                    key * (BLOCK // 24) + key[: BLOCK % 24],
                    self._segments[segment],
                    index * BLOCK,
                )

    def store(self, keys, private=False, salt=None):
        tag = next(self._tags)
        self._fill(keys, Reach.PRIVATE if private else Reach.ANY, tag, salt, p.Cause.IN_USE)
        self.use(keys, private, tag, reused=0)

    def store_after_the_end(self, keys):
        """As when RAM is full: the blocks stay in the pool, until the disk asks for them."""
        ended = p.RequestEnded(keys, Reach.ANY, next(self._tags), 0, True, pooled=b"\1" * len(keys))
        assert len(self.connection.call(ended, p.Wanted).places) == len(keys)
        self._fill(keys, Reach.ANY, ended.tag, None, p.Cause.WRITE)

    def _fill(self, keys, reach, tag, salt, cause):
        for first in range(0, len(keys), 64):
            part = keys[first : first + 64]
            span = p.Span(part, reach, tag, first, salt_digest(salt), cause)
            lease, answer = self.connection.request(p.Reserve([span]))
            if isinstance(grant := answer.result(20), p.Granted):
                for content, memory, offset in self._slots(part, grant):
                    memory[offset : offset + BLOCK] = content
                self.connection.call(p.Release(lease, True), p.Done)

    def use(self, keys, private=False, tag=0, reused=None, worked=False):
        self.connection.notify(
            p.RequestEnded(
                keys,
                Reach.PRIVATE if private else Reach.ANY,
                tag,
                len(keys) if reused is None else reused,
                worked,
            )
        )
        self.connection.call(p.GetStatus(), p.Status)

    def tiers(self, keys, private=False):
        """A letter for each key: r for RAM, d for disk, or a dot."""
        found = self.connection.call(
            p.Lookup(keys, Reach.PRIVATE if private else Reach.ANY), p.Found
        )
        return "".join(".rd.s"[tier] for tier in found.tiers)

    def loads_right(self, keys):
        lease, answer = self.connection.request(p.Fetch(keys, Reach.ANY))
        grant = answer.result(20)
        right = isinstance(grant, p.Granted) and all(
            memory[offset : offset + BLOCK] == content
            for content, memory, offset in self._slots(keys, grant)
        )
        self.connection.call(p.Release(lease), p.Done)
        return right
