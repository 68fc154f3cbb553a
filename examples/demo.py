"""Asks one long question four times: cold, from vLLM's pool, from RAM, and from disk."""

import contextlib
import json
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from tests.support.host import Host
from tests.support.models import CHAT_MODEL, ROOT
from tests.support.server import Server, StartFailed

DOCUMENT_WORDS = 1150  # About 1,500 tokens.
QUESTION = "In one sentence, what does this license let me do?"
TIERS = {"gpu": "pool", "ram": "RAM", "disk": "disk"}
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

console = Console(highlight=False, markup=False)


@dataclass
class Reply:
    text: str
    logprobs: list[float]
    first_token_seconds: float
    prompt_tokens: int
    reused: dict[str, int]  # By tier, as the `pendra_kv_` metrics count them.


def long_chat() -> list[dict[str, str]]:
    document = " ".join((ROOT / "LICENSE").read_text().split()[:DOCUMENT_WORDS])
    return [
        {"role": "system", "content": f"Answer questions about this document.\n\n{document}"},
        {"role": "user", "content": QUESTION},
    ]


def ask(server: Server, messages: list[dict[str, str]], max_tokens: int = 32) -> Reply:
    body = {"model": "model", "messages": messages, "max_tokens": max_tokens, "temperature": 0}
    body |= {"logprobs": True, "stream": True, "stream_options": {"include_usage": True}}
    reply, before = Reply("", [], 0.0, 0, {}), server.reused()
    began = time.perf_counter()
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if not line.startswith("data: {"):
                continue
            chunk = json.loads(line.removeprefix("data: "))
            if "error" in chunk:
                sys.exit(f"The request failed: {chunk['error']}")
            if usage := chunk.get("usage"):
                reply.prompt_tokens = usage["prompt_tokens"]
            for choice in chunk["choices"]:
                reply.text += choice["delta"].get("content") or ""
                if tokens := (choice.get("logprobs") or {}).get("content"):
                    if not reply.logprobs:
                        reply.first_token_seconds = time.perf_counter() - began
                    reply.logprobs += [token["logprob"] for token in tokens]
    reply.reused = {t: int(n - before[t]) for t, n in server.reused().items() if n > before[t]}
    return reply


@contextlib.contextmanager
def step(what: str) -> Iterator[None]:
    if not console.is_terminal:  # A log can't show the spinner.
        print(f"{what} ...", flush=True)
        yield
        return
    columns = SpinnerColumn(finished_text="-"), TextColumn(what), TimeElapsedColumn()
    with Progress(*columns, console=console) as progress:
        task = progress.add_task(what, total=1)
        yield
        progress.advance(task)


def start(host: Host) -> Server:
    server = Server(host, CHAT_MODEL, plain=True)
    host.await_engines()
    # A server's first request is slow whatever is cached.
    ask(server, [{"role": "user", "content": "Say hello."}], max_tokens=2)
    return server


def run(host: Host) -> dict[str | None, Reply]:
    """The replies, by the tier that should have served each."""
    chat = long_chat()
    replies: dict[str | None, Reply] = {}
    with step("Starting vLLM, which can take a minute or two"):
        server = start(host)
    with step("Asking cold, then again"):
        replies[None] = ask(server, chat)
        replies["gpu"] = ask(server, chat)
    with step("Emptying vLLM's pool, and asking again"):
        host.settle()
        server.reset_pool()
        replies["ram"] = ask(server, chat)
    with step("Restarting vLLM and the keeper, and asking again"):
        host.settle()
        host.shut_down()
        replies["disk"] = ask(start(host), chat)
    return replies


def report(replies: dict[str | None, Reply]) -> list[str]:
    """Prints the table, and returns what went wrong."""
    cold, problems = replies[None], []
    table = Table("", box=box.SIMPLE_HEAD)
    for heading in ("first token", "tokens reused", "same reply"):
        table.add_column(heading, justify="right")
    for tier, reply in replies.items():
        name = f"from {TIERS[tier]}" if tier else "cold"
        reused = ", ".join(f"{count:,} ({TIERS[t]})" for t, count in reply.reused.items()) or "0"
        agrees = "-" if reply is cold else "yes" if reply.text == cold.text else "NO"
        table.add_row(name, f"{reply.first_token_seconds * 1000:,.0f} ms", reused, agrees)
        if list(reply.reused) != ([tier] if tier else []):
            problems.append(f"The request {name} reused {reused}.")
        if not reply.text or reply.text != cold.text:
            problems.append(f"The reply {name} was {reply.text!r}.")
    console.print(f"\nPrompt: {cold.prompt_tokens:,} tokens of the Apache license. {QUESTION}")
    console.print(f"Reply: {cold.text}")
    console.print(table)
    if not problems:
        pairs = (zip(cold.logprobs, reply.logprobs, strict=False) for reply in replies.values())
        drift = max(abs(a - b) for pair in pairs for a, b in pair)
        console.print(f"The replies agree. Their logprobs differ by at most {drift:.1g}.")
    return problems


def main() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    print(f"vllm serve {CHAT_MODEL} --kv-connector pendra\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="pendra-demo-") as folder:
        host = Host(folder)
        try:
            replies = run(host)
        except StartFailed as error:
            sys.exit(f"{error}\nvLLM didn't start. The end of its log is above.")
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        finally:
            for number in STOP_SIGNALS:  # A second Ctrl-C would leave a server running.
                signal.signal(number, signal.SIG_IGN)
            with step("Cleaning up"):
                host.shut_down()
    if problems := report(replies):
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
