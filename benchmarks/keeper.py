"""The keeper's start time, and the memory that it takes beyond the copies."""

import argparse
import contextlib
import subprocess
import time
from pathlib import Path

from pendra_vllm.ipc import protocol as p
from pendra_vllm.keeper.governor import IDLE_SECONDS
from pendra_vllm.rules.budgets import segment_bytes
from pendra_vllm.rules.units import GIB, KIB, MIB
from tests.support.host import BIN, Host

from . import measure
from .disk import Prompt, Worker, add_folder_option, new_keys, scratch_host
from .measure import BLOCK_BYTES

MB = 10**6
STEPS_THROUGH_A_SEGMENT = 16


def time_start(host: Host) -> tuple[float, float]:
    """Seconds from the spawn until it answers, and until it has indexed the disk."""
    began = time.perf_counter()
    command = [BIN / "pendra-vllm", "keeper"]
    with subprocess.Popen(command, env=host.env, stderr=subprocess.DEVNULL) as keeper:
        try:
            measure.wait_until(host.status, "the keeper's answer")
            answered = time.perf_counter() - began
            measure.wait_until(lambda: host.status().indexed, "the keeper's index")
            return answered, time.perf_counter() - began
        finally:
            keeper.terminate()


def start_row(name: str, host: Host, rounds: int) -> list[str]:
    times = zip(*(time_start(host) for _ in range(rounds)), strict=True)
    return [name, *(measure.spread(seconds, ".2f") for seconds in times)]


def memory(status: p.Status) -> tuple[int, int, int]:
    """Bytes of copies, of its own RSS without the segments, and of mapped slots that are free."""
    lines = Path(f"/proc/{status.keeper_pid}/status").read_text().splitlines()
    own = sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssFile")))
    held = status.tiers["ram"].held_bytes or 0
    return held, own * KIB, status.ram_mapped_bytes - held


def memory_row(name: str, reading: tuple[int, int, int]) -> list[str]:
    held, own, spare = reading
    return [name, f"{held // MIB:,}", *(f"{size / MB:.0f}" for size in (own, spare, own + spare))]


def memory_rows(host: Host) -> list[list[str]]:
    host.start_keeper()
    rows = [memory_row("empty, no engine", memory(host.status()))]
    prompt = Prompt(64)
    with contextlib.closing(Worker(host.home, prompt, to_pool=True)) as worker:

        def add(blocks: int, times: int = 1) -> tuple[int, int, int]:
            for _ in range(times):
                worker.store(prompt, new_keys(blocks))
            worker.rest()
            return memory(worker.status())

        rows.append(memory_row("empty, one engine", memory(worker.status())))
        rows.append(memory_row("1 GiB, just stored", add(len(prompt.keys), GIB // prompt.size)))
        time.sleep(2 * IDLE_SECONDS)  # What was readied for more stores goes back.
        rows.append(memory_row("1 GiB held", memory(worker.status())))
        # Spare slots come a segment at a time, so one reading may be a lucky one.
        segment = segment_bytes(worker.status().tiers["ram"].limit_bytes or 0, shards=1)
        step = max(segment // STEPS_THROUGH_A_SEGMENT // BLOCK_BYTES, 1)
        readings = [add(step) for _ in range(STEPS_THROUGH_A_SEGMENT)]
        worst = max(readings, key=lambda reading: sum(reading[1:]))
        rows.append(memory_row("worst as the next segment fills", worst))
    host.shut_down()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=measure.positive, default=7)
    add_folder_option(parser)
    options = parser.parse_args()
    print(f"`pendra-vllm keeper`, blocks of {BLOCK_BYTES // MIB} MiB. {measure.machine()}.")
    with scratch_host(options.folder) as host:
        starts = [start_row("empty", host, options.rounds)]
        readings = memory_rows(host)
        saved = sum(size for size, _ in host.files().values())
        starts.append(start_row(f"{saved // MIB:,} MiB on disk", host, options.rounds))
    measure.print_table(["start", "until it answers, s", "until indexed, s"], *starts)
    print(f"\nMedian (least-most) of {options.rounds} starts. Target: under 1 s.")
    header = ["memory", "copies, MiB", "own RSS, MB", "spare slots, MB", "beyond the copies, MB"]
    measure.print_table(header, *readings)
    print("\nTarget: under 100 MB beyond the copies, at rest.")


if __name__ == "__main__":
    main()
