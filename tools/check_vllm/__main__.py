"""Lists what has moved between the installed vLLM and another, of all that we rely on.

Exits with 0 if nothing has, 1 if something has, and 2 if it can't tell.
"""

import argparse
import gc
import sys
import textwrap
from pathlib import Path

from . import target
from .library import Library
from .moves import Comparison, Move
from .reliance import Reliance
from .uses import uses_in

ROOT = Path(__file__).parents[2]
_PLACES_SHOWN = 3
_LEGEND = """\
-x: only the installed vLLM has it.  +x: only the target has it.
?: matched by name alone, so our line may mean another object."""


def compare(ours: Path, installed: Path, other: Path) -> dict[str, list[Move]]:
    old = Library(installed, ours)
    return Comparison(Reliance(uses_in(ours), old), old, Library(other, ours)).sections()


def _show(move: Move, in_full: bool) -> str:
    lines = [f"  {move.name}{'?' * move.is_guess}: {move.change}"]
    by_weight = sorted(
        move.uses, key=lambda use: (use.how not in ("wrap", "override"), use.file, use.line)
    )
    if places := list(dict.fromkeys(f"{use.file}:{use.line}" for use in by_weight)):
        if not in_full and (more := places[_PLACES_SHOWN:]):
            places[_PLACES_SHOWN:] = [f"and {len(more)} more"]
        lines.append(f"      {' '.join(places)}")
    if in_full and move.diff:
        lines.append(textwrap.indent(move.diff, "      "))
    return "\n".join(lines)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m tools.check_vllm", description=__doc__)
    parser.add_argument("target", help="a version, or the folder of a checkout or a package")
    parser.add_argument("--full", action="store_true", help="show every place, and the diffs")
    options = parser.parse_args(arguments)
    try:
        installed = target.installed()
        other = target.locate(options.target, ROOT / "build" / "check-vllm")
        sections = compare(ROOT / "pendra_vllm", installed, other)
    except (target.NoVllm, OSError, SyntaxError, UnicodeError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"Installed: {installed}\nTarget:    {other}")
    for title, moves in sections.items():
        print(f"\n{title} ({len(moves)})", *(_show(x, options.full) for x in moves), sep="\n")
    print(f"\n{_LEGEND}" if sections else "\nNothing that we rely on has moved.")
    return int(bool(sections))


if __name__ == "__main__":
    gc.disable()  # The trees stay to the end, and looking them over takes a third of the time.
    sys.exit(main())
