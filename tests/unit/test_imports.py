"""The package's layout: imports run one way, each fact has one owner, and only compat/ pries."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import pendra_vllm
from pendra_vllm.tiers.ram.pool import CachedBlock

PACKAGE = Path(pendra_vllm.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
ORDER = (
    "cli console admin engine.compat engine.connector engine.frontend engine.identity "
    "engine.telemetry engine keeper ipc transfer tiers host faults versions rules"
).split()
BARRED = {
    # So that the keeper and the command line start at once.
    **dict.fromkeys(ORDER, ("engine", "transfer", "vllm", "torch", "numpy")),
    **{room: ("keeper", "tiers") for room in ORDER if room.startswith("engine")},
    "transfer": ("tiers", "vllm"),
}
APART = [  # Neither of a pair imports the other.
    ("engine.connector.scheduler", "engine.connector.worker"),
    ("keeper.cache", "tiers.disk"),
    ("tiers.ram", "tiers.disk"),
]
TORCHS_OWN = (
    "_buffers _parameters _non_persistent_buffers_set _forward_hooks _forward_pre_hooks "
    "_get_default_store _is_avx512_supported"
).split()


def module_of(path):
    return ".".join(path.with_suffix("").parts)


def imported_names(path, source):
    """Dotted in full, those inside functions too."""
    package = ".".join(["pendra_vllm", *path.parent.parts])
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.removeprefix("pendra_vllm.") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{a.name}".removeprefix("pendra_vllm.") for a in node.names)


def within(name, *folders):
    return next((folder for folder in folders if f"{name}.".startswith(f"{folder}.")), None)


def wrong_imports(path, source):
    room = within(own := module_of(path), *ORDER) or "rules"
    for name in imported_names(path, source):
        is_above = ORDER.index(within(name, *ORDER) or room) < ORDER.index(room)
        is_across = any({within(own, *pair), within(name, *pair)} == set(pair) for pair in APART)
        is_late = (own, name) == ("tiers.codec", "numpy")  # Imported only once it packs.
        if is_above or is_across or (within(name, *BARRED[room]) and not is_late):
            yield name


def private_names(path, source):
    """Those that it uses and doesn't define."""
    if path.parts[:2] == ("engine", "compat"):
        return
    nodes = list(ast.walk(ast.parse(source)))
    own = {n.attr for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)}
    own |= {n.name for n in nodes if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)}
    own |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    used = [n.attr for n in nodes if isinstance(n, ast.Attribute)]
    used += [part for name in imported_names(path, source) for part in name.split(".")]
    for name in set(used) - own - {*TORCHS_OWN, "_exit", "_replace", "_asdict"}:
        if name.startswith("_") and not name.endswith("__"):
            yield name


def wrong_assignments(path, source):
    """Through two objects, or to a block from outside it."""
    tree, fields = ast.parse(source), set(CachedBlock.__struct_fields__)
    owners = (n for n in tree.body if getattr(n, "name", "") in ("CachedBlock", "Ranked"))
    own = {node for owner in owners for node in ast.walk(owner)}
    for node in set(ast.walk(tree)) - own:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            steps = (text := ast.unparse(node)).removeprefix("self.").split(".")
            has_blocks = path.parts[:2] in (("keeper", "cache"), ("tiers", "ram"))
            may_be_block = has_blocks and steps[1:] and steps[0] not in ("peer", "span")
            if (len(steps) > 2 and steps[0] != "_libc") or (may_be_block and node.attr in fields):
                yield text


def module_state(path, source):
    """Only vLLM's loaders need any."""
    if path != Path("engine/compat/worker.py"):
        yield from (n.names for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Global))


@pytest.mark.parametrize("check", [wrong_imports, private_names, wrong_assignments, module_state])
def test_the_package_keeps_to_its_layout(check):
    assert len(SOURCES) > 100
    assert [(str(path), x) for path, text in SOURCES.items() for x in check(path, text)] == []


@pytest.mark.parametrize(
    ("check", "path", "source"),
    [
        (wrong_imports, "engine/identity/a.py", "from ...keeper import server"),
        (wrong_imports, "engine/frontend/a.py", "def f():\n from ..compat.wraps import wrap"),
        (wrong_imports, "engine/connector/worker/a.py", "from ..scheduler import side"),
        (wrong_imports, "keeper/cache/a.py", "from ...tiers.disk.index import FolderIndex"),
        (wrong_imports, "tiers/a.py", "import pendra_vllm.ipc.home"),
        (wrong_imports, "admin/a.py", "from ..cli import output"),
        (wrong_imports, "transfer/a.py", "from vllm.config import VllmConfig"),
        (private_names, "engine/identity/a.py", "from vllm.v1 import _tensors"),
        (private_names, "engine/connector/a.py", "self._req_status.clear()"),
        (wrong_assignments, "keeper/a.py", "self._cache.ram.limit = 0"),
        (wrong_assignments, "keeper/cache/a.py", "block.missing &= 1"),
        (module_state, "keeper/a.py", "def f():\n global count"),
    ],
)
def test_each_check_sees_its_fault(check, path, source):
    assert len(list(check(Path(path), source))) == 1


def test_no_imports_run_in_a_circle():
    modules = sorted(map(module_of, SOURCES), key=len, reverse=True)
    graph = {
        module_of(path): {within(name, *modules) for name in imported_names(path, source)}
        for path, source in SOURCES.items()
    }
    assert "rules.privacy" in graph["ipc.protocol"]
    graphlib.TopologicalSorter(graph).prepare()


def test_each_folder_is_in_the_order_and_has_at_most_twelve_files():
    assert [str(path) for path in SOURCES if not within(module_of(path), *ORDER)] == ["__init__.py"]
    assert max(Counter(path.parent for path in SOURCES).values()) <= 12


def test_the_keeper_and_the_command_line_load_nothing_heavy():
    # Commands import their modules late, so importing the entry point alone would prove little.
    commands = [module_of(path) for path in SOURCES if path.parts[0] == "cli"]
    modules = ", ".join(f"pendra_vllm.{name}" for name in ("keeper.server", *commands))
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True)
    assert "pendra_vllm.cli.app" in loaded.split()
    assert not {"torch", "vllm", "numpy"} & set(loaded.split())
