import contextlib
import gc
import os
import threading
from unittest.mock import patch

import pytest

from pendra_vllm.admin.clear import clear
from pendra_vllm.ipc.protocol import Clear

from ..support.host import eventually


@pytest.fixture(scope="module")
def harness(shared_host):
    """Imported late: that is slow, and vLLM sets variables that servers would inherit."""
    shared_host.env["PENDRA_KV_RAM"] = "128MiB"
    variables = shared_host.env | {"VLLM_CONFIGURE_LOGGING": "0"}
    with patch.dict(os.environ, variables, clear=True):
        from . import engine

        threads = engine.torch.get_num_threads()
        engine.torch.set_num_threads(1)
        shared_host.start_keeper()
        with patch.dict(vars(engine.engine.utils)):
            yield engine
    engine.torch.set_num_threads(threads)
    engine._model_config.cache_clear()
    gc.collect()  # The workers' copy threads end with their engines.


@pytest.fixture
def host(harness, shared_host):
    clear(shared_host.home, Clear())
    return shared_host


def clients():
    return {thread for thread in threading.enumerate() if thread.name == "pendra-client"}


@pytest.fixture(scope="module")
def start(harness):
    @contextlib.contextmanager
    def start(**case):
        with contextlib.ExitStack() as stack:
            # One that outlives its engine, or a refused start, would keep starting keepers.
            before = clients()
            stack.callback(eventually, lambda: clients() <= before, what="the clients' end")
            yield harness.Engine(stack, **case)

    return start
