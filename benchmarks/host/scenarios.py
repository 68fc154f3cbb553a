"""The measurements. Each starts a keeper and engines of its own, and yields rows."""

import contextlib
import itertools
import math
import os
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil
from xxhash import xxh3_64_digest

from pendra_vllm.engine.connector.scheduler.stores import batches
from pendra_vllm.ipc import protocol as p
from pendra_vllm.keeper.cache.write_behind import MAX_BACKLOG
from pendra_vllm.rules.keys import KEY_BYTES
from pendra_vllm.rules.privacy import Reach
from pendra_vllm.rules.units import GB
from tests.support.engine import BLOCK
from tests.support.host import Host

from ..measure import require, wait_until
from . import keeper
from .engine import ModelledEngine, prompt
from .hosts import DRIVE_RATE, FAULT_RATE, GpuHost

STREAMS = 256
STEPS = 96
CHUNK = 8192  # Tokens in a step of full prefill.
LONG = 128 * 1024
FULL_POOL_BLOCKS = 16 * 1024  # The rest is held, to save the time that filling it would take.


class Row(NamedTuple):
    name: str
    ours: float
    target: float
    met: bool
    unit: str
    peer: float | None = None
    note: str = ""


def under(name: str, ours: float, target: float, unit: str, **more: Any) -> Row:
    return Row(name, ours, target, ours < target, unit, **more)


def at_most(name: str, ours: float, target: float, unit: str, **more: Any) -> Row:
    return Row(name, ours, target, ours <= target, unit, **more)


class Scenarios:
    def __init__(self, home: Host, host: GpuHost) -> None:
        self._home, self._host = home, host

    @contextlib.contextmanager
    def _keeper(self, keep_files: bool = False) -> Iterator[psutil.Process]:
        if not keep_files:
            keeper.set_slowness(self._home, 1)
            shutil.rmtree(self._home.cache_dir, ignore_errors=True)
        with keeper.running(self._home, self._host.ram_bytes) as process:
            yield process

    @contextlib.contextmanager
    def _engine(self, peer: bool = False, step_tokens: int = CHUNK) -> Iterator[ModelledEngine]:
        with contextlib.ExitStack() as stack:
            yield ModelledEngine(stack, self._host, self._home.folder, peer, step_tokens)

    def _held_blocks(self) -> int:
        return self._home.status().tiers["ram"].held_bytes // self._host.block_bytes

    def steps(self) -> Iterator[Row]:
        cases = (("decoding", False, False), ("with a new request each step", True, False))
        for name, turnover, spills in (*cases, ("the same, spilling into a full tier", True, True)):
            with self._keeper(), self._engine() as engine, self._full(engine, spills):
                ours = _step_costs(engine, turnover)
            with self._engine(peer=True) as engine, _full_pool(engine, spills):
                peer = _step_costs(engine, turnover)
            share = ours["stored"] / peer["stored"]
            require(share == 1 or (spills and share > 0.75), f"we stored {share:.2f} of the peer's")
            target = min(peer["model"] / 2, 0.5)
            note = f"our other threads take {ours['other threads']:.2f} ms a rank"
            where = f"thread, a step at {STREAMS} streams, {name}"
            yield under(
                f"model's {where}", ours["model"], target, "ms", peer=peer["model"], note=note
            )
            theirs = peer["scheduler"]
            yield at_most(f"scheduler's {where}", ours["scheduler"], theirs, "ms", peer=theirs)

    def silent_keeper(self) -> Iterator[Row]:
        with self._keeper() as process, self._engine() as engine:
            waits = []
            for number in range(5):
                process.suspend()
                for request in range(128):
                    engine.add(prompt(("silent", number, request), 40))
                began = _asleep_seconds()
                step = engine.scheduler.schedule()
                waits.append((_asleep_seconds() - began) * 1000)
                engine.step(step)
                process.resume()
                engine.come_to_rest()
        name = "scheduler's wait for a silent keeper, a step with 128 new requests"
        yield at_most(name, statistics.median(waits), 3, "ms")

    def prefill_into_an_empty_tier(self) -> Iterator[Row]:
        """Into a pool so crowded that each prompt takes the blocks of the last but two."""
        prompts = [prompt(("prefill", number), CHUNK) for number in range(16)]
        with self._keeper(), self._engine() as engine, engine.crowded(3 * CHUNK // BLOCK + 8):
            began = time.monotonic()
            requests = list(map(engine.add, prompts))
            engine.run_until(requests[-1].is_finished)
            pace = engine.modelled_seconds / (time.monotonic() - began)
            engine.come_to_rest()
            stored = sum(self._found(engine, request) for request in requests)
            dropped = 100 * (1 - stored / (len(prompts) * CHUNK // BLOCK))
            by_ring = engine.count("ring bytes") / engine.count("stored")
            note = f"prefill kept {pace:.0%} of its pace; {by_ring:.0%} went through the ring"
            yield under(
                "blocks dropped, from an empty tier at full prefill", dropped, 1, "%", note=note
            )
            pageable = engine.count("pageable on the model's thread")
            yield at_most("pageable copies on the model's thread meanwhile", pageable, 0, "copies")

    def _found(self, engine: ModelledEngine, request: Any) -> int:
        keys = [(block_hash + bytes(4))[-KEY_BYTES:] for block_hash in request.block_hashes]
        connection = engine.connector.side.session.client.connection
        return connection.call(p.Lookup(keys, Reach.PRIVATE), p.Found).tiers.count(p.Tier.RAM)

    def _fill(self, engine: ModelledEngine) -> None:
        """With blocks that no request made, to save the minutes that prefill would take."""
        with keeper.instant(self._home):
            for _ in range(self._host.ram_bytes // self._host.block_bytes // 4096 + 1):
                keys = [os.urandom(KEY_BYTES) for _ in range(4096)]
                reserve = p.Reserve([p.Span(keys, Reach.PRIVATE, 0, 0, b"")])
                links = [worker.worker.transfers.client.connection for worker in engine.workers]
                for connection, (lease, answer) in [
                    (connection, connection.request(reserve)) for connection in links
                ]:
                    require(isinstance(answer.result(), p.Granted), "the tier can't be filled")
                    connection.call(p.Release(lease, True), p.Done)
                connection.call(p.RequestEnded(keys, Reach.PRIVATE, 0, 0, True), p.Wanted)
        held = self._held_blocks() * self._host.block_bytes
        require(held > 0.99 * self._host.ram_bytes, f"the tier holds only {held} bytes")

    @contextlib.contextmanager
    def _full(self, engine: ModelledEngine, is_full: bool = True) -> Iterator[None]:
        """RAM and the pool, so that each new block spills an old one."""
        if is_full:
            self._fill(engine)
            keeper.set_slowness(self._home, 30)  # So that the write queue fills too.
        with _full_pool(engine, is_full):
            keeper.set_slowness(self._home, 1)
            yield

    def first_hit_after_a_restart(self) -> Iterator[Row]:
        tokens, size = prompt("long", LONG + 1), f"{self._host.ram_bytes / GB:,.0f} GB"
        with self._keeper():
            with self._engine() as engine:
                self._fill(engine)
                engine.is_paced = False
                engine.add(tokens, private=True)
                engine.come_to_rest()
                engine.connector.side.session.save_pool(60)  # As at a stop.
            with self._engine() as engine:
                engine.driver.may_pin.clear()  # A hit that waited for pinning would never end.
                seconds, missing = _hit(engine, tokens)
                by_ring = engine.count("ring bytes") / max(engine.count("loaded"), 1)
                note = f"it took {seconds:.2f} s with pinning held up; {by_ring:.0%} by the ring"
                name = f"blocks that wait for pinning, first hit after a restart with {size} held"
                yield at_most(name, missing, 0, "blocks", note=note)
                for _ in range(4):
                    require(_hit(engine, tokens)[1] == 0, "a long hit failed")
                start = statistics.median(engine.load_starts) * 1000
                note = f"at most {max(engine.load_starts) * 1000:.2f} ms"
                yield under("model's thread, to start a 128K-token load", start, 1, "ms", note=note)

    def keeper_load(self) -> Iterator[Row]:
        yield self._keeper_load(is_full=False)
        yield self._keeper_load(is_full=True)

    def _keeper_load(self, is_full: bool) -> Row:
        host = self._host
        prefill = math.ceil(host.prefill_rate * host.step_seconds / host.block_bytes * BLOCK)
        with (
            self._keeper() as process,
            self._engine(step_tokens=STREAMS + prefill) as engine,
            patch.object(batches, "GATHER_SECONDS", gather_seconds := batches.GATHER_SECONDS),
            self._full(engine, is_full),
        ):
            _start_streams(engine, lambda _: 10**5)
            numbers = itertools.count()

            def run(steps: int) -> None:
                began, modelled = time.monotonic(), engine.modelled_seconds
                for _ in range(steps):
                    if len(engine.scheduler.waiting) < 2:
                        engine.add(prompt(("prefill", next(numbers)), 2048))
                    engine.step()
                # Where this machine can't keep the host's pace, the other clocks slow down too.
                slowness = (time.monotonic() - began) / (engine.modelled_seconds - modelled)
                keeper.set_slowness(self._home, slowness)
                batches.GATHER_SECONDS = gather_seconds * slowness

            def skipped() -> int:
                return self._home.status().skipped_stores["disk"].get("backlog", 0)

            deadline = time.monotonic() + 60
            run(16)
            while not skipped():
                require(time.monotonic() < deadline, "the write queue never filled")
                run(16)
            # Stores that lag behind would land in the measured steps, on top of their own.
            queued = MAX_BACKLOG // host.block_bytes
            wait_until(lambda: self._home.status().pending_writes <= queued, "the stores", 0.02)
            cpu, modelled = keeper.cpu_seconds(process), engine.modelled_seconds
            stored = engine.count("stored")
            for _ in range(16):
                run(16)
            seconds = engine.modelled_seconds - modelled
            share = (keeper.cpu_seconds(process) - cpu) / seconds
            rate = (engine.count("stored") - stored) / seconds
            require(self._home.status().pending_writes, "the write queue ran empty")
        state = "spilling into a full tier" if is_full else "RAM filling"
        name = f"keeper's books, {STREAMS} streams, full prefill and write queue, {state}"
        checksums = DRIVE_RATE / _checksum_rate()
        note = f"at {rate / GB:.0f} GB/s; besides, checksums take {checksums:.2f} cores"
        if not is_full:
            note += f" and fresh pages {rate / FAULT_RATE:.1f}"
        return under(name, share, 0.25, "cores", note=note)

    def disk_loads(self) -> Iterator[Row]:
        """From a drive and into memory that take no time, so that only the keeper limits them."""
        prompts = [prompt(("disk", number), 2 * CHUNK + 1) for number in range(8)]
        with self._keeper(), self._engine() as engine:
            keeper.set_slowness(self._home, 0)
            engine.is_paced = False
            for tokens in prompts:
                engine.add(tokens)
                engine.come_to_rest()
                self._home.settle()
        with self._keeper(keep_files=True) as process, self._engine() as engine:
            cpu = keeper.cpu_seconds(process)
            for tokens in prompts:
                engine.add(tokens)
            engine.come_to_rest()
            cpu = keeper.cpu_seconds(process) - cpu
            reused = engine.connector.side.session.stats.tiers["disk"].reused_tokens
            require(reused == len(prompts) * 2 * CHUNK, f"only {reused} tokens came from disk")
        rate = reused // BLOCK * self._host.block_bytes / cpu / GB
        name = "ceiling of the keeper's books, eight disk loads at once"
        note = f"besides, each reading thread verifies {_checksum_rate() / GB:.0f} GB/s"
        yield Row(name, rate, 40, rate >= 40, "GB/s", note=note)


@contextlib.contextmanager
def _full_pool(engine: ModelledEngine, is_full: bool) -> Iterator[None]:
    with engine.crowded(FULL_POOL_BLOCKS) if is_full else contextlib.nullcontext():
        with (
            patch.object(engine, "is_paced", False),
            patch.object(engine.scheduler, "max_num_scheduled_tokens", CHUNK),
            patch.object(engine.scheduler.scheduler_config, "max_num_batched_tokens", CHUNK),
        ):
            for number in range(FULL_POOL_BLOCKS * BLOCK // CHUNK * is_full):
                # The oldest don't pass through RAM for the disk, so their spills have to copy.
                engine.add(prompt(("pool", number), CHUNK), private=number < 14)
            engine.come_to_rest()
        yield


def _checksum_rate() -> float:
    """Of one core. The keeper's threads take checksums without the GIL, beside its loop."""
    data = b"x" * (256 << 20)
    began = time.thread_time()
    xxh3_64_digest(data)
    return len(data) / (time.thread_time() - began)


def _asleep_seconds() -> float:
    """A clock that runs while this thread neither has a core nor queues for one."""
    queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return time.monotonic() - time.thread_time() - queued


def _start_streams(engine: ModelledEngine, new_tokens: Callable[[int], int]) -> None:
    """Of such lengths that 16 of them end a block at each step."""
    lengths = (4 * BLOCK + number % BLOCK for number in range(STREAMS))
    requests = [
        engine.add(prompt(("stream", number), length), max_tokens=new_tokens(number))
        for number, length in enumerate(lengths)
    ]
    engine.run_until(lambda: all(request.num_output_tokens for request in requests))


def _step_costs(engine: ModelledEngine, turnover: bool) -> Counter[str]:
    """Mean CPU milliseconds a step, and the bytes stored in all."""
    stored = engine.count("stored")
    _start_streams(engine, lambda n: BLOCK + n if turnover and n < STEPS else STEPS + 2 * BLOCK)
    for _ in range(BLOCK // 2):
        engine.step()
    engine.seconds.clear()
    others = time.process_time() - time.thread_time()
    for number in range(STEPS):
        if turnover:
            engine.add(prompt(("new", number), 256), max_tokens=STEPS - number + BLOCK)
        engine.step()
    others = time.process_time() - time.thread_time() - others
    engine.seconds["other threads"] = others / engine.host.ranks
    costs = Counter({name: seconds * 1000 / STEPS for name, seconds in engine.seconds.items()})
    engine.come_to_rest()
    costs["stored"] = engine.count("stored") - stored
    return costs


def _hit(engine: ModelledEngine, tokens: list[int]) -> tuple[float, int]:
    """Seconds to the first token, and the blocks that it didn't get from RAM."""
    ram = engine.connector.side.session.stats.tiers["ram"]
    require(engine.scheduler.reset_prefix_cache(), "the pool can't be emptied")
    request, before, began = engine.add(tokens, private=True), ram.reused_tokens, time.monotonic()
    engine.run_until(request.is_finished)
    seconds = time.monotonic() - began
    engine.come_to_rest()
    return seconds, (LONG - ram.reused_tokens + before) // BLOCK
