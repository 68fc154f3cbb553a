"""`pendra-vllm probe`: what each kind of edit to a prompt costs on a live server."""

import json
import random
import secrets
import time
from dataclasses import asdict, dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from rich import box
from rich.table import Table

from ..rules.markers import SALT_PREFIX
from ..rules.units import printable, show_count
from .output import console
from .remote import Remote, ServerError

TOKENS = 1500
SECTIONS = 6
BAR_CELLS = 24
_WORDS = (
    "the river town keeps a small garden near its old stone bridge where people meet each morning "
    "and talk about work rain music books trains bread light winter friends letters maps"
).split()


@dataclass
class Result:
    name: str
    first_token_ms: float
    prompt_tokens: int
    reused_tokens: int | None
    ratio_to_cold: float = 1.0


def _sentence(words: int) -> list[str]:
    return random.choices(_WORDS, k=words)


def _prompts(words: int) -> dict[str, str]:
    """Each is an edit of the first. The random opening is what makes a run start cold."""
    opening, size = f"Report {secrets.token_hex(8)}.", words // SECTIONS
    sections = [[f"\n\nPart {number + 1}:", *_sentence(size)] for number in range(SECTIONS)]
    whole = [word for section in sections for word in section]

    def changed(at: int) -> list[str]:
        return [*whole[:at], "elephant", *whole[at + 1 :]]

    edits = {
        "cold": whole,
        "exact repeat": whole,
        "a sentence appended": [*whole, ". Then", *_sentence(12)],
        "one word changed mid-way": changed(len(whole) // 2 + 1),
        "sections reordered": [word for section in reversed(sections) for word in section],
        "one word changed near the end": changed(len(whole) - len(whole) // 40),
    }
    return {name: " ".join([opening, *text]) for name, text in edits.items()}


class Prober:
    def __init__(self, remote: Remote, model: str) -> None:
        self._remote = remote
        # The private salt keeps these throwaway prompts off a Pendra server's disk.
        self._body = {"model": model, "cache_salt": f"{SALT_PREFIX}-probe-{secrets.token_hex(8)}"}
        self._reports_reuse = False

    def _counters(self) -> tuple[float, float] | None:
        """The server's prompt tokens so far, and those of them that were cached."""
        totals = {"vllm:prompt_tokens_total": 0.0, "vllm:prompt_tokens_cached_total": 0.0}
        try:
            with self._remote.stream("/metrics") as response:
                for family in text_string_to_metric_families(response.read().decode()):
                    for sample in (s for s in family.samples if s.name in totals):
                        totals[sample.name] += sample.value
        except ServerError:
            return None
        seen, cached = totals.values()
        return seen, cached

    def ask(self, name: str, text: str) -> Result:
        before = None if self._reports_reuse else self._counters()
        body = self._body | {"prompt": text, "max_tokens": 1, "temperature": 0, "stream": True}
        body |= {"stream_options": {"include_usage": True}}
        usage: dict[str, Any] = {}
        began, arrivals = time.perf_counter(), []
        with self._remote.stream("/v1/completions", body) as response:
            for line in (line for line in response.iter_lines() if line.startswith("data: {")):
                arrivals.append(time.perf_counter() - began)
                if "error" in (part := json.loads(line.removeprefix("data: "))):
                    raise ServerError(f"the request failed: {part['error']}")
                usage = part.get("usage") or usage
            reused = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            result = Result(name, round(arrivals[0] * 1000, 1), int(usage["prompt_tokens"]), reused)
        self._reports_reuse |= reused is not None
        if reused is None and before is not None:
            time.sleep(0.1)  # vLLM counts a request just after it answers.
            # The counters are ours alone only if no other request came between.
            if (after := self._counters()) and after[0] - before[0] == result.prompt_tokens:
                result.reused_tokens = int(after[1] - before[1])
        return result


def _only_model(remote: Remote) -> str:
    with remote.stream("/v1/models") as response:
        return str(json.loads(response.read())["data"][0]["id"])


def _bar(share: float) -> str:
    eighths = max(round(share * BAR_CELLS * 8), 1)
    return "█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()


def _show(results: list[Result]) -> None:
    table = Table("Probe", box=box.SIMPLE_HEAD)
    for heading in ("First token", "Tokens reused", "Ratio to cold"):
        table.add_column(heading, justify="right")
    for r in results:
        reused = f"{show_count(r.reused_tokens)} of {r.prompt_tokens:,}"
        table.add_row(r.name, f"{r.first_token_ms:,.0f} ms", reused, f"{r.ratio_to_cold:.2f}")
    chart = Table.grid(padding=(0, 2))
    slowest = max(r.first_token_ms for r in results)
    for r in results:
        bar = _bar(r.first_token_ms / slowest)
        chart.add_row(f"  {r.name}", f"{bar} {r.first_token_ms:,.0f} ms")
    console().print(table, "Time to first token", chart)
    if any(r.reused_tokens is None for r in results):
        print("\nA dash is not measured. Start vLLM with --enable-prompt-tokens-details for it.")


def run(remote: Remote, model: str | None, as_json: bool) -> None:
    progress = console(stderr=True)
    prober = Prober(remote, model := model or _only_model(remote))
    progress.print(printable(f"Probing {model} at {remote.url}"), soft_wrap=True)
    # A server's first request is slow whatever is cached. This one also sizes the prompt.
    sample = prober.ask("warm-up", " ".join(_sentence(200)))
    results = []
    for number, (name, text) in enumerate(_prompts(TOKENS * 200 // sample.prompt_tokens).items()):
        progress.print(f"  {number + 1} of 6: {name}")
        results.append(result := prober.ask(name, text))
        result.ratio_to_cold = round(result.first_token_ms / results[0].first_token_ms, 3)
    if as_json:
        probes = list(map(asdict, results))
        print(json.dumps({"url": remote.url, "model": model, "probes": probes}, indent=2))
    else:
        _show(results)
