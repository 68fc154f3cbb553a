"""Writes the samples as a table and a plot."""

import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from . import measure
from .workloads import Samples

OURS = "Pendra"
UNPLOTTED = ("pool hit", "miss")
ON_A_CPU = "With no GPU, vLLM's own offloading copies through the CPU rig's memmove."


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.2f}"


def _pooled(starts: Sequence[Samples]) -> Samples:
    pooled: Samples = {}
    for key, values in chain.from_iterable(start.items() for start in starts):
        pooled.setdefault(key, []).extend(values)
    return pooled


def _median(values: list[float]) -> str:
    low, median, high = map(_figure, np.percentile(values, (25, 50, 75)))
    return f"{median} ({low}-{high})"


def _ratio(starts: Sequence[Samples], row: str, name: str) -> str:
    """Taken within each round, since a shared machine's speed drifts by the minute."""
    pairs = ((s[row, OURS], s[row, name]) for s in starts if {(row, OURS), (row, name)} <= s.keys())
    ratios = [np.median(np.divide(ours, theirs)) for ours, theirs in pairs if all(theirs)]
    if len(ratios) == 1:
        return f"{ratios[0]:.2f}"
    return measure.spread(ratios, ".2f") if ratios else "-"


def _markdown(heading: list[str], lines: list[list[str]]) -> str:
    return "".join(
        f"| {' | '.join(line)} |\n" for line in (heading, ["---"] * len(heading), *lines)
    )


def table(starts: Sequence[Samples]) -> str:
    samples = _pooled(starts)
    rows, names = (list(dict.fromkeys(part)) for part in zip(*samples, strict=True))
    peers, figures = [name for name in names if name != OURS], []
    for row in rows:
        found = [samples.get((row, name)) for name in (OURS, *peers)]
        count = str(max(len(values or ()) for values in found))
        figures.append([row, count, *(_median(values) if values else "-" for values in found)])
        if row.startswith("chat") and "first token" in row:
            tails = (_figure(np.percentile(values, 99)) if values else "-" for values in found)
            figures.append([f"{row}, p99", count, *tails])
    ratios = [[row, *(_ratio(starts, row, name) for name in peers)] for row in rows]
    return (
        f"Medians (quartiles), with each server started {len(starts)}x:\n\n"
        f"{_markdown(['', 'n', OURS, *peers], figures)}\n"
        f"{OURS} to each: the median of the rounds' ratios, in the middle start (least-most):\n\n"
        f"{_markdown(['', *peers], ratios)}\n{ON_A_CPU}\n"
    )


def plot(samples: Samples, path: Path) -> None:
    rows = [
        row
        for row in dict.fromkeys(row for row, _ in samples)
        if not any(map(row.count, UNPLOTTED))
    ]
    names, columns = dict.fromkeys(name for _, name in samples), min(len(rows), 3)
    figure = Figure((4.6 * columns, 2 * -(-len(rows) // columns)), layout="constrained")
    for place, row in enumerate(rows, 1):
        axes = figure.add_subplot(-(-len(rows) // columns), columns, place)
        found = {name: samples[row, name] for name in names if (row, name) in samples}
        low, median, high = np.array([np.percentile(v, (25, 50, 75)) for v in found.values()]).T
        colours = ["#1f6feb" if name == OURS else "#a8b1bb" for name in found]
        axes.barh(list(found), median, xerr=(median - low, high - median), color=colours)
        axes.set_title(row, fontsize=9, loc="left")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Medians and quartiles. {ON_A_CPU}", fontsize=10)
    figure.savefig(path, dpi=90)


def write(starts: Sequence[Samples], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    raw = [
        {"start": number, "what": row, "who": name, "samples": values}
        for number, start in enumerate(starts)
        for (row, name), values in start.items()
    ]
    (folder / "samples.json").write_text(json.dumps(raw))
    (folder / "table.md").write_text(table(starts))
    plot(_pooled(starts), folder / "plot.png")
