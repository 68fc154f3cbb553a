"""What each contender is asked to do. They take turns, so that drift hits all alike."""

import json
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from pendra_vllm.rules.units import KIB
from tests.support.server import prompt

from . import measure
from .contenders import Contender

Samples = dict[tuple[str, str], list[float]]  # By what was measured, and whose it is.
TOKEN_BYTES = 64 * KIB  # Of the test model `wide`.
HIT_ROUNDS = 25
STREAMS, STREAM_TOKENS = 16, 64
DISK_PAUSE = 3.0  # Seconds, in which ours readies memory for the next load.
TURNS, USERS_AT_ONCE, OPENING_TOKENS, TURN_TOKENS, REPLY_TOKENS = 6, 3, 800, 32, 4
FILLED = 0.85  # Of the pool and RAM together, by the chat's end.
BACKLOG, BACKLOG_TOKENS = 4, 32  # Requests ahead, two at a time, and what each generates.


@dataclass
class Reply:
    arrivals: list[float]  # Seconds from the request to each part.
    tokens: list[int]
    reused: int


def stream(contender: Contender, tokens: list[int], new_tokens: int = 1) -> Reply:
    body = {"model": "model", "prompt": tokens, "max_tokens": new_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    content, reply = json.dumps(body | {"return_token_ids": True}), Reply([], [], 0)
    headers, began = {"content-type": "application/json"}, time.perf_counter()
    with contender.server.http.stream(
        "POST", "/v1/completions", content=content, headers=headers
    ) as r:
        measure.require(r.status_code == 200, f"{contender.name} answered {r.status_code}")
        for line in r.iter_lines():
            if line.startswith("data: {"):
                arrived, part = time.perf_counter() - began, json.loads(line[6:])
                measure.require("error" not in part, f"{contender.name} failed: {part}")
                if part["choices"]:
                    reply.arrivals.append(arrived)
                    reply.tokens += part["choices"][0]["token_ids"]
                else:
                    details = part["usage"].get("prompt_tokens_details") or {}
                    reply.reused = details.get("cached_tokens") or 0
    return reply


def in_turn(contenders: Sequence[Contender], round_number: int) -> list[Contender]:
    first = round_number % len(contenders)
    return [*contenders[first:], *contenders[:first]]


def turns(
    contenders: Sequence[Contender], rounds: int, pause: float = 0
) -> Iterator[tuple[int, Contender]]:
    """`pause` is for work that the last one puts off until it is idle."""
    for number in range(rounds):
        for contender in in_turn(contenders, number):
            time.sleep(pause)
            contender.rest()
            yield number, contender


def warm_up(contender: Contender) -> Reply:
    """Every path once: a miss, a hit in the pool, and one past it, whose reply it returns."""
    tokens = prompt(("warm-up", time.time()), 270)
    for _ in range(2):
        stream(contender, tokens, 2)
    contender.rest()
    contender.server.reset_pool()
    return stream(contender, tokens, 2)


def fill(contender: Contender, tokens: int) -> None:
    for number in range(tokens // 256):
        stream(contender, prompt(("fill", number, time.time()), 256))


class FirstTokens:
    def __init__(self, samples: Samples, length: int, prompts: int) -> None:
        self.prompts = [prompt((length, number), length) for number in range(prompts)]
        self._samples = samples
        self._name = f"{length:,} tokens"
        self._length = length
        self._first: dict[tuple[int, ...], list[int]] = {}

    def _samples_of(self, kind: str, who: str) -> list[float]:
        return self._samples.setdefault((f"{self._name}: {kind}, ms", who), [])

    def _time(self, kind: str, contender: Contender, tokens: list[int]) -> None:
        reply = stream(contender, tokens)
        wanted = 0 if kind.startswith("miss") else self._length // 256 * 256
        where = f"{contender.name}'s {kind} at {self._length} tokens"
        measure.require(reply.reused == wanted, f"{where} reused {reply.reused}, not {wanted}")
        agrees = self._first.setdefault(tuple(tokens), reply.tokens) == reply.tokens
        measure.require(agrees, f"{where} gave another token")
        self._samples_of(kind, contender.name).append(reply.arrivals[0] * 1000)

    def misses_and_memory_hits(self, contenders: Sequence[Contender]) -> None:
        for number, contender in turns(contenders, len(self.prompts)):
            self._time("miss", contender, self.prompts[number])
        last = self.prompts[-1]
        for _, contender in turns(contenders, HIT_ROUNDS):
            self._time("pool hit", contender, last)
            if contender.has_ram:
                contender.server.reset_pool()
                contender.rest()
                self._time("RAM hit", contender, last)

    def use_again(self, contender: Contender) -> None:
        for tokens in self.prompts:
            stream(contender, tokens)

    def after_a_restart(
        self, restarted: Sequence[Contender], kind: str = "after a restart"
    ) -> None:
        for number, contender in turns(restarted, len(self.prompts), pause=DISK_PAUSE):
            self._time(kind, contender, self.prompts[number])

    def read_on_demand(self, ours: Contender, peers: Sequence[Contender]) -> None:
        """Ours read those ahead. The peers' hits after a restart were such reads already."""
        for number, _ in turns([ours], len(self.prompts), pause=DISK_PAUSE):
            self._time("disk read", ours, self.prompts[number])
        for peer in peers:
            self._samples_of("disk read", peer.name).extend(
                self._samples_of("after a restart", peer.name)
            )


def decoding(contenders: Sequence[Contender], rounds: int) -> Samples:
    samples: Samples = defaultdict(list)
    for number, contender in turns(contenders, rounds):
        prompts = [prompt(("stream", number, index), 20) for index in range(STREAMS)]
        with ThreadPoolExecutor(STREAMS) as threads:
            began = time.perf_counter()
            list(threads.map(partial(stream, contender, new_tokens=STREAM_TOKENS), prompts))
            rate = STREAMS * STREAM_TOKENS / (time.perf_counter() - began)
        samples[f"decoding, tokens/s at {STREAMS} streams", contender.name].append(rate)
    return samples


def behind_a_backlog(contenders: Sequence[Contender], length: int, rounds: int) -> Samples:
    """A hit that has to queue, on servers that run two requests at a time."""
    samples: Samples = defaultdict(list)
    for number, contender in turns(contenders, rounds):
        stream(contender, tokens := prompt(("queued", number), length))
        for source in ("RAM", "disk"):
            contender.finish_writes()
            contender.server.reset_pool()
            if source == "disk":
                contender.empty_ram()
                measure.drop_page_cache(contender.saved)
            time.sleep(DISK_PAUSE)
            contender.rest()
            with ThreadPoolExecutor(BACKLOG) as threads:
                for place in range(BACKLOG):
                    ahead = prompt(("ahead", number, source, place), 8)
                    threads.submit(stream, contender, ahead, BACKLOG_TOKENS)
                time.sleep(0.05)
                reply = stream(contender, tokens)
            measure.require(reply.reused >= length // 256 * 256, f"{contender.name} missed")
            row = f"{length:,} tokens behind a backlog: {source} hit, ms"
            samples[row, contender.name].append(reply.arrivals[0] * 1000)
    return samples


def chat(contenders: Sequence[Contender], pool_tokens: int, ratio: float) -> Samples:
    """Users who take their turns in a new order each round. First turns are left out."""
    samples: Samples = defaultdict(list)
    users = int(FILLED * pool_tokens * (1 + ratio) / (OPENING_TOKENS + TURN_TOKENS * (TURNS - 1)))
    name = f"chat, {users} users, RAM {ratio:g}x the pool"
    for turn, contender in turns(contenders, TURNS):
        # Scripted, so that every contender gets the very same prompts.
        order = random.Random(turn).sample(range(users), users)
        prompts = [prompt(("user", user), OPENING_TOKENS + TURN_TOKENS * turn) for user in order]
        with ThreadPoolExecutor(USERS_AT_ONCE) as threads:
            began = time.perf_counter()
            replies = list(
                threads.map(partial(stream, contender, new_tokens=REPLY_TOKENS), prompts)
            )
            seconds = time.perf_counter() - began
        if turn:
            reused = sum(reply.reused for reply in replies) / sum(map(len, prompts))
            samples[f"{name}: tokens reused, %", contender.name].append(100 * reused)
            samples[f"{name}: turns/s", contender.name].append(users / seconds)
            waits = (reply.arrivals[0] * 1000 for reply in replies)
            samples[f"{name}: first token, ms", contender.name].extend(waits)
    return samples
