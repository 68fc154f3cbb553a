"""`pendra-vllm explain`: where two prompts part, what that costs, and what to move."""

import json
from array import array
from dataclasses import asdict, dataclass
from pathlib import Path

from ..rules.divergence import MIN_MATCH, common_length
from .output import printable
from .prompts import Body
from .tokenizers import Tokenizer

SHOWN_TOKENS = 40


@dataclass
class Explanation:
    tokens_a: int
    tokens_b: int
    position: int  # Tokens that they begin with alike.
    before: str = ""
    text_a: str = ""
    text_b: str = ""
    after: str = ""
    lost_tokens: int = 0
    field: str | None = None
    advice: str = ""


def _shared(a: list[int], b: list[int]) -> int:
    return common_length(array("i", a).tobytes(), array("i", b).tobytes(), array("i").itemsize)


def matches_again(a: list[int], b: list[int], parted: int) -> list[tuple[int, int, int]]:
    """The stretches of `b` past `parted` that `a` has too: the start in each, and the length."""
    starts = range(len(a) - MIN_MATCH, parted - 1, -1)  # Backwards, so that the first one stays.
    places = {hash(tuple(a[start : start + MIN_MATCH])): start for start in starts}
    found, at = [], parted
    while at + MIN_MATCH <= len(b):
        if (start := places.get(hash(tuple(b[at : at + MIN_MATCH])))) is None:
            at += 1
            continue
        length, most = 0, min(len(a) - start, len(b) - at)
        while length < most and a[start + length] == b[at + length]:
            length += 1
        found.append((start, at, length))
        at += max(length, 1)
    return found


def _field(a: Body, b: Body) -> str | None:
    """The first part of the requests that differs."""
    for name in (
        "tools",
        "documents",
        "chat_template_kwargs",
        "reasoning_effort",
        "response_format",
    ):
        if json.dumps(a.get(name)) != json.dumps(b.get(name)):
            return name
    pairs = enumerate(zip(a.get("messages", ()), b.get("messages", ()), strict=False))
    return next((f"messages[{n}] ({two['role']})" for n, (one, two) in pairs if one != two), None)


def _drops_turns(a: Body, b: Body) -> bool:
    one, two = a.get("messages", []), b.get("messages", [])
    first = next((n for n, turn in enumerate(two) if one[n : n + 1] != [turn]), len(two))
    return first < len(two) and two[first] in one[first + 1 :] and one[first] not in two[first:]


def _advice(found: Explanation, a: Body, b: Body, reordered: bool) -> str:
    if found.position == min(found.tokens_a, found.tokens_b):
        return "Nothing to move: the shorter prompt is the opening of the other, and is reused."
    if not found.lost_tokens:
        return "Nothing to move: all that they share comes first, and is reused."
    if found.field == "tools":
        return "Send the same tools, in the same order and with their keys in the same order."
    if _drops_turns(a, b):
        return "Earlier turns were dropped. Each trim is a miss, so trim seldom, and by a lot."
    if reordered:
        return "The same sections come in another order. Keep one order, the steadiest first."
    where = f" in {found.field}" if found.field else ""
    end = "the last message" if "messages" in a and "messages" in b else "the end of the prompt"
    return f"Move the text that changes{where} to {end}, after all that stays the same."


def explain(a: Body, b: Body, tokenizer: Tokenizer) -> Explanation:
    one, two = (
        body["prompt"] if isinstance(body.get("prompt"), list) else tokenizer.render(body)
        for body in (a, b)
    )
    parted = _shared(one, two)
    found = Explanation(len(one), len(two), parted, field=_field(a, b))
    stretches = matches_again(one, two, parted)
    end_a, end_b, _ = stretches[0] if stretches else (len(one), len(two), 0)

    def shown(tokens: list[int]) -> str:
        return tokenizer.text(tokens[:SHOWN_TOKENS]) + "…" * (len(tokens) > SHOWN_TOKENS)

    found.before = tokenizer.text(two[max(parted - 12, 0) : parted])
    found.text_a, found.text_b = shown(one[parted:end_a]), shown(two[parted:end_b])
    found.after = tokenizer.text(two[end_b : end_b + 12])
    found.lost_tokens = sum(length for _, _, length in stretches)
    moved = len(stretches) > 1 and stretches[0][0] - stretches[1][0] >= stretches[1][2]
    found.advice = _advice(found, a, b, moved)
    for name in ("cache_salt", "model"):
        if a.get(name) != b.get(name) and (name == "cache_salt" or (name in a and name in b)):
            found.lost_tokens, found.field = found.lost_tokens + parted, name
            found.advice = f"Their `{name}` differs, so they share nothing at all."
    return found


def show(found: Explanation, a: Path, b: Path, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(found), indent=2))
        return
    lines = [f"A: {a}, {found.tokens_a:,} tokens", f"B: {b}, {found.tokens_b:,} tokens", ""]
    if found.position == found.tokens_a == found.tokens_b:
        lines.append("They render to the same tokens.")
    else:
        where = f", in {found.field}" if found.field else ""
        lines += [f"They part at token {found.position:,}{where}.", ""]
        texts = {"before": found.before, "A": found.text_a, "B": found.text_b, "after": found.after}
        lines += [
            f'  {name:>6}  "{text}"' for name, text in texts.items() if text or len(name) == 1
        ]
    lines += ["", f"Tokens lost: {found.lost_tokens:,}, which both have but B computes again."]
    print(*map(printable, [*lines, found.advice]), sep="\n")
