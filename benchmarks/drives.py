"""Disk hits through a real keeper: with a key beside without, and two drives beside one."""

import argparse
import contextlib
import mmap
import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from pendra_vllm.rules.units import MIB
from pendra_vllm.tiers.codec import TAG_BYTES, Codec, Key
from tests.support.host import Host

from . import measure
from .disk import Prompt, Worker, add_folder_option, scratch_host
from .measure import BLOCK_BYTES, BLOCK_TOKENS, require

# In the keeper: each folder passes for a drive, which serves one read at a time at this speed.
THROTTLE = """
import collections, dataclasses, os, threading, time
from pendra_vllm import host
from pendra_vllm.tiers.disk import runfile
host.read_drive = lambda x, real=host.read_drive: dataclasses.replace(real(x), device=hash(x))
lock, free_at = threading.Lock(), collections.defaultdict(float)
def transfer(fd, buffers, offset, *, write, real=runfile._transfer):
    drive = os.readlink(f"/proc/self/fd/{fd}").rsplit("/", 3)[0]
    with lock:
        seconds = 0 if write else sum(map(len, buffers)) / RATE
        end = free_at[drive] = max(free_at[drive], time.monotonic()) + seconds
    real(fd, buffers, offset, write=write)
    time.sleep(max(end - time.monotonic(), 0))
runfile._transfer = transfer
"""
AES = "AES-GCM alone, on all cores"


class Case:
    def __init__(self, host: Host, prompt: Prompt, before: str | None, **settings: str) -> None:
        self._host, self._prompt, self._before = host, prompt, before
        for key, text in settings.items():
            host.home.write_setting(key, text)
        with self._worker(True) as worker:
            worker.store(prompt, prompt.keys)

    @contextlib.contextmanager
    def _worker(self, to_pool: bool) -> Iterator[Worker]:
        self._host.start_keeper(before=self._before)
        with contextlib.closing(Worker(self._host.home, self._prompt, to_pool)) as worker:
            yield worker
        self._host.shut_down()

    def hit(self, to_pool: bool) -> float:
        """Seconds, after a restart."""
        prompt, digests = self._prompt, self._prompt.pool.sum(axis=2)
        with self._worker(to_pool) as worker:
            if to_pool:
                prompt.pool.fill(0)
            seconds = measure.timed(partial(worker.load, prompt))
        require((prompt.pool.sum(axis=2) == digests).all(), "the bytes changed")
        return seconds


def decrypt_alone(size: int) -> float:
    """Seconds for so many bytes, from a piece that stays in the cores' caches."""

    def work(slot: memoryview) -> None:
        for _ in range(size // BLOCK_BYTES // cores):
            codec.decode(1, piece, slot)

    cores, codec = len(os.sched_getaffinity(0)), Codec(Key(b"key"), b"seed")
    slots = [memoryview(bytearray(os.urandom(BLOCK_BYTES))) for _ in range(cores)]
    codec.encode(1, slots[0], piece := memoryview(mmap.mmap(-1, BLOCK_BYTES + TAG_BYTES)))
    with ThreadPoolExecutor(cores) as threads:
        return measure.timed(lambda: list(threads.map(work, slots)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=measure.whole_blocks, default=8192)
    parser.add_argument("--rounds", type=measure.positive, default=5)
    parser.add_argument("--mib-a-second", type=measure.positive, default=250)
    add_folder_option(parser)
    options = parser.parse_args()
    prompt, seconds = Prompt(options.tokens // BLOCK_TOKENS), defaultdict(list)
    print(f"{prompt.size // MIB} MiB, under {options.folder}. {measure.machine()}.", flush=True)
    throttle = THROTTLE.replace("RATE", str(options.mib_a_second * MIB))
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(scratch_host(options.folder)) for _ in range(4)]
        (key := Path(hosts[1].folder, "key")).write_text(os.urandom(32).hex())
        folders = ",".join(str(hosts[3].folder / name) for name in "ab")
        plain, keyed = Case(hosts[0], prompt, None), Case(hosts[1], prompt, None, key_file=str(key))
        one = Case(hosts[2], prompt, throttle)
        two = Case(hosts[3], prompt, throttle, cache_dir=folders)
        timings = {
            "no key, into slots": partial(plain.hit, False),
            "a key, into slots": partial(keyed.hit, False),
            "no key, into the pool": partial(plain.hit, True),
            "a key, into the pool": partial(keyed.hit, True),
            "two throttled drives": partial(two.hit, True),
            "one throttled drive": partial(one.hit, True),
            AES: partial(decrypt_alone, prompt.size),
        }
        for _ in range(options.rounds):
            for name, timing in timings.items():
                seconds[name].append(timing())
    rows, names = [["", "GB/s", "time, over the row above"]], list(timings)
    for place, name in enumerate(names):
        ratios = [a / b for a, b in zip(seconds[name], seconds[names[place - 1]], strict=True)]
        rates = measure.spread([prompt.size / each / 1e9 for each in seconds[name]], ".2f")
        rows.append([name, rates, measure.spread(ratios, ".2f") if place % 2 else ""])
    measure.print_table(*rows)
    print(
        f"\nMedian (least-most) of {options.rounds} interleaved rounds. Targets: a key takes at "
        "most 1.3 times as long, or runs at AES-GCM's speed; one drive takes 1.8 times as long."
    )


if __name__ == "__main__":
    main()
