"""`pendra-vllm explain`: where two prompts part, what that costs, and what to move."""

import json
from array import array
from dataclasses import asdict, dataclass
from itertools import zip_longest
from pathlib import Path

from ...rules.divergence import MIN_MATCH, common_length
from ...rules.units import printable
from .messages import SAVED, Body, late_system_messages, system_text
from .tokenizers import Tokenizer

SHOWN_TOKENS = 40
_MOVED = (
    "With this chat template, vLLM moves each late system message to the top. Send its text in a "
    "user message, or serve with a --chat-template that takes system messages anywhere."
)
_UNSURE = (
    " That holds if their two `model` names are of one model: an adapter or another model shares "
    "nothing. Their server's --url, with its --api-key, tells which."
)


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
    for name in "tools documents chat_template_kwargs reasoning_effort response_format".split():
        if json.dumps(a.get(name)) != json.dumps(b.get(name)):
            return name
    if SAVED in a and SAVED in b:  # Name the part as the files have it.
        if system_text(a[SAVED].get("system")) != system_text(b[SAVED].get("system")):
            return "system"
        a, b = a[SAVED], b[SAVED]
    pairs = enumerate(zip(a.get("messages", ()), b.get("messages", ()), strict=False))
    return next((f"messages[{n}] ({two['role']})" for n, (one, two) in pairs if one != two), None)


def _moved_message(a: Body, b: Body, tokenizer: Tokenizer) -> str | None:
    """The first late system message that differs, if vLLM moves those to the top."""
    late = [
        [(n, system_text(turn["content"])) for n, turn in late_system_messages(saved).items()]
        for saved in (a.get(SAVED, {}), b.get(SAVED, {}))
    ]
    for one, two in zip_longest(*late, fillvalue=(0, "")):
        if one[1] != two[1] and tokenizer.moves_system_messages:
            return f"messages[{two[0] or one[0]}] (system)"
    return None


def _is_one_model(one: str | None, two: str | None, cards: dict[str, Body]) -> bool | None:
    """None if the server doesn't say. A request that names no model gets the server's first."""
    first = next(iter(cards), "")
    found = [cards.get(name or first) for name in (one, two)]
    if not all(found) and not (one and two):
        return True
    if not any(found):
        return None
    # An adapter's name is in its keys, so two names of one adapter share nothing.
    roots = [card and not card.get("parent") and card.get("root") for card in found]
    return found[0] == found[1] or bool(roots[0] and roots[0] == roots[1])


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
    a, b = tokenizer.as_served(a), tokenizer.as_served(b)
    one, two = tokenizer.render(a), tokenizer.render(b)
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
    at_top = found.field in ("tools", "system")
    if found.lost_tokens and not at_top and (late := _moved_message(a, b, tokenizer)):
        found.field, found.advice = late, _MOVED
    names = [str(body["model"]) if "model" in body else None for body in (a, b)]
    one_model = names[0] == names[1] or _is_one_model(names[0], names[1], tokenizer.models)
    other_salt = a.get("cache_salt") != b.get("cache_salt")
    if name := "cache_salt" if other_salt else "model" if one_model is False else None:
        found.lost_tokens, found.field = found.lost_tokens + parted, name
        found.advice = f"Their `{name}` differs, so they share nothing at all."
    elif one_model is None:
        found.advice += _UNSURE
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
        lines += [f'  {x:>6}  "{text}"' for x, text in texts.items() if text or len(x) == 1]
    lines += ["", f"Tokens lost: {found.lost_tokens:,}, which both have but B computes again."]
    print(*map(printable, [*lines, found.advice]), sep="\n")
