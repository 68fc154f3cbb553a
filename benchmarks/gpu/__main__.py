"""The GPU tests, the copies and real servers, in under 8 minutes and with no download."""

import argparse
import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch

from tests.support.models import ROOT

from .. import measure
from ..disk import add_folder_option

SECONDS, CLEAN_UP_SECONDS = 440, 15
# The seconds that earlier parts must leave to each.
PARTS = {"tests": 0, "copies": 60, "servers": 240}


def _end(process: psutil.Popen) -> None:
    """Its servers go first, so that its own clean-up has nothing to wait for."""
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(psutil.TimeoutExpired):
        process.wait(CLEAN_UP_SECONDS)
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()


def _run(words: list[str], seconds: float) -> str:
    """Returns how it went."""
    command, env = [sys.executable, "-m", *words], os.environ | {"PYTHONUNBUFFERED": "1"}
    process = psutil.Popen(command, cwd=ROOT, env=env, start_new_session=True)
    try:
        return "FAILED" if process.wait(max(seconds, 0)) else "passed"
    except psutil.TimeoutExpired:
        return "RAN OUT OF TIME"
    finally:
        if process.is_running():
            _end(process)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--logs", type=Path, default=os.environ.get("OUT") or "build/bench-gpu")
    parser.add_argument("--seconds", type=measure.positive, default=SECONDS, help="for all parts")
    add_folder_option(parser)
    parser.add_argument("flags", nargs="*", help="after --, more flags for each `vllm serve`")
    return parser.parse_args()


def main() -> None:
    options, began = _options(), time.time()
    deadline = began + options.seconds
    # SIGINT too: in a background job the parts would inherit it as ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, {measure.machine()}.")
    else:
        print("No GPU. This is a rehearsal on a CPU, and its figures say nothing of a GPU.")
    folders = (str(folder.resolve()) for folder in (options.folder, options.logs))
    commands = {
        "tests": ["pytest", "tests/gpu", "-q"],
        "copies": ["benchmarks.transfer"],
        "servers": ["benchmarks.gpu.servers", str(deadline), *folders, *options.flags],
    }
    parts, outcomes = [part for part in PARTS if part in options.parts], {}
    for place, part in enumerate(parts, 1):
        print(f"\n== {part}, from {time.time() - began:.0f} s", flush=True)
        kept = sum(PARTS[later] for later in parts[place:]) * options.seconds / SECONDS
        outcomes[part] = _run(commands[part], deadline - kept - time.time())
    summary = ", ".join(f"{part} {outcome}" for part, outcome in outcomes.items())
    print(f"\n== After {time.time() - began:.0f} s: {summary}.")
    sys.exit(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    main()
