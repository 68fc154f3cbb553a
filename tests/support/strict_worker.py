"""Puts a worker on the strict stand-in for CUDA. A real server imports it as a worker extension.

There a test reaches the card through a folder: it reads `state.json`, and writes `fault`.
"""

import contextlib
import json
import os
import threading
import time
from pathlib import Path
from unittest.mock import patch

from .host import eventually
from .models import ROOT

FLAGS = ("--worker-extension-cls", f"{__name__}.StrictWorker")


class StrictWorker:
    pass


@contextlib.contextmanager
def strict_cards(prepare=lambda card: None):
    """Yields the cards of the workers that start meanwhile."""
    from pendra_vllm.engine.connector.worker import devices
    from pendra_vllm.engine.connector.worker.side import WorkerSide

    from .strict_cuda import StrictCard, watch_unmapping

    cards, real = [], dict(vars(WorkerSide))

    def start(worker, find_runtime):
        if not hasattr(worker, "card"):
            cards.append(card := StrictCard())
            card.hold_pool(worker.pool.groups[0][0].untyped_storage())
            prepare(card)
            worker.card = card
        with patch.object(devices, "open_device", lambda *_: worker.card):
            return real["start"](worker, find_runtime)

    def begin_step(worker, step):
        real["begin_step"](worker, step)
        if step is not getattr(worker, "last_step", None):  # On a CPU it comes twice.
            worker.card.begin_step()
        worker.last_step = step

    def take_results(worker):
        worker.card.end_step()
        return real["take_results"](worker)

    methods = dict(start=start, begin_step=begin_step, take_results=take_results)
    with patch.multiple(WorkerSide, **methods), watch_unmapping(cards):
        yield cards
    for card in cards:
        card.close()


class RemoteCard:
    """The test's side."""

    def __init__(self, folder, **attributes):
        self._folder = folder
        self.variables = {
            "PYTHONPATH": str(ROOT),
            "STRICT_CARD": json.dumps([str(folder), attributes]),
        }

    def state(self):
        (path := self._folder / "state.json").unlink(missing_ok=True)
        eventually(path.exists)
        return json.loads(path.read_text())

    def allow_pinning(self, allowed):
        flag = self._folder / "no pinning"
        flag.unlink(missing_ok=True) if allowed else flag.touch()

    def fail_next(self, call):
        (self._folder / f"fault {call}").touch()

    def has_failed(self, call):
        return not (self._folder / f"fault {call}").exists()


def _serve(folder, attributes):
    def fault(call):
        with contextlib.suppress(FileNotFoundError):
            (folder / f"fault {call}").unlink()
            raise ValueError(f"injected into {call}")

    def publish(card):
        while not time.sleep(0.02):
            if not (folder / "state.json").exists():
                pinned = sum(card.registered.copy().values())
                state = dict(violations=card.violations, counts=dict(card.counts), pinned=pinned)
                (folder / "state.new").write_text(json.dumps(state))
                (folder / "state.new").rename(folder / "state.json")

    def prepare(card):
        card.fault = fault
        card.store_delay = attributes.get("store_delay", 0)
        card.corrupts = lambda copy: attributes.get("corrupts", False)
        card.may_register = lambda: not (folder / "no pinning").exists()
        threading.Thread(target=publish, args=(card,), daemon=True).start()

    def identify_late(*args):
        eventually(lambda: not (folder / "still hashing").exists(), 600)
        return identify(*args)

    from pendra_vllm.engine.connector.scheduler import session

    identify, session.identify = session.identify, identify_late
    return strict_cards(prepare)


if "STRICT_CARD" in os.environ:
    _folder, _attributes = json.loads(os.environ["STRICT_CARD"])
    (_patches := _serve(Path(_folder), _attributes)).__enter__()
