"""Sizes and durations, as people type and read them."""

import re
from fractions import Fraction

KIB, MIB, GIB = 2**10, 2**20, 2**30
GB = 10**9
DAY = 86_400
PAGE = 4096  # Direct I/O needs addresses, offsets and lengths to be multiples of this.

NUMBER = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_SIZES = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}
_SECONDS = {"s sec secs second seconds": 1, "m min mins minute minutes": 60}
_SECONDS |= {"h hr hrs hour hours": 3600, "d day days": DAY, "w week weeks": 7 * DAY}
_DURATIONS = {name: seconds for names, seconds in _SECONDS.items() for name in names.split()}


def parse_size(text: str) -> int | None:
    """Bytes, from lower-case text. `64g` is None: tools disagree on its base."""
    match = re.fullmatch(rf"{NUMBER} ?([a-z]+)", text)
    if match is None or match[2] not in _SIZES:
        return None
    return int(Fraction(match[1]) * _SIZES[match[2]])


def parse_duration(text: str) -> float | None:
    """Seconds, from lower-case text such as `8s`, `24 hours` or `1h 30m`."""
    part = rf"{NUMBER} ?([a-z]+) ?"
    parts = re.findall(part, text)
    if re.sub(part, "", text) or not parts or any(unit not in _DURATIONS for _, unit in parts):
        return None
    return sum(float(number) * _DURATIONS[unit] for number, unit in parts)


def show_size(size: int | None, *, decimal: bool = False) -> str:
    """Drives are sold in decimal units and memory in binary ones. None is a dash."""
    if size is None:
        return "-"
    base, suffix = (1000, "B") if decimal else (1024, "iB")
    for power in range(5, 0, -1):
        if size >= base**power:
            return f"{size / base**power:.1f}".removesuffix(".0") + f" {'KMGTP'[power - 1]}{suffix}"
    return f"{size} B"


def show_in_tiers(ram: int, disk: int) -> str:
    """In one kind of unit, or the same copies would seem to differ in size."""
    sizes = {"in RAM": ram, "on disk": disk}
    return " and ".join(f"{show_size(size)} {place}" for place, size in sizes.items() if size)


def show_exact_size(size: int) -> str:
    """The shortest spelling that reads back as this very size."""
    spellings = [f"{size}B"]
    for power, prefix in enumerate("KMGTP", 1):
        for unit, base in ((f"{prefix}B", 1000), (f"{prefix}iB", 1024)):
            spellings.append(f"{size / base**power:.6g}{unit}")
    exact = (s for s in spellings if parse_size(s.lower()) == size and not s.startswith("0."))
    return min(exact, key=len)


def show_duration(seconds: float) -> str:
    for unit, length in (("h", 3600), ("m", 60)):
        if seconds % length == 0:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:f}".rstrip("0").removesuffix(".") + "s"


def round_up(size: int, step: int = PAGE) -> int:
    return -(-size // step) * step


def printable(text: str) -> str:
    """Model names and paths are users' text, and stay text."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def show_count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"
