"""`pendra-vllm doctor`: checks the install and the host, and says how to fix each finding."""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import psutil

from ... import host, versions
from ...admin.config import chosen_sizes, show_value
from ...admin.control import fetch_status
from ...admin.effect import InEffect, in_effect, keepers_memory
from ...ipc.home import Home
from ...rules import budgets
from ...rules.settings import SettingsError
from ...rules.units import printable, show_size
from ..output import console
from .finding import Finding
from .folder import check_folder
from .shared import check_shared

_LOAD_PLUGIN = """
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
KVConnectorFactory.get_connector_class_by_name("pendra")
"""
_STYLES = {"ok": "green", "warn": "yellow", "fail": "red"}


def _check_install(quick: bool) -> Iterator[Finding]:
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        version = None
    if version is None or not versions.is_supported(version):
        found = version or "isn't installed in this environment"
        detail = f"{found}; {versions.describe_support()}"
        yield Finding("vLLM", "fail", detail, versions.what_to_install(version))
        return
    yield Finding("vLLM", "ok", version)
    allowed = os.environ.get("VLLM_PLUGINS")
    if "pendra" not in metadata.entry_points(group="vllm.general_plugins").names:
        yield Finding("plugin", "fail", "vLLM can't find it", "Install pendra-vllm beside vLLM.")
    elif allowed is not None and "pendra" not in allowed.split(","):
        fix = "Add pendra to VLLM_PLUGINS, with no space around it, or unset the variable."
        yield Finding("plugin", "fail", f"VLLM_PLUGINS={allowed!r} leaves it out", fix)
    elif quick:
        yield Finding("plugin", "ok", "is registered (not loaded, with --quick)")
    else:
        loaded = subprocess.run([sys.executable, "-P", "-c", _LOAD_PLUGIN], capture_output=True)
        if loaded.returncode == 0:
            yield Finding("plugin", "ok", "loads in vLLM")
        else:
            error = loaded.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            fix = "Reinstall vLLM and pendra-vllm."
            yield Finding("plugin", "fail", f"doesn't load: {error}", fix)


def _check_allocator() -> Iterator[Finding]:
    """Only a warning, since the engine may have the flag."""
    if "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
        text = "vLLM refuses to start any KV connector with expandable_segments:True"
        fix = "Take it out of PYTORCH_CUDA_ALLOC_CONF, or serve with --enable-cumem-allocator."
        yield Finding("allocator", "warn", text, fix)


def _check_keeper(effect: InEffect) -> Iterator[Finding]:
    if (status := effect.status) is not None:
        yield Finding("keeper", "ok", f"pid {status.keeper_pid}, {len(status.engines)} engine(s)")
        for name in ("ram", "disk"):
            if problem := status.tiers[name].problem:
                yield Finding(f"{name} tier", "warn", problem, f"See {effect.home.log_file}.")
        for engine in status.engines:
            if engine.problem:
                text = f"{engine.model} (pid {engine.pid}) serves uncached: {engine.problem}"
                yield Finding("engine", "warn", text, "See that engine's log, and restart it.")
    elif effect.settings.keeper == "external":
        fix = "Run `pendra-vllm keeper`, or set keeper = auto."
        yield Finding("keeper", "warn", "none runs, and engines may not start one", fix)
    elif not os.access(host.nearest_existing(effect.home.state), os.W_OK | os.X_OK):
        fix = "Point PENDRA_VLLM_HOME at a folder that this user may write to."
        yield Finding("keeper", "fail", f"{effect.home.path} isn't writable", fix)
    else:
        yield Finding("keeper", "ok", "none runs; the next engine starts one")


def _check_memory(effect: InEffect) -> Iterator[Finding]:
    settings, memory = effect.settings, keepers_memory(effect.status)
    machine = psutil.virtual_memory().total
    limited = f"a cgroup allows {show_size(memory.total)} of " if memory.total < machine else ""
    yield Finding("memory", "ok", f"{limited}{show_size(machine)}; {show_size(memory.free)} free")

    limit, words = chosen_sizes(effect)["ram"]
    share = budgets.ram_share(settings, memory.total)
    text = f"ram = {show_value('ram', settings.ram)}: {words}"
    if (limit or 0) < share:
        fix = "Free some memory, raise the container's limit, and keep cache_dir off tmpfs."
        yield Finding("RAM share", "warn", text, fix)
    else:
        yield Finding("RAM share", "ok", text)

    lock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if lock == resource.RLIM_INFINITY:
        yield Finding("lock limit", "ok", "unlimited")
    elif Path("/dev/kfd").exists() and lock < (share or 0):
        fix = "Set `ulimit -l unlimited` (Docker: --ulimit memlock=-1; systemd: LimitMEMLOCK)."
        yield Finding("lock limit", "warn", f"{show_size(lock)}; pinning may fail on ROCm", fix)
    else:
        note = "if an engine logs that pinning failed, raise it with `ulimit -l`"
        yield Finding("lock limit", "ok", f"{show_size(lock)}; {note}")

    if swap := psutil.swap_memory().total:
        text = (
            f"{show_size(swap)} is on. Copies are locked only while a GPU engine has them pinned; "
            "otherwise they can be paged out to disk, private ones too"
        )
        fix = "Run `swapoff -a`, encrypt the swap, or deny it (systemd: MemorySwapMax=0)."
        yield Finding("swap", "warn", text, fix)
    else:
        yield Finding("swap", "ok", "off")


def examine(home: Home, quick: bool) -> Iterator[Finding]:
    try:
        fetch_status(home)  # Which says so if the keeper speaks another protocol.
        effect = in_effect(home)
    except SettingsError as error:
        yield Finding("settings", "fail", str(error), "Correct it; no engine starts until then.")
    except OSError as error:
        yield Finding("keeper", "fail", str(error), f"See {home.log_file}, or `pendra-vllm stop`.")
    else:
        yield Finding("settings", "ok", f"mode {effect.settings.mode}")
        yield from _check_keeper(effect)
        yield from _check_memory(effect)
        if effect.settings.mode == "memory+nvme":
            yield from check_folder(effect)
            yield from check_shared(effect)
    yield from _check_allocator()
    yield from _check_install(quick)  # Last, since loading vLLM takes a while.


def run(home: Home, as_json: bool, quick: bool) -> bool:
    """False if a check fails. A warning isn't a failure."""
    findings, out = [], console()
    for finding in examine(home, quick):
        findings.append(finding)
        if not as_json:
            out.print(f"{finding.level:<5}", style=_STYLES[finding.level], end="")
            out.print(printable(f"{finding.check:<13}{finding.detail}"), soft_wrap=True)
            if finding.fix:
                out.print(printable(f"{'':<18}Fix: {finding.fix}"), soft_wrap=True)
    healthy = all(finding.level != "fail" for finding in findings)
    if as_json:
        print(json.dumps({"ok": healthy, "checks": list(map(asdict, findings))}, indent=2))
    return healthy
