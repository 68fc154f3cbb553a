"""Ours and the peers, each as a real `vllm serve` with a scratch folder of its own."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import httpx

from tests.support.host import Host, eventually
from tests.support.models import ROOT
from tests.support.server import PENDRA, Server, free_port, prompt

from . import measure

LMCACHE_BIN = ROOT / "build" / "lmcache" / "bin"


def _transfer(connector: str, extra: dict[str, object], **more: str) -> tuple[str, str]:
    config = {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return "--kv-transfer-config", json.dumps(config | more)


class Contender:
    """With no connector."""

    name = "no connector"
    has_ram = has_disk = False

    def __init__(
        self,
        folder: Path,
        model: str | Path,
        flags: Sequence[str],
        ram_gib: float = 1,
        rig: bool = True,
        uses_disk: bool = True,
    ) -> None:
        self.ram_bytes, self.has_disk = int(ram_gib * 2**30), self.has_disk and uses_disk
        self.host = Host(folder / re.sub(r"\W+", "-", self.name))
        self.saved = self.host.cache_dir
        self._model, self._flags, self._rig = model, flags, rig

    def _serve(self, connector: Sequence[str], **options: object) -> None:
        options = {"engines": 0, "rig": self._rig} | options
        self.server = Server(self.host, self._model, *self._flags, connector=connector, **options)

    def start(self) -> None:
        self._serve(())

    def rest(self) -> None:
        """Until its background work has ended, so that it can't slow another's turn."""
        measure.wait_for_idle_cores()

    def finish_writes(self) -> None:
        """Until all that is bound for the disk is there."""

    def empty_ram(self) -> None:
        """Leaves its copies on the disk alone, with no restart of the server."""
        raise NotImplementedError

    def free_disk(self) -> None:
        """For one that has no cap there. Its saved prompts must not be asked for again."""

    def log(self) -> str:
        """Of every start, even one that failed."""
        logs = sorted(self.host.folder.glob("server-*.log"))
        return "".join(path.read_text(errors="replace") for path in logs)

    def stop(self) -> None:
        self.host.shut_down()


class Pendra(Contender):
    name = "Pendra"
    has_ram = has_disk = True
    disk_cap = "20GB"

    def start(self) -> None:
        self.host.home.write_setting("disk_cap", self.disk_cap)
        self.host.home.write_setting("ram", f"{self.ram_bytes}B")
        self.host.home.write_setting("mode", "memory+nvme" if self.has_disk else "memory")
        self._serve(PENDRA, engines=1)

    def rest(self) -> None:
        super().rest()
        limit = self.host.status().tiers["ram"].limit_bytes
        measure.require(limit == self.ram_bytes, "memory is short, so Pendra gave RAM back")

    def finish_writes(self) -> None:
        self.host.settle()

    def empty_ram(self) -> None:
        """Not by a restart of the keeper, which would read ahead."""
        self.host.settle()
        self.host.run("config", "set", "ram", "off", "--yes")
        eventually(lambda: not self.host.status().tiers["ram"].held_bytes)
        self.host.run("config", "set", "ram", f"{self.ram_bytes}B")


class OwnRam(Contender):
    name = "vLLM RAM"
    has_ram = True

    def extra(self) -> dict[str, object]:
        return {"cpu_bytes_to_use": self.ram_bytes, "offload_prompt_only": False}

    def start(self) -> None:
        self._serve(_transfer("OffloadingConnector", self.extra()))

    def stop(self) -> None:
        super().stop()
        for name in set(re.findall(r"vllm_offload_[\w-]+\.mmap", self.log())):
            for path in Path("/dev/shm").glob(f"{name}*"):
                path.unlink()  # It leaves these behind.


class OwnRamSync(OwnRam):
    """Its quickest: it stores no generated tokens, and loads within the step, as others wait."""

    name = "vLLM RAM, sync"

    def extra(self) -> dict[str, object]:
        return super().extra() | {"sync_load_budget_bytes": 2**30, "offload_prompt_only": True}


class OwnDisk(OwnRam):
    name = "vLLM RAM + fs"
    has_disk = True

    def extra(self) -> dict[str, object]:
        tiers = [{"type": "fs", "root_dir": str(self.saved)}]
        return super().extra() | {"spec_name": "TieringOffloadingSpec", "secondary_tiers": tiers}

    def finish_writes(self) -> None:
        files = None
        while files != (files := self.host.files()):
            time.sleep(0.3)

    def empty_ram(self) -> None:
        self.server.reset_pool(reset_external=True)
        # It reads no file until a step has followed the reset.
        self.server.post("/v1/completions", {"prompt": prompt("step", 8), "temperature": 0})

    def free_disk(self) -> None:
        for folder in self.saved.glob("*_r0/*"):
            shutil.rmtree(folder)


class LmCache(Contender):
    name = "LMCache"
    has_ram = has_disk = True
    store: dict[str, object] | None = None  # In place of the disk.
    _process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        port, http_port = free_port(), free_port()
        self.saved.mkdir(exist_ok=True)
        env = {"LMCACHE_TRACK_USAGE": "false", "PYTHONPATH": str(Path(__file__).parent / "lmcache")}
        disk = {"type": "fs_native", "base_path": str(self.saved), "use_odirect": True}
        # It loads from disk only into free RAM, of which it keeps a fifth: too little at 1 GiB.
        size = self.ram_bytes / 2**30 if self._process is None else 3
        words = (
            f"server --host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {http_port} "
            f"--disable-observability --l1-size-gb {size} --l1-init-size-gb {math.ceil(size)} "
            "--eviction-policy LRU"
        ).split() + ["--l2-adapter", json.dumps(self.store or disk)] * self.has_disk
        with (self.host.folder / "lmcache.log").open("ab") as log:
            command = [LMCACHE_BIN / "lmcache", *words]
            self._process = subprocess.Popen(
                command, env=self.host.env | env, stdout=log, stderr=log
            )

        def answers() -> bool:
            measure.require(self._process and self._process.poll() is None, "LMCache has exited")
            with contextlib.suppress(httpx.TransportError):
                return bool(httpx.get(f"http://127.0.0.1:{http_port}/", trust_env=False))
            return False

        eventually(answers, 300, "LMCache's server")
        extra = {"host": "tcp://127.0.0.1", "port": port, "mp_transfer_mode": "lmcache_driven"}
        connector = _transfer(
            "LMCacheMPConnector",
            {f"lmcache.mp.{name}": value for name, value in extra.items()},
            kv_connector_module_path="lmcache_on_vllm_036",
        )
        self._serve(connector, env=env, plain=True, programs=LMCACHE_BIN)

    def stop(self) -> None:
        pids = [p.pid for s in self.host.servers for p in s.process.children(recursive=True)]
        super().stop()
        if self._process is not None:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            self._process.kill()
            self._process.wait()
        for path in (path for pid in pids for path in Path("/dev/shm").glob(f"lmcache_kv_{pid}_*")):
            path.unlink()  # On a CPU it leaves its whole pool behind.


CONTENDERS = {
    "pendra": Pendra,
    "none": Contender,
    "ram": OwnRam,
    "ram-sync": OwnRamSync,
    "fs": OwnDisk,
    "lmcache": LmCache,
}
