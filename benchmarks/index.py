"""The index at 100,000 and at a million blocks: its costs, its size, and a restart."""

import argparse
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from pendra_vllm.keeper import protocol as p
from pendra_vllm.keeper.link import Link
from pendra_vllm.rules.keys import KEY_BYTES, Layout
from pendra_vllm.rules.units import PAGE
from pendra_vllm.tiers.folder import SUBFOLDER, Folder
from pendra_vllm.tiers.runfile import Header, encode_header
from tests.support.host import Host

from . import measure
from .disk import add_folder_option, scratch_host

LAYOUT = Layout("0" * 32, "1" * 32, "a model", (PAGE,))
RUN_BLOCKS = 16  # As for blocks of 2 MiB.
PROMPT_BLOCKS = 256


def new_keys(count: int) -> list[bytes]:
    return [os.urandom(KEY_BYTES) for _ in range(count)]


def write_sparse_runs(cache_dir: Path, blocks: int) -> list[bytes]:
    """Real headers; the blocks are holes, which indexing never reads. Returns some keys."""
    folder, sample = Folder(cache_dir), []
    for _ in range(blocks // RUN_BLOCKS):
        keys, path = new_keys(RUN_BLOCKS), cache_dir / SUBFOLDER / "v1" / folder.next_name()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            size = file.write(
                encode_header(Header(LAYOUT, b"", tuple(keys), bytes(8 * RUN_BLOCKS)))
            )
            file.truncate(size + RUN_BLOCKS * PAGE)
        sample += keys[: PROMPT_BLOCKS - len(sample)]
    folder.close()
    measure.drop_page_cache(cache_dir)
    return sample


def attach(host: Host) -> Link:
    link = Link(host.home, lambda _, push, fd: os.close(fd) if fd >= 0 else None)
    link.call(p.Hello(p.VERSION, "worker", os.getpid()), p.Welcome)
    link.call(p.Attach(LAYOUT, 0), p.Done)
    return link


def own_bytes(keeper: psutil.Process) -> int:
    memory = keeper.memory_info()
    return int(memory.rss - memory.shared)


def micros(link: Link, requests: Iterator[p.Lookup]) -> str:
    """For each block, with the round trip. The second call waits out the first's upkeep."""
    times = [measure.timed(lambda r=r: link.call(r, p.Found)) for r in requests]
    return f"{statistics.median(times) / PROMPT_BLOCKS * 1e6:.2f}"


def store(link: Link, keys: list[bytes]) -> None:
    lease, answer = link.ask(p.Reserve(keys, True, 0, 0, b""))
    measure.require(isinstance(answer.result(), p.Granted), "a store was refused")
    link.tell(p.Used(keys, True, 0, 0, True))
    link.call(p.Release(lease, True), p.Done)


def ram_row(host: Host, blocks: int) -> list[str]:
    keeper = host.start_keeper(PENDRA_KV_RAM=f"{blocks * PAGE}B", PENDRA_KV_CACHE="memory")
    link, empty = attach(host), own_bytes(keeper)
    prompts = [new_keys(PROMPT_BLOCKS) for _ in range(blocks // PROMPT_BLOCKS)]
    for keys in prompts:
        store(link, keys)
    size = (own_bytes(keeper) - empty) / blocks
    lookups = micros(link, (p.Lookup(keys, True) for keys in prompts[:: len(prompts) // 200]))
    fresh = [new_keys(PROMPT_BLOCKS) for _ in range(200)]
    stores = [measure.timed(lambda keys=keys: store(link, keys)) for keys in fresh]
    measure.require(host.status().evictions["ram"]["full"] > 50_000, "nothing was evicted")
    link.close()
    host.shut_down()
    evictions = f"{statistics.median(stores) / PROMPT_BLOCKS * 1e6:.2f}"
    return [f"{blocks:,} in RAM", f"{size:.0f}", lookups, evictions, "", ""]


def disk_row(host: Host, blocks: int) -> list[str]:
    empty = own_bytes(host.start_keeper())
    host.shut_down()
    sample, began = write_sparse_runs(host.cache_dir, blocks), time.perf_counter()
    keeper = host.start_keeper(indexed=False, PENDRA_KV_RAM="off")
    link = attach(host)
    link.call(p.Lookup(sample, False), p.Found)
    serving = time.perf_counter() - began
    while not host.status().indexed:
        time.sleep(0.1)
    indexed, size = time.perf_counter() - began, (own_bytes(keeper) - empty) / blocks
    found = link.call(p.Lookup(sample, False), p.Found).tiers
    measure.require(set(found) == {p.Tier.DISK}, "the files weren't indexed")
    lookups = micros(link, (p.Lookup(sample, False) for _ in range(200)))
    link.close()
    host.shut_down()
    return [f"{blocks:,} on disk", f"{size:.0f}", lookups, "", f"{serving:.1f}", f"{indexed:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=measure.positive, nargs="+", default=[10**5, 10**6])
    add_folder_option(parser)
    options = parser.parse_args()
    headings = ["bytes a block", "lookup, us a block", "evict and store, us", "serving, s"]
    rows = [["blocks", *headings, "indexed, s"]]
    for row in (ram_row, disk_row):
        for blocks in options.blocks:
            with scratch_host(options.folder) as host:
                rows.append(row(host, blocks))
    print(f"Through a real keeper's socket, {PROMPT_BLOCKS} blocks a request. {measure.machine()}.")
    measure.print_table(*rows)


if __name__ == "__main__":
    main()
