"""A scratch home, with the `pendra-vllm` command and the keeper that belong to it."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from pendra_vllm.admin.control import fetch_status
from pendra_vllm.ipc.home import Home

BIN = Path(sys.executable).parent
KEEPER = "from pendra_vllm.cli.app import app; app(['keeper'])"


def eventually(check, seconds=20, what=None):
    """Returns the first true result."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"timed out: {what or check}"
        time.sleep(0.02)
    return result


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Host:
    def __init__(self, folder, **variables):
        self.folder = Path(folder)
        self.home = Home(self.folder / "home")
        self.cache_dir = self.home.path / "kvcache"
        self.programs = BIN
        self.servers = []
        self._keepers = []
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PENDRA_")}
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every start compiles again.
        # A cap of its own, so that the drive's size doesn't decide whether the tier runs.
        self.env = inherited | {"PENDRA_VLLM_HOME": str(self.home.path)} | variables
        self.home.create()
        self.home.write_setting("disk_cap", "4GB")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shut_down()

    def run(self, *args, check=True, **variables):
        command = [self.programs / "pendra-vllm", *map(str, args)]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run(command, env=self.env | variables, **options)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def json(self, *args, **variables):
        return json.loads(self.run(*args, "--json", check=False, **variables).stdout)

    def status(self):
        """As `status --json` has it, without starting a process."""
        with contextlib.suppress(OSError):
            return fetch_status(self.home)
        return None

    def keeper(self):
        return psutil.Process(eventually(self.status, what="a keeper").keeper_pid)

    def start_keeper(self, *prefix, indexed=True, before=None, **variables):
        """`before` is code that its process runs first, to give it a faulty host."""
        with self.home.log_file.open("ab") as log:
            command = [*prefix, self.programs / "pendra-vllm", "keeper"]
            if before:
                command[-2:] = [sys.executable, "-c", f"{before}\n{KEEPER}"]
            self._keepers.append(subprocess.Popen(command, env=self.env | variables, stderr=log))
        eventually(
            lambda: (status := self.status()) and (status.indexed or not indexed), what="a keeper"
        )
        return self.keeper()

    def settle(self):
        """Waits until all that is bound for the disk is there."""
        for server in self.servers:
            server.finish_stores()
        return eventually(lambda: (s := self.status()) and not s.pending_writes and s, 60)

    def files(self):
        """Size and inode of each file under the cache folder."""
        found = {}
        for folder, _, names in os.walk(self.cache_dir):
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    found[path] = path.stat().st_size, path.stat().st_ino
        return found

    def stop_keeper(self):
        status = self.status()
        self.run("stop")
        if status:
            with contextlib.suppress(psutil.NoSuchProcess):
                keeper = psutil.Process(status.keeper_pid)
                eventually(lambda: not is_running(keeper), what="the keeper's exit")

    def restart_keeper(self):
        """Under running engines, which start the next one."""
        self.settle()
        self.stop_keeper()
        self.await_engines()

    def await_engines(self):
        def attached():
            status = self.status()
            return status and status.indexed and len(status.engines) >= engines

        engines = sum(server.engines for server in self.servers)
        eventually(attached, 60, "the engines' return")
        time.sleep(0.3)  # Their workers reconnect by themselves, a moment apart.

    def shut_down(self):
        for server in list(self.servers):
            server.stop()
        self.stop_keeper()
        for keeper in self._keepers:
            keeper.kill()
            keeper.wait()
        self._keepers.clear()
