"""What the search for private markers costs, as a share of one `json.loads` of the same body."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pendra_vllm.engine.frontend.guard import Inspected, inspect

from . import measure

SIZES = {"200 B": 200, "20 KiB": 20 * 2**10, "2 MiB": 2 * 2**20, "8 MiB": 8 * 2**20}
MARKER = {"kv_transfer_params": {"pendra_private": True}}
CALL = {"id": "call_1", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
UNITS = {  # Each is repeated to fill a body.
    "small objects": [{"a": 1}],
    "short messages": [{"role": "user", "content": "Hi"}],
    "tool schemas": [{"type": "object", "description": "A place.", "properties": {}}],
    "tool calls": [{"role": "assistant", "tool_calls": [CALL]}],
    "tokens": list(range(9990, 10_010)),
    "one plain string": "x",
    "source code": Path(__file__).read_text(),
    "escaped non-ASCII": "\u4e2d\u6587",
    "JSON as the prompt": '{"id": 1, "name": "ab"}, ',
}


def body_of(unit: str | list, size: int, marked: bool) -> bytes:
    length = max(1, size * len(unit) // (len(json.dumps(unit)) - 2))
    filled = (unit * (length // len(unit) + 1))[:length]
    return json.dumps({"model": "model", "prompt": filled} | (MARKER if marked else {})).encode()


def share(body: bytes, marked: bool, path: str) -> float:
    """The least CPU time of each, in turns."""

    def seconds(work: Callable[[], object]) -> float:
        began = time.thread_time()
        for _ in range(1 + 10**6 // len(body)):
            work()
        return time.thread_time() - began

    def check() -> str:
        return inspect(Inspected(path, b"", body))

    measure.require((check() == "private") == marked, "the verdict was wrong")
    rounds = [(seconds(check), seconds(partial(json.loads, body))) for _ in range(7)]
    ours, parse = map(min, zip(*rounds, strict=True))
    return ours / parse


def main() -> None:
    rows = [["body", *SIZES, "2 MiB, marked /render"]]
    for name, unit in UNITS.items():
        row = [name]
        for size in SIZES.values():
            both = (share(body_of(unit, size, m), m, "/v1/completions") for m in (False, True))
            row.append(" / ".join(f"{value:.2f}" for value in both))
        rendered = share(body_of(unit, SIZES["2 MiB"], True), True, "/v1/completions/render")
        rows.append([*row, f"{rendered:.2f}"])
    print(f"Unmarked / marked. {measure.machine()}.")
    measure.print_table(*rows)


if __name__ == "__main__":
    main()
