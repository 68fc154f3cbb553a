"""`pendra-vllm warm`: sends prompts ahead of their traffic, and has the server keep them."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress

from ..rules.markers import KEEP, KEPT, MARKER, PARAMS
from ..rules.settings import unquote
from ..rules.units import parse_duration, printable, show_duration
from .explain.messages import SAVED, Body
from .explain.prompts import Saved, read_all
from .explain.tokenizers import MESSAGES, RENDERING, ServersTokenizer
from .output import InputError, console
from .remote import Remote, ServerError

_ALSO_SENT = "model cache_salt tool_choice mm_processor_kwargs truncate_prompt_tokens".split()
MOST_PROBLEMS_SHOWN = 5


def keep_seconds(typed: str) -> float:
    text = unquote(typed).lower()
    if (seconds := 0 if text in ("0", "off") else parse_duration(text[:100])) is None:
        raise InputError(f"--keep {typed[:80]!r}: it takes a duration with its unit (24h), or 0.")
    return seconds


@dataclass
class Warmer:
    remote: Remote
    seconds: float
    model: str | None
    salt: str | None
    as_system: bool

    def _bodies(self, body: Body) -> list[Body]:
        """A hybrid saves its state where a prompt branches, so a system message goes twice."""
        if not (self.as_system and isinstance(text := body.get("prompt"), str)):
            return [body]
        turns = ([("system", text), ("user", word)] for word in ("Hello", "Why"))
        chats = ([{"role": role, "content": said} for role, said in own] for own in turns)
        return [body | {"prompt": None, "messages": chat} for chat in chats]

    def _request(self, saved: Saved, body: Body, server: ServersTokenizer) -> tuple[str, Body]:
        body = server.as_served(body)
        path, names = "/v1/chat/completions" if "messages" in body else "/v1/completions", RENDERING
        if SAVED in body:
            path, names, body = "/v1/messages", MESSAGES, body[SAVED]
        request = {"model": next(iter(server.models), None)} | body
        request |= {k: v for k, v in (("model", self.model), ("cache_salt", self.salt)) if v}
        sent = {
            name: request[name] for name in (*names, *_ALSO_SENT) if request.get(name) is not None
        }
        params = {KEEP: self.seconds} | ({MARKER: True} if saved.is_private else {})
        return path, sent | {"max_tokens": 1, PARAMS: params}

    def _warm(self, saved: Saved, server: ServersTokenizer) -> Body:
        """What was kept of it, or a problem."""
        try:
            for body in self._bodies(saved.body):
                reply = self.remote.field(*self._request(saved, body, server), None)
        except ServerError as error:
            return {"problem": str(error)}
        kept = (reply.get(PARAMS) or {}).get(KEPT) if isinstance(reply, dict) else None
        return kept or {"problem": "the server ran it, but has no pendra connector to keep it"}

    def run(self, files: list[Path], jobs: int, as_json: bool) -> bool:
        """Whether all was kept. Every file is read before anything is sent."""
        prompts, server = (
            [x for file in files for x in read_all(file)],
            ServersTokenizer(self.remote),
        )
        self.remote.field("/v1/models", None, "data")  # A wrong address or key fails once, here.
        if not self.as_system and any(each.is_text for each in prompts):
            console(stderr=True).print("Text goes as a completions prompt. For chats: --as-system.")
        columns, out = Progress.get_default_columns(), console(stderr=True)
        progress = Progress(
            *columns, MofNCompleteColumn(), console=out, disable=not out.is_terminal
        )
        threads = ThreadPoolExecutor(jobs)
        try:
            with progress:
                answers = threads.map(lambda saved: self._warm(saved, server), prompts)
                results = list(progress.track(answers, len(prompts), description="Warming"))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return self._report(prompts, results, as_json)

    def _report(self, prompts: list[Saved], results: list[Body], as_json: bool) -> bool:
        tokens, problems, lengths = Counter[str](), [], []
        for saved, kept in zip(prompts, results, strict=True):
            if "problem" in kept:
                problems.append(f"{saved.place}: {kept['problem']}")
                continue
            tokens.update({name: kept[name] for name in ("tokens", "ram", "disk")})
            lengths += [kept["seconds"]] * bool(kept["seconds"])
            if self.seconds and (most := max(kept["ram"], kept["disk"])) < kept["tokens"]:
                problems.append(
                    f"{saved.place}: only {most:,} of its {kept['tokens']:,} tokens are kept. What "
                    "may be kept, a quarter of each tier, is full or off: see `ls` and `status`"
                )
        seconds = min(lengths, default=0)
        if as_json:
            kept = {"ram": tokens["ram"], "disk": tokens["disk"]}
            counts = {"prompts": len(prompts), "tokens": tokens["tokens"], "kept_tokens": kept}
            print(json.dumps(counts | {"seconds": seconds, "problems": problems}, indent=2))
            return not problems
        if warmed := sum("problem" not in kept for kept in results):
            print(f"Warmed {warmed:,} of {len(prompts):,} prompts: {tokens['tokens']:,} tokens.")
        if seconds:
            why = ", which is the server's ttl" * (seconds < self.seconds - 1)
            places = f"{tokens['ram']:,} tokens in RAM and {tokens['disk']:,} on disk"
            print(f"Kept for {show_duration(seconds)}{why}: {places}.")
        elif warmed and not self.seconds:
            print("They aren't kept, whether or not they were before.")
        more = len(problems) - MOST_PROBLEMS_SHOWN
        for line in problems[:MOST_PROBLEMS_SHOWN] + [f"And {more:,} more"] * (more > 0):
            console(stderr=True).print(printable(f"{line.removesuffix('.')}."), soft_wrap=True)
        return not problems
