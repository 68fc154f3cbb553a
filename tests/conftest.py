import contextlib
import shutil

import pytest

try:
    from hypothesis import settings
except ModuleNotFoundError:
    pass  # tests/gpu runs on hosts that have only torch, numpy and pytest.
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@contextlib.contextmanager
def scratch_host(folder):
    from .support.host import Host

    with Host(folder) as host:
        yield host
    shutil.rmtree(host.cache_dir, ignore_errors=True)
    log = host.home.log_file
    assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture
def host(tmp_path):
    with scratch_host(tmp_path) as host:
        yield host


@pytest.fixture(scope="module")
def shared_host(tmp_path_factory):
    with scratch_host(tmp_path_factory.mktemp("host")) as host:
        yield host
