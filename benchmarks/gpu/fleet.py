"""Starts the contenders side by side on one card, and keeps their logs."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from ..contenders import Contender


def _first_error(log: str) -> str | None:
    """With the calls that led to it. What follows it is only the news that an engine died."""
    lines = [line[:300] for line in log.splitlines() if "WARNING" not in line]
    for number, line in enumerate(lines):
        if re.search(r"[\])] [\w.]*(Error|Exception)(: |$)|^[\w.]*(Error|Exception)\b", line):
            return "\n".join(lines[max(number - 8, 0) : number + 2])
    return None


def _keep_logs(contender: Contender, logs: Path) -> None:
    (logs / f"{contender.host.folder.name}.log").write_text(contender.log())
    with contextlib.suppress(FileNotFoundError):
        shutil.copy(contender.host.home.log_file, logs / "keeper.log")


@contextlib.contextmanager
def serving(
    contenders: Sequence[Contender], seconds: float, logs: Path
) -> Iterator[list[Contender]]:
    """Gives those that started within `seconds`."""
    logs.mkdir(parents=True, exist_ok=True)
    began, started = time.time(), []
    with ThreadPoolExecutor(2 * len(contenders) + 1) as threads:
        try:
            threads.submit(os.sync)  # Or the weights would still be going to the disk later.
            starts = {contender: threads.submit(contender.start) for contender in contenders}
            late = wait(starts.values(), seconds).not_done
            for contender, start in starts.items():
                if start in late or start.exception():
                    log, what = contender.log(), "in time" if start in late else "at all"
                    cause = _first_error(log) or log[-1500:] or repr(start.exception(0))
                    print(f"{contender.name} didn't start {what}:\n{cause}\n")
                    contender.stop()
                else:
                    started.append(contender)
            print(f"{len(started)} servers started in {time.time() - began:.0f} s. Logs: {logs}")
            yield started
        except Exception:
            for contender in started:
                if error := _first_error(contender.log()):
                    print(f"{contender.name}'s first error:\n{error}\n")
            raise
        finally:
            for contender in contenders:
                _keep_logs(contender, logs)
            list(threads.map(lambda contender: contender.stop(), contenders))
