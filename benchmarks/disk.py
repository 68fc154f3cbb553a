"""Verified disk reads and writes through a real keeper, beside raw O_DIRECT on the same drive."""

import argparse
import contextlib
import itertools
import mmap
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from vllm.v1.kv_offload.base import GPULoadStoreSpec
from xxhash import xxh3_64_digest

from pendra_vllm.engine.connector.jobs import LoadOrder
from pendra_vllm.engine.connector.scheduler.stores.batches import Batches, Offer
from pendra_vllm.engine.connector.worker.loads import DISK_STEP_BYTES, STEPS_AHEAD, Loads
from pendra_vllm.engine.connector.worker.stores import Stores
from pendra_vllm.ipc import protocol as p
from pendra_vllm.ipc.connection import Connection
from pendra_vllm.ipc.home import Home
from pendra_vllm.keeper.cache.write_behind import RUN_BYTES
from pendra_vllm.keeper.server import THREADS, TICK_SECONDS
from pendra_vllm.rules.keys import KEY_BYTES, SlotLayout
from pendra_vllm.rules.privacy import Reach
from pendra_vllm.rules.units import GIB, MIB
from pendra_vllm.transfer.copier import Copier
from pendra_vllm.transfer.device import Device
from pendra_vllm.transfer.kernels.cpu import CpuBatch, CpuRuntime
from pendra_vllm.transfer.mappings import Mappings
from pendra_vllm.transfer.plan import PoolPages
from pendra_vllm.transfer.ring import Ring
from tests.support.host import Host

from . import measure
from .measure import BLOCK_BYTES, BLOCK_TOKENS, LAYERS, PAGE_BYTES, require

LAYOUT = SlotLayout("benchmark", "benchmark", "wide", (BLOCK_BYTES,))
READERS = min(STEPS_AHEAD, THREADS["read"])
BARE = "no keeper: raw, xxh3 and our copy"


def new_keys(count: int) -> list[bytes]:
    return [os.urandom(KEY_BYTES) for _ in range(count)]


class Prompt:
    """Blocks of noise, scattered over a pool in host memory."""

    def __init__(self, count: int) -> None:
        self.size = count * BLOCK_BYTES
        # Torch's memory is aligned to cache lines, as vLLM's pool therefore is. Numpy's isn't.
        self.pool = torch.randint(2**62, (LAYERS, count, PAGE_BYTES // 8)).numpy()
        self.keys = new_keys(count)
        self.blocks = np.random.default_rng(0).permutation(count).tolist()


class Worker:
    """An engine's own loads and stores, without the engine."""

    def __init__(self, home: Home, prompt: Prompt, to_pool: bool) -> None:
        device, pages = Device(CpuRuntime()), torch.from_numpy(prompt.pool).view(torch.int8)
        copier = Copier(device, PoolPages([list(pages)]), Ring(device, BLOCK_BYTES))
        if not to_pool:  # With a GPU, that last hop costs the CPU nothing.
            copier.inbound.load = lambda *_: None
        self._mappings = Mappings(device, pins=False)
        self._loads = Loads(copier, self._mappings)
        self._stores = Stores(copier, self._mappings)
        self._connection = Connection(home, self._on_push)
        self._connection.call(p.Hello(p.VERSION, "worker", os.getpid(), "benchmark"), p.Welcome)
        self._connection.call(p.Attach(LAYOUT, shard=0), p.Done)
        self.rest()

    def _on_push(self, connection: Connection, push: p.Map | p.Unmap, fd: int) -> None:
        if isinstance(push, p.Map):
            self._mappings.add(push.segment, fd, push.slots, push.slot_bytes)
        else:
            self._mappings.remove(push.segment)

    def rest(self) -> None:
        """As between requests: the keeper readies its spare slots."""
        time.sleep(2 * TICK_SECONDS)
        measure.wait_for_idle_cores()

    def status(self) -> p.Status:
        return self._connection.call(p.GetStatus(), p.Status)

    def look_up(self, prompt: Prompt) -> p.Found:
        return self._connection.call(p.Lookup(prompt.keys, Reach.ANY, shared_from=0), p.Found)

    def store(self, prompt: Prompt, keys: list[bytes], count: str = "disk_written_bytes") -> None:
        """As many of its blocks as there are keys. Returns once they are written."""
        tag, before = int.from_bytes(keys[0][:4]), getattr(self.status(), count)
        batches, offer = Batches(1), Offer(p.Span(keys, Reach.ANY, tag, 0, b""), lambda: None)
        batches.slot_bytes = BLOCK_BYTES
        batches.add(offer, [0] * len(keys), prompt.blocks[: len(keys)])
        self._stores.submit(batches.take(set(), hurry=True)[0], self._connection)
        measure.wait_until(self._stores.finished, "a store")
        self._connection.notify(p.RequestEnded(keys, Reach.ANY, tag, reused=0, worked=True))
        measure.wait_until(lambda: not self.status().pending_writes, "the writes")
        status = self.status()
        skipped = f"the keeper skipped blocks: {status.skipped_stores}"
        require(getattr(status, count) - before >= len(keys) * BLOCK_BYTES, skipped)

    def load(self, prompt: Prompt, tier: p.Tier = p.Tier.DISK) -> None:
        order = LoadOrder(b"".join(prompt.keys), bytes([tier]) * len(prompt.keys), Reach.ANY)
        self._loads.start(
            0, self._connection, order, GPULoadStoreSpec(prompt.blocks, [len(prompt.keys)], [0])
        )
        require([r.success for r in self._loads.finished(120)] == [True], "a load failed")

    def close(self) -> None:
        self._loads.close()
        self._stores.close()
        self._connection.close()
        self._mappings.close()


class RawIo:
    """Parallel O_DIRECT. Each thread has a buffer of its own, faulted in ahead."""

    def __init__(self, threads: int, request_bytes: int) -> None:
        self._request_bytes = request_bytes
        self._threads = ThreadPoolExecutor(threads)
        self._buffers = []
        for _ in range(threads):
            memory = mmap.mmap(-1, request_bytes, mmap.MAP_PRIVATE)
            # With small pages, the speed swings threefold with how scattered they happen to be.
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            memory.write(os.urandom(request_bytes))
            self._buffers.append(memoryview(memory))

    def _run(
        self, call: Callable[..., int], flags: int, requests: Sequence[tuple[Path, int, int]]
    ) -> None:
        remaining = iter(requests)

        def work(buffer: memoryview) -> None:
            for path, offset, size in remaining:
                fd = os.open(path, flags | os.O_DIRECT, 0o600)
                try:
                    require(call(fd, [buffer[:size]], offset) == size, f"{path} is cut short")
                finally:
                    os.close(fd)

        list(self._threads.map(work, self._buffers))

    def read(self, files: dict[Path, int], call: Callable[..., int] = os.preadv) -> None:
        requests = [
            (path, offset, min(self._request_bytes, size - offset))
            for path, size in files.items()
            for offset in range(size % BLOCK_BYTES, size, self._request_bytes)  # Past the header.
        ]
        self._run(call, os.O_RDONLY, requests)

    def write(self, folder: Path, size: int) -> None:
        step = self._request_bytes
        requests = [(folder / str(at), 0, min(step, size - at)) for at in range(0, size, step)]
        self._run(os.pwritev, os.O_WRONLY | os.O_CREAT | os.O_EXCL, requests)


def add_folder_option(parser: argparse.ArgumentParser) -> None:
    # Not /tmp, which is often in memory.
    parser.add_argument("--folder", type=Path, default="build", help="on the drive to measure")


@contextlib.contextmanager
def scratch_host(folder: Path) -> Iterator[Host]:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.resolve()) as scratch, Host(scratch) as host:
        host.home.write_setting("disk_cap", "1TB")
        yield host


class Benchmark:
    def __init__(self, host: Host, prompt: Prompt) -> None:
        self._host, self._prompt = host, prompt
        self._digests = prompt.pool.sum(axis=2)
        self._reader = RawIo(READERS, DISK_STEP_BYTES)
        self._writer = RawIo(THREADS["write"], RUN_BYTES)
        self._results: dict[str, measure.Comparison] = {}
        self._keeper_seconds: dict[str, list[float]] = defaultdict(list)

    @contextlib.contextmanager
    def _new_keeper(self, to_pool: bool, ram: str) -> Iterator[tuple[psutil.Process, Worker]]:
        keeper = self._host.start_keeper(PENDRA_KV_RAM=ram)
        with contextlib.closing(Worker(self._host.home, self._prompt, to_pool)) as worker:
            yield keeper, worker
        self._host.shut_down()

    def _compare(
        self, name: str, keeper: psutil.Process, ours: Callable[[], None], raw: Callable[[], None]
    ) -> None:
        before = sum(keeper.cpu_times()[:2])
        self._results.setdefault(name, measure.Comparison(self._prompt.size)).run(ours, raw)
        self._keeper_seconds[name].append(sum(keeper.cpu_times()[:2]) - before)

    def write(self) -> None:
        shutil.rmtree(self._host.cache_dir, ignore_errors=True)
        prompt = self._prompt
        with (
            tempfile.TemporaryDirectory(dir=self._host.folder) as folder,
            self._new_keeper(True, "auto") as (keeper, worker),
        ):
            ours = partial(worker.store, prompt, prompt.keys)
            raw = partial(self._writer.write, Path(folder), prompt.size)
            self._compare("write, from the pool", keeper, ours, raw)

    def read(self, ram: str, to_pool: bool) -> None:
        prompt = self._prompt
        raw = partial(self._reader.read, self._files())
        raw()  # So that a drive with a cache of its own favours neither side.
        with self._new_keeper(to_pool, ram) as (keeper, worker):
            if ram == "off":
                worker.load(prompt)  # From here on, the buffer is reused.
                worker.rest()
            if to_pool:
                prompt.pool.fill(0)
            case = "ram = off" if ram == "off" else "after a restart"
            name = f"read {case}, into {'the pool' if to_pool else 'slots'}"
            before = keeper.io_counters().read_bytes
            self._compare(name, keeper, partial(worker.load, prompt), raw)
            from_drive = keeper.io_counters().read_bytes - before
            require(from_drive >= prompt.size, "not all of the load came from a drive")
        if to_pool:
            require((prompt.pool.sum(axis=2) == self._digests).all(), "the bytes changed")

    def read_bare(self) -> None:
        """The same three passes over memory with no keeper or leases between them, as a bound."""

        def read_check_and_copy(fd: int, buffers: list[memoryview], offset: int) -> int:
            size = os.preadv(fd, buffers, offset)
            xxh3_64_digest(buffers[0])
            source = np.frombuffer(buffers[0], np.uint8)
            piece = np.array([[source.ctypes.data], [next(targets).data_ptr()], [size]])
            CpuBatch(*piece).copy(np.zeros(1, np.int64), 1)
            return size

        steps = -(-self._prompt.size // DISK_STEP_BYTES)
        targets = itertools.cycle(torch.ones((steps, DISK_STEP_BYTES), dtype=torch.uint8))
        raw = partial(self._reader.read, self._files())
        bare = self._results.setdefault(BARE, measure.Comparison(self._prompt.size))
        bare.run(partial(raw, read_check_and_copy), raw)
        self._keeper_seconds[BARE].append(0)

    def _files(self) -> dict[Path, int]:
        return {path: size for path, (size, _) in self._host.files().items()}

    def rows(self) -> Iterator[list[str]]:
        yield ["", "Pendra, GB/s", "raw, GB/s", "ratio", "keeper's CPU, s/GiB"]
        for name, comparison in self._results.items():
            seconds = statistics.median(self._keeper_seconds[name])
            yield [name, *comparison.cells(), f"{seconds * GIB / self._prompt.size:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=measure.whole_blocks, default=8192)
    parser.add_argument("--rounds", type=measure.positive, default=6)
    add_folder_option(parser)
    options = parser.parse_args()
    prompt = Prompt(options.tokens // BLOCK_TOKENS)
    print(
        f"{options.tokens:,} tokens, {prompt.size // MIB} MiB, under {options.folder}. "
        f"{measure.machine()}.\nRaw is O_DIRECT on huge pages: {READERS} threads read "
        f"{DISK_STEP_BYTES // MIB} MiB at a time, "
        f"and {THREADS['write']} write {RUN_BYTES // MIB} MiB.\n"
        "The pool is in host memory, so copying to it takes CPU time that a GPU's wouldn't.",
        flush=True,
    )
    with scratch_host(options.folder) as host:
        benchmark = Benchmark(host, prompt)
        for _ in range(options.rounds):
            benchmark.write()
            for ram in ("auto", "off"):
                for to_pool in (False, True):
                    benchmark.read(ram, to_pool)
            benchmark.read_bare()
    measure.print_table(*benchmark.rows())
    print(
        f"\nMedian (least-most) of {options.rounds} interleaved rounds. Read target: 80% or more."
    )


if __name__ == "__main__":
    main()
