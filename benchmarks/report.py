"""Writes the samples as a table and a plot."""

import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .workloads import Samples

OURS = "Pendra"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.2f}"


def _cell(values: list[float], ours: list[float] | None) -> str:
    low, median, high = np.percentile(values, (25, 50, 75))
    ratio = f"; {np.median(ours) / median:.2f}" if ours and ours is not values else ""
    return f"{_figure(median)} ({_figure(low)}-{_figure(high)}){ratio}"


def table(samples: Samples) -> str:
    rows, names = (list(dict.fromkeys(part)) for part in zip(*samples, strict=True))
    names.sort(key=lambda name: name != OURS)
    lines = [["", "n", *names], ["---"] * (len(names) + 2)]
    for row in rows:
        found = [samples.get((row, name)) for name in names]
        ours = samples.get((row, OURS))
        count = str(max(len(values or ()) for values in found))
        lines.append([row, count, *(_cell(values, ours) if values else "-" for values in found)])
        if row.startswith("chat, first token"):
            tails = (_figure(np.percentile(values, 99)) if values else "-" for values in found)
            lines.append([f"{row}, p99", count, *tails])
    key = f"Median (quartiles); then {OURS}'s median as a ratio to it."
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + f"\n\n{key}\n"


def plot(samples: Samples, path: Path) -> None:
    rows = [row for row in dict.fromkeys(row for row, _ in samples) if "pool hit" not in row]
    columns = min(len(rows), 3)
    figure = Figure((4.6 * columns, 2 * -(-len(rows) // columns)), layout="constrained")
    for place, row in enumerate(rows, 1):
        axes = figure.add_subplot(-(-len(rows) // columns), columns, place)
        found = {name: values for (of, name), values in samples.items() if of == row}
        low, median, high = np.array([np.percentile(v, (25, 50, 75)) for v in found.values()]).T
        colours = ["#1f6feb" if name == OURS else "#a8b1bb" for name in found]
        axes.barh(list(found), median, xerr=(median - low, high - median), color=colours)
        axes.set_title(row, fontsize=10, loc="left")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def write(samples: Samples, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    raw = [{"what": row, "who": name, "samples": v} for (row, name), v in samples.items()]
    (folder / "samples.json").write_text(json.dumps(raw))
    (folder / "table.md").write_text(table(samples))
    plot(samples, folder / "plot.png")
