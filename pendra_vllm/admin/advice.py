"""Turns the keeper's forecasts into rows and sentences, for `advise` and the console alike."""

from collections.abc import Iterator
from typing import NamedTuple

from ..ipc import protocol as p
from ..ipc.home import Home
from ..rules.units import show_size
from .control import call

LEAST_REQUESTS, LEAST_SAMPLED_BLOCKS = 200, 1000
WORTH_A_CHANGE, NEGLIGIBLE = 0.03, 0.01  # Shares of the prompts' tokens.
TIMES = {0.5: "half", 1: "now", 2: "twice", 4: "four times"}
NAMES = {"ram": "RAM", "disk": "disk"}
SETTINGS = {"ram": "ram", "disk": "disk_cap"}


class Row(NamedTuple):
    """One tier at another size, with the other as it is."""

    tier: str
    factor: float
    size_bytes: int
    reuse: float  # The share of the prompts' tokens.
    from_memory: float  # The same, of the pool and RAM alone.

    @property
    def size(self) -> str:
        return show_size(self.size_bytes)


class Note(NamedTuple):
    code: str  # For scripts.
    text: str


def fetch_advice(home: Home) -> p.Advice | None:
    return call(home, p.GetAdvice(), p.Advice)


def _has_seen_enough(advice: p.Advice) -> bool:
    return advice.requests >= LEAST_REQUESTS and advice.sampled_blocks >= LEAST_SAMPLED_BLOCKS


def rows(advice: p.Advice) -> list[Row]:
    """None for a tier that is off, and none at all from too little traffic or under a cap."""
    found = []
    for tier, size in (("ram", advice.ram_bytes), ("disk", advice.disk_bytes)):
        for each in (
            advice.forecasts if size and _has_seen_enough(advice) and not advice.capped else ()
        ):
            own, other = (each.ram, each.disk) if tier == "ram" else (each.disk, each.ram)
            if other == 1:
                found.append(Row(tier, own, int(own * size), each.reuse, each.from_memory))
    return sorted(found, key=lambda row: (row.tier != "ram", row.factor))


def notes(advice: p.Advice) -> list[Note]:
    """What limits the figures, and then what to change."""
    table = rows(advice)
    found = list(_limits(advice, table))
    for tier in NAMES:
        if own := {row.factor: row for row in table if row.tier == tier}:
            found.append(_change(advice, own))
    if any(note.code == "disk_too_small" for note in found):  # It has said what to change.
        return [note for note in found if note.code not in ("less_disk", "keep_disk")]
    return found


def _limits(advice: p.Advice, table: list[Row]) -> Iterator[Note]:
    if not _has_seen_enough(advice):
        yield Note(
            "too_little_traffic",
            f"Too little traffic to tell: {advice.requests:,} requests and "
            f"{advice.sampled_blocks:,} sampled blocks since the keeper started or a size changed. "
            f"It takes {LEAST_REQUESTS:,} and {LEAST_SAMPLED_BLOCKS:,}.",
        )
    if advice.capped:
        yield Note(
            "tenant_cap",
            f"A tenant has met tenant_cap ({', '.join(NAMES[x] for x in advice.capped)}), so "
            "there is no forecast. A higher cap or a larger tier gives it more.",
        )
    for tier, size in (("ram", advice.ram_bytes), ("disk", advice.disk_bytes)):
        if not size:
            text = f"The {NAMES[tier]} tier isn't in use, so it has no forecast."
            yield Note(f"{tier}_off", f"{text} See `pendra-vllm status`.")
    memory = advice.pool_bytes + advice.ram_bytes
    added = max((row.reuse - row.from_memory for row in table if row.factor == 1), default=0)
    if 0 < advice.disk_bytes <= memory and added < WORTH_A_CHANGE:
        yield Note(
            "disk_too_small",
            f"The disk cap, {show_size(advice.disk_bytes)}, is too small to add to "
            f"RAM: it repeats the pool and RAM, which hold {show_size(memory)}. "
            "It helps mostly after a restart. For more, raise disk_cap well past that.",
        )
    if advice.disk_bytes and (advice.write_share < 1 or advice.unwritten_blocks):
        yield Note(
            "write_budget",
            f"The write budget binds: {advice.unwritten_blocks:,} blocks weren't saved, and it "
            f"takes {advice.write_share:.0%} of new ones now. A larger disk would get no more "
            "writes. Raise disk_writes, if the drive can take the wear.",
        )


def _change(advice: p.Advice, by_factor: dict[float, Row]) -> Note:
    half, now, twice, most = (by_factor[factor] for factor in TIMES)
    tier, name = now.tier, NAMES[now.tier]

    def gain(row: Row, over: Row) -> float:
        return max(row.reuse - over.reuse, row.from_memory - over.from_memory)

    def command(row: Row) -> str:
        return f"`pendra-vllm config set {SETTINGS[tier]} {row.size.replace(' ', '')}`"

    def fits(row: Row) -> bool:
        return tier != "ram" or row.size_bytes <= advice.spare_bytes

    stops_short = gain(most, twice) < WORTH_A_CHANGE or not fits(most)
    best = twice if stops_short and gain(twice, now) >= WORTH_A_CHANGE else most
    if gain(best, now) >= WORTH_A_CHANGE:
        effect = f"reused {best.reuse:.0%} instead of {now.reuse:.0%}"
        if best.reuse - now.reuse < WORTH_A_CHANGE:
            effect = f"served {best.from_memory:.0%} from memory instead of {now.from_memory:.0%}"
        how = f": {command(best)}"
        if not fits(best):
            how = f", but this host can spare only {show_size(advice.spare_bytes)}"
        text = f"{TIMES[best.factor].capitalize()} the {name} would have {effect}{how}."
        return Note(f"more_{tier}", text)
    if advice.computed_bytes < now.size_bytes + advice.pool_bytes * (tier == "ram"):
        text = f"Too little traffic to fill the {name} so far. Ask again once it has."
        return Note(f"{tier}_not_filled", text)
    if gain(now, half) < NEGLIGIBLE:
        text = f"Half the {name} would have done as well, restarts aside: {command(half)}."
        return Note(f"less_{tier}", text)
    return Note(f"keep_{tier}", f"More {name} would have added little. Leave it as it is.")
