"""One server for all that looks at the cache. Its name is hostile, and it wants an API key."""

import pytest

from ..conftest import scratch_host
from ..support.models import model
from ..support.server import Server

NAME = "<img src=x onerror=alert(1)>[bold]\x1b[31m"
API_KEY = "letmein"


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with scratch_host(tmp_path_factory.mktemp("host")) as host:
        flags = ("--api-key", API_KEY, "--served-model-name", NAME, "model")
        server = Server(host, model("llama"), *flags)
        server.http.headers["Authorization"] = f"Bearer {API_KEY}"
        yield server
