"""The longest that a lookup can wait for the keeper's loop, through each of its large chores."""

import argparse
import contextlib
import time
from collections.abc import Callable

import numpy as np

from pendra_vllm.ipc import protocol as p
from pendra_vllm.rules.keys import salt_digest
from pendra_vllm.rules.privacy import Reach
from pendra_vllm.rules.units import PAGE
from tests.support.host import Host

from . import measure
from .disk import add_folder_option, new_keys, scratch_host
from .index import PROMPT_BLOCKS, attach, write_sparse_runs

# Its segments stay untouched, so that ten million blocks fit any machine. A lookup waits for the
# rest of one turn of the loop, and for part of the next: two whole turns are the most.
IN_THE_KEEPER = """
import mmap, os, selectors, time
from pendra_vllm import host
from pendra_vllm.rules.budgets import Capacity
from pendra_vllm.tiers.ram.segment import Segment
Segment.fault_in = lambda *_: None
host.read_memory = host.read_drive = lambda _: Capacity(10**13, 10**13)
longest = memoryview(mmap.mmap(os.open(os.environ["LONGEST"], os.O_RDWR), 0)).cast("d")
turns, select = [time.thread_time()] * 2, selectors.DefaultSelector.select
def timed(*args):
    turns.append(time.thread_time())
    longest[0] = max(longest[0], turns[-1] - turns.pop(0))
    return select(*args)
selectors.DefaultSelector.select = timed
"""


def fill(host: Host, blocks: int) -> None:
    with contextlib.closing(attach(host)) as connection:
        for start in range(0, blocks, PROMPT_BLOCKS):
            salt = salt_digest("tenant" if start < blocks // 10 else None)
            lease, answer = connection.request(
                p.Reserve([p.Span(new_keys(PROMPT_BLOCKS), Reach.PRIVATE, 0, 0, salt)])
            )
            measure.require(isinstance(answer.result(), p.Granted), "a store was refused")
            connection.notify(p.Release(lease, True))
        connection.call(p.GetStatus(), p.Status)


def rows(host: Host, blocks: int) -> list[list[str]]:
    def held() -> list[int]:
        return [host.status().tiers[tier].held_bytes for tier in ("ram", "disk")]

    def wait_for(check: Callable[[], object]) -> None:
        while not check():
            time.sleep(0.5)

    def halve() -> None:
        halves = [size // 2 for size in held()]
        for key, size in zip(("ram", "disk_cap"), halves, strict=True):
            host.home.write_setting(key, f"{size}B")
        wait_for(lambda: all(map(int.__le__, held(), halves)))

    def expire() -> None:
        host.home.write_setting("ttl", "1s")
        wait_for(lambda: not any(held()))

    write_sparse_runs(host.cache_dir, blocks)
    host.home.write_setting("ram", f"{2 * blocks * PAGE}B")
    longest = np.memmap(host.folder / "longest", np.float64, "w+", shape=1)
    host.start_keeper(indexed=False, before=IN_THE_KEEPER, LONGEST=str(longest.filename))
    chores = {
        "indexing the disk": lambda: wait_for(lambda: host.status().indexed),
        "filling RAM": lambda: fill(host, blocks),
        "clear --salt, a tenth of RAM": lambda: host.run("clear", "--salt", "tenant"),
        "both caps halved": halve,
        "all the rest expires": expire,
    }
    table = [[f"{blocks:,} blocks in each tier", "takes, s", "longest wait, ms of CPU"]]
    for name, chore in chores.items():
        longest[0] = 0
        table.append([name, f"{measure.timed(chore):.0f}", f"{1000 * longest[0]:.0f}"])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=measure.positive, default=10**7)
    add_folder_option(parser)
    options = parser.parse_args()
    with scratch_host(options.folder) as host:
        measure.print_table(*rows(host, options.blocks))
    print(f"Target: 50 ms. {measure.machine()}.")


if __name__ == "__main__":
    main()
