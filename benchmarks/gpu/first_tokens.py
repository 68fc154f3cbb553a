"""The first token from each tier. A hit is timed only if it is whole, from there, and right."""

import time
from collections import defaultdict
from collections.abc import Sequence

from tests.support.server import Answer, Server, prompt

from .. import measure
from ..contenders import Contender
from ..workloads import DISK_PAUSE, Samples, in_turn

ROUNDS = 6
SOURCES = {"cold": None, "pool": "device", "RAM": "host", "disk": "disk"}  # As vLLM names them.
COUNTER = "vllm:prompt_tokens_cached_by_source_total:"


def _reused(server: Server) -> dict[str, float]:
    metrics = server.metrics().items()
    return {name.removeprefix(COUNTER): n for name, n in metrics if name.startswith(COUNTER)}


class FirstTokens:
    def __init__(self, contenders: Sequence[Contender], length: int) -> None:
        self.problems: list[str] = []
        self._contenders, self._length = contenders, length
        self._samples: Samples = defaultdict(list)
        # By server, since each may have tuned its kernels differently.
        self._pool_answers: dict[str, dict[int, Answer]] = defaultdict(dict)

    def _time(self, tier: str, contender: Contender, number: int) -> None:
        # With the same ending, only the reused part can set two answers apart.
        tokens = prompt(("first token", number), self._length) + prompt("ending", 4)
        server, before = contender.server, _reused(contender.server)
        began = time.perf_counter()
        answer = server.complete(tokens, max_tokens=1, return_tokens_as_token_ids=True)
        seconds = time.perf_counter() - began
        reused = {s: int(n - before[s]) for s, n in _reused(server).items() if n > before[s]}
        wanted = {SOURCES[tier]: self._length} if SOURCES[tier] else {}
        answers, where = self._pool_answers[contender.name], f"{contender.name}, {tier}"
        if reused != wanted:
            self.problems.append(f"{where}: reused {reused}, not {wanted}")
        elif wanted and not answer.agrees_with(answers.setdefault(number, answer)):
            self.problems.append(f"{where}: {answer}, but from the pool {answers[number]}")
        else:
            self._samples[tier, contender.name].append(seconds * 1000)
        if tier == "pool" and number and all(map(answers[number].agrees_with, answers.values())):
            self.problems.append(f"{where}: all prompts get one answer, so wrong KV wouldn't show")

    def from_memory(self) -> None:
        for number in range(ROUNDS):
            for contender in in_turn(self._contenders, number):
                self._time("cold", contender, number)
                contender.finish_writes()
                self._time("pool", contender, number)
                if contender.has_ram:
                    contender.server.reset_pool()
                    self._time("RAM", contender, number)

    def from_disk(self) -> None:
        contenders = [contender for contender in self._contenders if contender.has_disk]
        for contender in contenders:
            contender.server.reset_pool()
            contender.empty_ram()
            measure.drop_page_cache(contender.saved)
        for number in range(ROUNDS if contenders else 0):
            time.sleep(DISK_PAUSE)
            for contender in in_turn(contenders, number):
                self._time("disk", contender, number)

    def show(self) -> None:
        names = [contender.name for contender in self._contenders]
        rows = [[f"first token at {self._length:,}, ms", *names]]
        for tier in SOURCES:
            found = (self._samples[tier, name] for name in names)
            rows.append([tier, *(measure.spread(ms, ",.1f") if ms else "-" for ms in found)])
        measure.print_table(*rows)
        print(f"Median (least-most) of {ROUNDS} interleaved rounds.")
        for problem in self.problems:
            print(f"WRONG: {problem}")
