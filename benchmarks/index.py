"""The index at 100,000 and at a million blocks: its costs, its size, and a restart."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from pendra_vllm.ipc import protocol as p
from pendra_vllm.ipc.connection import Connection
from pendra_vllm.rules.keys import SlotLayout
from pendra_vllm.rules.privacy import Reach
from pendra_vllm.rules.units import PAGE
from pendra_vllm.tiers.disk.folder import SUBFOLDER, Folder
from pendra_vllm.tiers.disk.runfile import Header, encode_header
from tests.support.host import Host

from . import measure
from .disk import add_folder_option, new_keys, scratch_host

LAYOUT = SlotLayout("0" * 32, "1" * 32, "a model", (PAGE,))
RUN_BLOCKS = 16  # As for blocks of 2 MiB.
PROMPT_BLOCKS = 256
SAMPLES = 200


def write_sparse_runs(cache_dir: Path, blocks: int) -> list[bytes]:
    """Real headers; the blocks are holes, which indexing never reads. Returns their keys."""
    folder, written = Folder(cache_dir), []
    for _ in range(blocks // RUN_BLOCKS):
        keys, path = new_keys(RUN_BLOCKS), cache_dir / SUBFOLDER / "v1" / folder.next_name()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            size = file.write(
                encode_header(Header(LAYOUT, b"", tuple(keys), bytes(8 * RUN_BLOCKS)))
            )
            file.truncate(size + RUN_BLOCKS * PAGE)
        written += keys
    folder.close()
    measure.drop_page_cache(cache_dir)
    return written


def attach(host: Host) -> Connection:
    connection = Connection(host.home, lambda _, push, fd: os.close(fd) if fd >= 0 else None)
    connection.call(p.Hello(p.VERSION, "worker", os.getpid()), p.Welcome)
    connection.call(p.Attach(LAYOUT, 0), p.Done)
    return connection


def own_bytes(keeper: psutil.Process) -> int:
    memory = keeper.memory_info()
    return int(memory.rss - memory.shared)


def prompts_of(keys: list[bytes]) -> list[list[bytes]]:
    starts = range(0, len(keys) - PROMPT_BLOCKS + 1, PROMPT_BLOCKS)
    return [keys[start : start + PROMPT_BLOCKS] for start in starts]


def micros(work: Callable[[list[bytes]], object], prompts: list[list[bytes]]) -> str:
    """For each block, with the round trip. Each call waits out the upkeep of the one before."""
    sample = prompts[:: max(len(prompts) // SAMPLES, 1)]
    times = [measure.timed(partial(work, keys)) for keys in sample]
    return f"{statistics.median(times) / PROMPT_BLOCKS * 1e6:.2f}"


def look_up(connection: Connection, tier: p.Tier, keys: list[bytes]) -> None:
    found = connection.call(p.Lookup(keys, Reach.ANY), p.Found).tiers
    measure.require(found.count(tier) == len(keys), f"a prompt isn't all in {tier.name}")


def store(connection: Connection, keys: list[bytes], private: bool = False) -> None:
    lease, answer = connection.request(
        p.Reserve([p.Span(keys, Reach.PRIVATE if private else Reach.ANY, 0, 0, b"")])
    )
    measure.require(isinstance(answer.result(), p.Granted), "a store was refused")
    connection.notify(p.RequestEnded(keys, Reach.PRIVATE if private else Reach.ANY, 0, 0, True))
    connection.call(p.Release(lease, True), p.Done)


def ram_row(host: Host, blocks: int) -> list[str]:
    """After one whole turnover, by when the tables have grown to their lasting size."""
    keeper = host.start_keeper(PENDRA_KV_RAM=f"{blocks * PAGE}B", PENDRA_KV_CACHE="memory")
    connection, empty = attach(host), own_bytes(keeper)
    for _ in range(2):
        for keys in (prompts := prompts_of(new_keys(blocks))):
            store(connection, keys)
    size = (own_bytes(keeper) - empty) / blocks
    lookups = micros(partial(look_up, connection, p.Tier.RAM), prompts[len(prompts) // 4 :])
    evictions = micros(partial(store, connection), prompts_of(new_keys(SAMPLES * PROMPT_BLOCKS)))
    measure.require(host.status().evictions["ram"]["full"] > blocks, "too little was evicted")
    connection.close()
    return [f"{blocks:,} in RAM", f"{size:.0f}", lookups, evictions, "", ""]


def evict_from_disk(host: Host, keeper: psutil.Process) -> str:
    """The time of the keeper's own thread, for each block. Other threads delete the files."""

    def busy_ns() -> int:
        return int(Path(f"/proc/{keeper.pid}/schedstat").read_text().split()[0])

    def evicted() -> int:
        return host.status().evictions["disk"].get("full", 0)

    held, before = host.status().tiers["disk"].held_bytes, busy_ns()
    cap = max(held - SAMPLES * PROMPT_BLOCKS * PAGE, held // 3)
    host.home.write_setting("disk_cap", f"{cap}B")
    measure.wait_until(evicted, "an eviction", pause=0.2)  # Each look costs the keeper time too.
    return f"{(busy_ns() - before) / evicted() / 1000:.2f}"


def disk_row(host: Host, blocks: int, in_ram_too: bool = False) -> list[str]:
    empty = own_bytes(host.start_keeper())
    host.shut_down()
    prompts, began = prompts_of(write_sparse_runs(host.cache_dir, blocks)), time.perf_counter()
    keeper = host.start_keeper(indexed=False, PENDRA_KV_RAM=f"{blocks * PAGE}B")
    connection = attach(host)
    connection.call(p.Lookup(prompts[0], Reach.ANY), p.Found)
    serving = time.perf_counter() - began
    measure.wait_until(lambda: host.status().indexed, "the index", pause=0.1)
    indexed = time.perf_counter() - began
    if in_ram_too:
        for keys in prompts_of(new_keys(blocks)):  # A turnover first, as in the RAM row.
            store(connection, keys, private=True)
        for keys in prompts:
            store(connection, keys)
        prompts = prompts[len(prompts) // 4 :]
    size = (own_bytes(keeper) - empty) / blocks
    lookups = micros(
        partial(look_up, connection, p.Tier.RAM if in_ram_too else p.Tier.DISK), prompts
    )
    connection.close()
    if in_ram_too:
        return [f"{blocks:,} in both", f"{size:.0f}", lookups, "", "", ""]
    times = evict_from_disk(host, keeper), f"{serving:.1f}", f"{indexed:.1f}"
    return [f"{blocks:,} on disk", f"{size:.0f}", lookups, *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=measure.positive, nargs="+", default=[10**5, 10**6])
    add_folder_option(parser)
    options = parser.parse_args()
    measure.require(min(options.blocks) >= 10**4, "--blocks takes 10,000 or more")
    headings = ["bytes a block", "lookup, us a block", "evict (RAM: and store), us", "serving, s"]
    rows = [["blocks", *headings, "indexed, s"]]
    for row in (ram_row, disk_row, partial(disk_row, in_ram_too=True)):
        for blocks in options.blocks:
            with scratch_host(options.folder) as host:
                rows.append(row(host, blocks))
    print(f"Through a real keeper's socket, {PROMPT_BLOCKS} blocks a request. {measure.machine()}.")
    measure.print_table(*rows)


if __name__ == "__main__":
    main()
