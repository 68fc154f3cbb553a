"""The example Prometheus set-up and Grafana dashboard, with a real Prometheus."""

import contextlib
import json
import math
import re
import shutil
import subprocess

import httpx
import pytest
import yaml

from ..support.host import eventually
from ..support.models import ROOT
from ..support.server import free_port, prompt

EXAMPLES = ROOT / "examples" / "monitoring"
pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus")


@pytest.fixture(scope="module")
def query(server, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    shutil.copy(EXAMPLES / "alerts.yml", folder)
    config = (EXAMPLES / "prometheus.yml").read_text().replace("15s", "500ms")
    (folder / "prometheus.yml").write_text(config.replace("localhost:8000", server.url[7:]))

    def query(expression):
        with contextlib.suppress(httpx.TransportError):
            url = f"http://{address}/api/v1/query"
            reply = httpx.post(url, data={"query": expression}, trust_env=False)
            assert reply.status_code in (200, 503), reply.text
            found = reply.json()["data"]["result"] if reply.is_success else []
            return [series for series in found if not math.isnan(float(series["value"][1]))]
        return []

    command = ["prometheus", f"--web.listen-address={address}", "--config.file=prometheus.yml"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: query("pendra_kv_keeper_up"), 60)
            yield query
        finally:
            process.kill()


def test_promtool_accepts_the_config_and_the_rules():
    subprocess.run(["promtool", "check", "config", EXAMPLES / "prometheus.yml"], check=True)


def test_every_dashboard_query_returns_data(server, query):
    for number in range(2):
        for _ in ("miss", "hit"):
            server.complete(prompt(("dashboard", number), 330))
            server.host.settle()
            server.reset_pool()
        eventually(lambda: query("time() - timestamp(up) < 0.1"))
    panels = json.loads((EXAMPLES / "grafana-dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(expressions) >= len(panels) > 10
    for expression in expressions:
        filled = re.sub(r"\$__\w+", "5m", expression).replace("$instance", ".*")
        eventually(lambda filled=filled: query(filled), 10, filled)


def test_alerts_use_series_that_exist_and_one_fires_for_a_frozen_keeper(server, query):
    rules = yaml.safe_load((EXAMPLES / "alerts.yml").read_text())["groups"][0]["rules"]
    alerts = {rule["alert"]: rule["expr"] for rule in rules}
    for name in set(re.findall(r"(?:pendra_kv_|vllm:)\w+", " ".join(alerts.values()))):
        assert query(name), name
    assert [name for name, expression in alerts.items() if query(expression)] == []
    keeper = server.host.keeper()
    keeper.suspend()
    try:
        eventually(lambda: query(alerts["PendraKeeperDown"]))
    finally:
        keeper.resume()
