"""An engine's link to a real keeper that has stopped reading."""

from concurrent.futures import ThreadPoolExecutor

from pendra_vllm.ipc import protocol as p
from pendra_vllm.rules.privacy import Reach

from ..support.borrower import Borrower, keys_of


def test_asking_never_waits_and_frames_arrive_whole_and_in_order(host):
    keeper = host.start_keeper()
    keys = keys_of("far more than a socket holds", 40_000)
    with Borrower(host) as engine, ThreadPoolExecutor(4) as threads:

        def ask(number):
            lookup = engine.connection.request(p.Lookup(keys[: 40_000 >> number % 16], Reach.ANY))[
                1
            ]
            lease, _ = engine.connection.request(
                p.Reserve([p.Span(keys_of(number, 1), Reach.PRIVATE, number, 0, b"")])
            )
            engine.connection.notify(p.Release(lease))  # Were it to overtake, the lease would stay.
            return lookup

        keeper.suspend()
        try:
            asked = list(threads.map(ask, range(32), timeout=30))
        finally:
            keeper.resume()
        asked += threads.map(ask, range(32, 64))  # While the backlog drains.
        for number, lookup in enumerate(asked):
            assert len(lookup.result(30).tiers) == 40_000 >> number % 16
        status = engine.connection.call(p.GetStatus(), p.Status)
        assert (status.tiers["ram"].held_bytes, status.skipped_stores["ram"]) == (0, {"late": 64})
