"""What each contender is asked to do. They take turns, so that drift hits all alike."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from pendra_vllm.rules.units import KIB
from tests.support.server import prompt

from . import measure
from .contenders import Contender, Pendra

Samples = dict[tuple[str, str], list[float]]  # By what was measured, and whose it is.
TOKEN_BYTES = {"wide": 64 * KIB, "SmolLM2": 45 * KIB}
HIT_ROUNDS, FILLING_ROUNDS = 25, 3
STREAMS, STREAM_TOKENS, TALK_TOKENS = 16, 64, 150
DISK_PAUSE = 3.0  # Seconds, in which ours readies memory for the next load.
USERS, TURNS, USERS_AT_ONCE = 20, 5, 4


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
    def __init__(self, samples: Samples, model: str, length: int, prompts: int) -> None:
        self.prompts = [prompt((length, number), length) for number in range(prompts)]
        self._samples = samples
        self._name = f"{model}, {length:,}"
        self._length = length
        self._token_bytes = TOKEN_BYTES[model]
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

    def misses_and_memory_hits(self, contenders: Sequence[Contender], miss: str = "miss") -> None:
        for number, contender in turns(contenders, len(self.prompts)):
            self._time(miss, contender, self.prompts[number])
        last = self.prompts[-1]
        for _, contender in turns(contenders, HIT_ROUNDS):
            self._time("pool hit", contender, last)
            if contender.has_ram:
                contender.server.reset_pool()
                contender.rest()
                self._time("RAM hit", contender, last)
        source, target = np.ones((2, self._length // 256 * 256 * self._token_bytes), np.uint8)
        copies = (measure.timed(partial(np.copyto, target, source)) for _ in range(HIT_ROUNDS))
        if pool_hits := self._samples.get((f"{self._name}: pool hit, ms", Pendra.name)):
            bounds = (hit + seconds * 1000 for hit, seconds in zip(pool_hits, copies, strict=True))
            self._samples_of("RAM hit", "own pool hit + memcpy").extend(bounds)

    def disk_hits(self, restarted: Sequence[Contender]) -> None:
        for number, contender in turns(restarted, len(self.prompts), pause=DISK_PAUSE):
            self._time("disk hit", contender, self.prompts[number])

    def misses_while_filling(self, contenders: Sequence[Contender]) -> None:
        for number, contender in turns(contenders, FILLING_ROUNDS):
            self._time("miss, RAM filling", contender, prompt(("filling", number), self._length))


def decoding(contenders: Sequence[Contender], rounds: int, case: str) -> Samples:
    samples: Samples = defaultdict(list)
    for number, contender in turns(contenders, rounds):
        prompts = [prompt(("stream", case, number, index), 20) for index in range(STREAMS)]
        with ThreadPoolExecutor(STREAMS) as threads:
            began = time.perf_counter()
            list(threads.map(partial(stream, contender, new_tokens=STREAM_TOKENS), prompts))
            rate = STREAMS * STREAM_TOKENS / (time.perf_counter() - began)
        samples[f"{case}: tokens/s at {STREAMS} streams", contender.name].append(rate)
    return samples


def stalls(
    contenders: Sequence[Contender], tokens: list[int] | None, source: str, rounds: int
) -> Samples:
    """The longest gap in one user's decoding, while another's long prompt loads."""
    samples: Samples = defaultdict(list)
    for number, contender in turns(contenders, rounds, pause=DISK_PAUSE * (source == "disk")):
        contender.server.reset_pool()
        with ThreadPoolExecutor() as threads:
            talking = threads.submit(stream, contender, prompt(("talk", number), 20), TALK_TOKENS)
            time.sleep(0.1)
            if tokens:
                loaded = stream(contender, tokens).reused >= len(tokens) // 256 * 256
                measure.require(loaded, f"{contender.name} missed")
                measure.require(not talking.done(), f"{contender.name}'s load outlasted the talk")
            gap = np.diff(talking.result().arrivals).max() * 1000
        samples[f"longest gap in decoding, {source} load, ms", contender.name].append(float(gap))
    return samples


def chat(contenders: Sequence[Contender], pool_tokens: int) -> Samples:
    """Users whose histories add up to five times the pool. First turns are left out."""
    samples: Samples = defaultdict(list)
    opening = 5 * pool_tokens // USERS
    for turn, contender in turns(contenders, TURNS):
        # Scripted, so that every contender gets the very same prompts.
        prompts = [prompt(("user", user), opening + 48 * turn) for user in range(USERS)]
        with ThreadPoolExecutor(USERS_AT_ONCE) as threads:
            began = time.perf_counter()
            replies = list(threads.map(partial(stream, contender, new_tokens=16), prompts))
            seconds = time.perf_counter() - began
        if turn:
            samples["chat, turns/s", contender.name].append(USERS / seconds)
            reused = sum(reply.reused for reply in replies) / sum(map(len, prompts))
            samples["chat, tokens reused, %", contender.name].append(100 * reused)
            samples["chat, first token, ms", contender.name] += [
                r.arrivals[0] * 1000 for r in replies
            ]
    return samples
