"""Imports run one way, so that the keeper and the command line start without vLLM or torch."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pendra_vllm

PACKAGE = Path(pendra_vllm.__file__).parent
KEEPER_CLIENT = {"keeper.client", "keeper.link", "keeper.protocol", "keeper.home", "keeper.host"}
FRONT = {"cli", "console", "keeper", "transfer", "tiers", "rules"}
MAY_IMPORT = {
    "cli": FRONT,
    "console": FRONT,
    "engine": {*KEEPER_CLIENT, "transfer", "tiers", "rules", "vllm", "torch", "numpy"},
    "keeper": {"tiers", "rules"},
    "transfer": {"torch", "numpy"},
    "tiers": {"rules"},
    "rules": set(),
    "__init__.py": set(),
}
WATCHED = {*MAY_IMPORT, "vllm", "torch", "numpy"}


def imported_names(source, package):
    """Dotted in full, those inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def forbidden(source, path):
    allowed = {path.parts[0], *MAY_IMPORT[path.parts[0]]}
    for name in imported_names(source, ".".join(["pendra_vllm", *path.parent.parts])):
        parts = name.removeprefix("pendra_vllm.").split(".")
        if parts[0] in WATCHED and not {parts[0], ".".join(parts[:2])} & allowed:
            yield f"{path} imports {name}"


def test_imports_run_one_way():
    sources = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
    assert {"engine", "keeper", "rules"} <= {path.parts[0] for path in sources} <= set(MAY_IMPORT)
    assert [found for path, source in sources.items() for found in forbidden(source, path)] == []


def test_the_check_sees_each_form_of_import():
    for path, source in (
        ("engine/a.py", "from ..keeper import server"),
        ("cli/a.py", "def f():\n from .. import engine"),
        ("tiers/a.py", "import pendra_vllm.keeper.home"),
        ("transfer/a.py", "from vllm.config import VllmConfig"),
    ):
        assert len(list(forbidden(source, Path(path)))) == 1, source


def test_the_keeper_and_the_command_line_load_nothing_heavy():
    # Commands import their modules late, so importing the entry point alone would prove little.
    commands = [f"cli.{path.stem}" for path in PACKAGE.glob("cli/[!_]*.py")]
    modules = ", ".join(f"pendra_vllm.{name}" for name in ("keeper.server", *commands))
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True)
    assert "pendra_vllm.cli.app" in loaded.split()
    assert not {"torch", "vllm", "numpy"} & set(loaded.split())
