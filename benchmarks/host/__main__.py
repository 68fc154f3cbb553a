"""What the connector and the keeper cost on a GPU host, beside vLLM's own offloading.

It runs vLLM's scheduler, the real connectors and a real keeper. The cards, the memory and the drive
are modelled: they take time, and move no bytes. Times are CPU time, unless a row is a wait.
"""

import argparse
import contextlib
import json
import logging
import os
import sys
import tempfile
from pathlib import Path

from tests.support.host import Host

from .hosts import EIGHT, ONE

PARTS = (
    "steps first_hit_after_a_restart silent_keeper keeper_load disk_loads "
    "prefill_into_an_empty_tier"
).split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print a list of rows")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options, rows = parser.parse_args(), []
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,  # Only headers are written.
        Host(Path(folder), PENDRA_KV_KEEPER="external") as home,
        contextlib.redirect_stdout(sys.stderr) if options.json else contextlib.nullcontext(),
    ):
        home.home.write_setting("disk_cap", "4TB")
        for name in [name for name in os.environ if name.startswith("PENDRA_")]:
            del os.environ[name]
        os.environ.update(home.env, VLLM_CONFIGURE_LOGGING="0")
        logging.getLogger("vllm").setLevel(logging.ERROR)
        logging.getLogger("vllm.pendra").setLevel(logging.WARNING)
        from .scenarios import Scenarios  # Late, since vLLM reads its variables on import.

        print(f"{'':7}{'ours':>8}{'peer':>8}{'target':>8}")
        for part in options.parts:
            for host in (ONE, EIGHT):
                for row in getattr(Scenarios(home, host), part)():
                    rows.append(row := row._replace(name=f"{host.name}: {row.name}"))
                    figures = (row.ours, row.peer, row.target)
                    cells = "".join(f"{'-' if x is None else f'{x:.3g}':>8}" for x in figures)
                    words = f"{row.unit:<7}{row.name}" + f" ({row.note})" * bool(row.note)
                    print(f"{'met' if row.met else 'MISSED':7}{cells} {words}", flush=True)
    if options.json:
        print(json.dumps([row._asdict() for row in rows], indent=2))


if __name__ == "__main__":
    main()
