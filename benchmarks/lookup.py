"""The scheduler's time to look up a 128K-token prompt, beside vLLM's own offloading."""

import contextlib
import copy
import itertools
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.kv_offload import base
from vllm.v1.request import Request

from pendra_vllm.engine.frontend.guard import VERDICT
from pendra_vllm.ipc import protocol as p
from pendra_vllm.rules.keys import block_keys_of
from pendra_vllm.rules.privacy import Reach
from tests.layouts.engine import Engine

from . import measure
from .disk import scratch_host

TOKENS = 128 * 1024 + 5
ROUNDS = 21


def look_up(connector: Any, request: Request, expected: int) -> tuple[float, float]:
    """Seconds in the scheduler's thread, and seconds until it has its answer."""
    began = time.perf_counter()
    busy = measure.timed(lambda: connector.on_new_request(request))
    while True:
        asked = time.perf_counter()
        tokens, _ = connector.get_num_new_matched_tokens(request, 0)
        busy += time.perf_counter() - asked
        connector.connector_scheduler._release_step()
        if hasattr(connector, "side"):
            connector.side.session.manager.lookups.step_ended()
        if tokens is not None:
            measure.require(tokens == expected, f"{tokens} tokens hit, not {expected}")
            return busy, time.perf_counter() - began
        time.sleep(0.001)  # As the engine does between empty steps.


def peer_of(ours: Any, request: Request) -> OffloadingConnector:
    config = copy.deepcopy(ours._vllm_config)
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": 2**28},
    )
    peer = OffloadingConnector(config, KVConnectorRole.SCHEDULER, ours._kv_cache_config)
    manager, context = peer.scheduler.manager, base.ReqContext("stored")
    keys, trigger = (
        [base.make_offload_key(h, 0) for h in request.block_hashes],
        base.StoreTrigger.ON_COMPUTE,
    )
    manager.on_new_request(context)
    manager.prepare_store(keys, context, trigger=trigger)
    manager.on_step_end(base.StepEndContext([base.CompletedTransfer(keys, context, trigger)]))
    manager.on_request_finished(context)
    return peer


def main() -> None:
    with scratch_host(Path("build")) as host, contextlib.ExitStack() as stack:
        os.environ["PENDRA_VLLM_HOME"] = str(host.home.path)
        host.start_keeper(PENDRA_KV_CACHE="memory")
        engine, ids = Engine(stack, "LBHNC", [{"kind": "full"}]), map(str, itertools.count(10**6))

        def new_request(seed: int) -> Callable[[], Request]:
            tokens = random.Random(seed).choices(range(49000), k=TOKENS)
            params = SamplingParams(max_tokens=1, extra_args={VERDICT: "public"})
            return lambda: Request(next(ids), tokens, params, None, block_hasher=engine.hasher)

        held, ours = new_request(0), engine.connector
        connection, peer = (
            engine.workers[0].worker.transfers.client.connection,
            peer_of(ours, held()),
        )
        keys = block_keys_of(base.make_offload_key(h, 0) for h in held().block_hashes)
        lease, answer = connection.request(p.Reserve([p.Span(keys, Reach.PRIVATE, 0, 0, b"")]))
        answer.result()
        connection.call(p.Release(lease, True), p.Done)
        rows = [["", "Pendra, ms", "vLLM's own, ms", "ratio"]]
        for name, request, expected in (("hit", held, TOKENS - 5), ("miss", new_request(1), 0)):
            rounds = [
                [look_up(c, request(), expected) for c in (ours, peer)] for _ in range(ROUNDS)
            ]
            for index, what in enumerate(("the scheduler's time", "until answered")):
                sides = [
                    [times[index] * 1000 for times in side] for side in zip(*rounds, strict=True)
                ]
                ratio = measure.spread(list(map(float.__truediv__, *sides)), ".2f")
                rows.append([f"{name}, {what}", *(measure.spread(s, ".2f") for s in sides), ratio])
    print(f"{TOKENS:,} tokens in blocks of 16, hashed beforehand. {measure.machine()}.")
    measure.print_table(*rows)


if __name__ == "__main__":
    main()
