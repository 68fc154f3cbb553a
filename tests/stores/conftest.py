import contextlib

import pytest

from .shared_rigs import SharedRig


@pytest.fixture(scope="package")
def running(tmp_path_factory):
    """One server of each kind, which is empty whenever it is asked for."""
    servers = {}

    def running(kind):
        if kind not in servers:
            servers[kind] = stack.enter_context(kind(tmp_path_factory.mktemp("store")))
        servers[kind].empty()
        return servers[kind]

    with contextlib.ExitStack() as stack:
        yield running


@pytest.fixture
def join():
    """Each call is another host."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **more: stack.enter_context(
            contextlib.closing(SharedRig(*args, **more))
        )
