"""Weights that change under a running engine, and calls that only look as if they might."""

import json
import subprocess
import sys

import pytest

from ..support.models import ROOT, model
from ..support.server import RIG_ENV, Server, prompt
from ..support.updates import reload, updated_weights


def test_a_replica_that_updates_its_weights_shares_nothing_and_erases_nothing(host, tmp_path):
    tokens = prompt("update")
    server, sibling = Server(host, model("llama")), Server(host, model("llama"))
    old = server.complete(tokens)
    server.post("/sleep", params={"level": 1})  # With its stores still in flight.
    server.post("/wake_up")
    server.complete(tokens)
    reload(server, model("llama"))
    assert server.complete_from(tokens)[1] == {"gpu": 1024}, "the same weights cost nothing"
    host.settle()
    files = host.files()

    reload(server, updated_weights(tmp_path))  # The pool still holds the old weights' blocks.
    new = server.complete(tokens)
    assert (new.reused, new.agrees_with(old)) == (0, False)
    server.post("/pause")
    server.post("/resume")
    answer, tiers = server.complete_from(tokens)
    assert (tiers, answer.agrees_with(new)) == ({"ram": 1024}, True)
    server.complete(later := prompt("under the new weights"))
    host.restart_keeper()
    assert host.files() == files
    answer, tiers = sibling.complete_from(tokens)
    assert (tiers, answer.agrees_with(old)) == ({"disk": 1024}, True)
    assert sibling.complete(later).reused == 0

    server.post("/sleep", params={"level": 2})
    server.post("/wake_up")
    reload(server, model("llama"))
    answer, tiers = server.complete_from(tokens)
    assert (tiers, answer.agrees_with(old)) == ({"ram": 1024}, True)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_a_trainer_in_the_engines_process_never_hits_or_saves_under_other_weights(host, dtype):
    command = [sys.executable, "-m", "tests.support.trainer", model("llama"), dtype]
    done = subprocess.run(command, cwd=ROOT, env=host.env | RIG_ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("{"))
    adapters = {
        "with an adapter that was swapped out and in": 1024,
        "after an edit of the adapter": 0,
    }
    assert json.loads(line) == {
        "cold": 0,
        "from the pool, after calls that only read": 1024,
        "from RAM, after a reset": 1024,
        "after an edit and a reset": 0,
        "again, under the edited weights": 1024,
        "after an edit with no reset": 0,
        "first prompt, under the loaded weights": 1024,
        "prompts of the edited weights, under the loaded ones": 0,
        "under a hook": 0,
        "after an edit in mid-request": 0,
        "files of the edited weights": 0,
        "after an edit, a step, and then a call that only reads": 0,
    } | (adapters if dtype == "float32" else {})
