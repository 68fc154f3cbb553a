"""Ours and the peers through real `vllm serve`, interleaved in one run."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.models import CHAT_MODEL, model
from tests.support.server import prompt

from . import measure, report, workloads
from .contenders import CONTENDERS, Contender
from .disk import add_folder_option
from .workloads import FILLING_ROUNDS, TOKEN_BYTES, FirstTokens, Samples

# Just past a multiple of 256, which is LMCache's chunk.
SHORT, LONG = 2050, 7940
POOL_TOKENS, CHAT_POOL_TOKENS = 9216, 3200
# As many as fit in 24 GiB.
TOGETHER = ["pendra", "none", "ram", "ram-sync", "fs", "lmcache"]
# By default glibc gives each step's tensors back to the kernel, and how often it does differs
# from one server to the next. vLLM asks CPU users for tcmalloc, which keeps them too.
STEADY_MALLOC = ("mmap_max=0", f"trim_threshold={2**34}", "hugetlb=1")


def _pool(tokens: int) -> list[str]:
    return ["--kv-cache-memory-bytes", str(tokens * TOKEN_BYTES["wide"])]


def _start(contenders: Sequence[Contender]) -> None:
    print("Starting:", ", ".join(contender.name for contender in contenders), flush=True)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda contender: contender.start(), reversed(contenders)))
    for contender in contenders:
        workloads.warm_up(contender)


def _fill(contenders: Sequence[Contender]) -> None:
    """As in a server that has run for a while."""
    for contender in contenders:
        tokens = contender.ram_bytes // TOKEN_BYTES["wide"] if contender.has_ram else POOL_TOKENS
        workloads.fill(contender, tokens)


class Run:
    """One start of each server."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.samples: Samples = {}

    @contextlib.contextmanager
    def _serving(
        self, served: str | Path, flags: Sequence[str], ram_gib: int = 1
    ) -> Iterator[list[Contender]]:
        self.options.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(dir=self.options.folder.resolve())
            )
            contenders = [
                CONTENDERS[name](Path(folder), served, flags, ram_gib) for name in self.options.only
            ]
            for contender in contenders:
                stack.callback(contender.stop)
            _start(contenders)
            yield contenders

    def _disk_hits(
        self, contenders: list[Contender], parts: list[FirstTokens], touched_tokens: int = 0
    ) -> list[Contender]:
        """Returns those that it restarted."""
        for contender in contenders:
            contender.rest()
            contender.stop()
        if restarted := [contender for contender in contenders if contender.has_disk]:
            _start(restarted)
            for contender in restarted:
                workloads.fill(contender, touched_tokens)  # A CPU's pool gets pages at first use.
                contender.rest()
                measure.drop_page_cache(contender.saved)
            for part in parts:
                part.disk_hits(restarted)
        return restarted

    def wide(self) -> None:
        rounds, long_rounds = self.options.rounds, self.options.long_rounds
        flags = ["--max-model-len", "8192", *_pool(POOL_TOKENS)]
        parts = [FirstTokens(self.samples, "wide", SHORT, rounds)]
        if long_rounds:
            parts.append(FirstTokens(self.samples, "wide", LONG, long_rounds))
        with self._serving(model("wide"), flags) as contenders:
            # Ours takes its memory as copies arrive, and the peers at their start.
            parts[0].misses_while_filling(contenders)
            self.samples |= workloads.decoding(contenders, FILLING_ROUNDS, "wide, RAM filling")
            _fill(contenders)
            self.samples |= workloads.decoding(contenders, 2 * rounds, "wide")
            for part in parts:
                part.misses_and_memory_hits(contenders)
            with_ram = [contender for contender in contenders if contender.has_ram]
            self.samples |= workloads.stalls(contenders, None, "no", 1)
            self.samples |= workloads.stalls(with_ram, parts[-1].prompts[-1], "RAM", 3)
            saved = prompt("stall", len(parts[-1].prompts[-1]))
            for contender in (contender for contender in contenders if contender.has_disk):
                workloads.stream(contender, saved)
            restarted = self._disk_hits(contenders, parts, POOL_TOKENS)
            self.samples |= workloads.stalls(restarted, saved, "disk", 1)

    def smol(self) -> None:
        part = FirstTokens(self.samples, "SmolLM2", SHORT, self.options.long_rounds or 1)
        with self._serving(CHAT_MODEL, []) as contenders:
            part.misses_and_memory_hits(contenders, "miss, RAM filling")
            self.samples |= workloads.decoding(contenders, 1, "SmolLM2, RAM filling")
            self._disk_hits(contenders, [part])

    def chat(self) -> None:
        flags = ["--max-model-len", "2048", *_pool(CHAT_POOL_TOKENS)]
        with self._serving(model("wide"), flags, ram_gib=2) as contenders:
            _fill(contenders)
            self.samples |= workloads.chat(contenders, CHAT_POOL_TOKENS)


def main() -> None:
    parts = ["wide", "chat", "smol"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=TOGETHER)
    parser.add_argument("--starts", type=measure.positive, default=3, help="of each server")
    parser.add_argument("--rounds", type=measure.positive, default=5)
    parser.add_argument("--long-rounds", type=int, default=2, help="for prompts of slow prefill")
    parser.add_argument("--out", type=Path, default="build/bench")
    add_folder_option(parser)
    options = parser.parse_args()
    os.environ["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{x}" for x in STEADY_MALLOC)
    starts: list[Samples] = []
    for _ in range(options.starts):
        starts.append((run := Run(options)).samples)
        for part in options.parts:
            try:
                getattr(run, part)()
            finally:
                if run.samples:
                    report.write(starts, options.out)
        options.only = [*options.only[1:], options.only[0]]  # None always starts, or goes, first.
    print(f"\n{report.table(starts)}\n{measure.machine()}. Also in {options.out}.")


if __name__ == "__main__":
    main()
