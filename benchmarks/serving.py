"""Ours and the peers through real `vllm serve`, interleaved in one run."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.models import model

from . import measure, report, workloads
from .contenders import CONTENDERS, Contender, Pendra
from .disk import add_folder_option
from .workloads import TOKEN_BYTES, FirstTokens, Samples

# Just past a multiple of 256, which is LMCache's chunk.
SHORT, LONG = 2050, 7940
POOL_TOKENS, CHAT_POOL_TOKENS = 9216, 12288
# By default glibc gives each step's tensors back to the kernel, and how often it does differs
# from one server to the next. vLLM asks CPU users for tcmalloc, which keeps them too.
STEADY_MALLOC = ("mmap_max=0", f"trim_threshold={2**34}", "hugetlb=1")


def pool_flags(tokens: int) -> list[str]:
    return ["--kv-cache-memory-bytes", str(tokens * TOKEN_BYTES)]


def start_all(contenders: Sequence[Contender]) -> None:
    print("Starting:", ", ".join(contender.name for contender in contenders), flush=True)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda contender: contender.start(), reversed(contenders)))
    for contender in contenders:
        workloads.warm_up(contender)


def _fill(contenders: Sequence[Contender]) -> None:
    """As in a server that has run for a while."""
    for contender in contenders:
        tokens = contender.ram_bytes // TOKEN_BYTES if contender.has_ram else POOL_TOKENS
        workloads.fill(contender, tokens)


class Run:
    """One start of each server."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.samples: Samples = {}

    @contextlib.contextmanager
    def _serving(
        self, names: str, flags: Sequence[str], ram_gib: float, uses_disk: bool = True
    ) -> Iterator[list[Contender]]:
        self.options.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(dir=self.options.folder.resolve())
            )
            contenders = [
                CONTENDERS[name](Path(folder), model("wide"), flags, ram_gib, uses_disk=uses_disk)
                for name in self.options.only
                if name in names.split()
            ]
            for contender in contenders:
                stack.callback(contender.stop)
            start_all(contenders)
            yield contenders

    def chat(self) -> None:
        """At equal RAM, so with no disk tier."""
        flags = ["--max-model-len", "2048", *pool_flags(CHAT_POOL_TOKENS)]
        for ratio in (1, 1.5):
            ram_gib = ratio * CHAT_POOL_TOKENS * TOKEN_BYTES / 2**30
            with self._serving("pendra none ram lmcache", flags, ram_gib, False) as contenders:
                _fill(contenders)
                self.samples |= workloads.chat(contenders, CHAT_POOL_TOKENS, ratio)

    def hits(self) -> None:
        rounds, long_rounds = self.options.rounds, self.options.long_rounds
        flags = ["--max-model-len", "8192", *pool_flags(POOL_TOKENS)]
        parts = [FirstTokens(self.samples, SHORT, rounds)]
        parts += [FirstTokens(self.samples, LONG, long_rounds)] * bool(long_rounds)
        with self._serving("pendra none ram-sync fs lmcache", flags, 2) as contenders:
            _fill(contenders)
            self.samples |= workloads.decoding(contenders, 2 * rounds)
            for part in parts:
                part.misses_and_memory_hits(contenders)
            self._disk_hits(contenders, parts)

    def _disk_hits(self, contenders: list[Contender], parts: list[FirstTokens]) -> None:
        restarted = [contender for contender in contenders if contender.has_disk]
        for contender in contenders:
            for part in parts if contender.has_disk else ():
                part.use_again(contender)  # So they are the last used.
            contender.rest()
            contender.stop()
        for contender in restarted:
            measure.drop_page_cache(contender.saved)
        start_all(restarted)
        for contender in restarted:
            workloads.fill(contender, POOL_TOKENS)  # A CPU's pool gets pages at first use.
        for part in parts:
            part.after_a_restart(restarted)
        for ours in (contender for contender in restarted if isinstance(contender, Pendra)):
            ours.server.reset_pool()
            ours.empty_ram()
            for part in parts:
                part.read_on_demand(ours, [other for other in restarted if other is not ours])

    def backlog(self) -> None:
        flags = ["--max-num-seqs", "2", *pool_flags(POOL_TOKENS)]
        with self._serving("pendra fs", flags, 1) as contenders:
            self.samples |= workloads.behind_a_backlog(contenders, SHORT, 3 * self.options.rounds)


def main() -> None:
    parts = ["chat", "hits", "backlog"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--starts", type=measure.positive, default=1, help="of each server")
    parser.add_argument("--rounds", type=measure.positive, default=3)
    parser.add_argument("--long-rounds", type=int, default=1, help="for prompts of slow prefill")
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
