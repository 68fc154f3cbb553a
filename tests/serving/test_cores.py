"""On a CPU, vLLM binds the model's threads to cores. Ours must not queue behind one of them."""

import os

import pytest

from ..support import threads
from ..support.models import model
from ..support.server import Server, prompt

CORES = sorted(os.sched_getaffinity(0))


@pytest.mark.slow
@pytest.mark.skipif(len(CORES) < 2, reason="It needs two cores.")
def test_copies_and_the_keeper_get_every_core_beside_a_bound_model(host):
    env = threads.VARIABLES | {
        "VLLM_CPU_OMP_THREADS_BIND": f"{CORES[0]},{CORES[1]}",
        "VLLM_ENABLE_V1_MULTIPROCESSING": None,
    }
    with Server(host, model("wide"), *threads.FLAGS, env=env, plain=True) as server:
        computed = server.complete(tokens := prompt("bound"))
        server.finish_stores()
        server.reset_pool()
        loaded, tiers = server.complete_from(tokens)
        assert tiers == {"ram": 1024}
        assert loaded.agrees_with(computed)
        found = threads.cores_by_thread(server)
        assert ["MainThread", 1] in found
        assert {cores for name, cores in found if name.startswith("pendra")} == {len(CORES)}
        # One for the store, and one that helped with the load, since the model was idle.
        assert sum(name.startswith("pendra-copy") for name, _ in found) == 2
        assert host.keeper().cpu_affinity() == CORES
