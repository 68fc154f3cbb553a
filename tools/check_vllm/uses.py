"""Every name in our source that may be vLLM's, and what we do with it."""

import ast
import re
from collections import ChainMap
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from typing import Literal, NamedTuple

How = Literal["import", "read", "require", "wrap", "override", "subclass"]

_LOOKUPS: dict[str, How] = {
    "getattr": "read",
    "hasattr": "read",
    "setattr": "read",
    "require": "require",
    "require_overridden": "require",
    "wrap": "wrap",
}
_SCRIPT = re.compile(r"^from (vllm[\w.]*) import (\w+)$", re.MULTILINE)  # For a child process.
_PATH = re.compile(r"vllm(\.\w+)+")
_QUOTED_TYPE = re.compile(r"([a-z_]\w*\.)*[A-Z][a-z]\w*", re.ASCII)
_FIELDS = re.compile(r"(?=.*_)[\w ]+")  # A row of names. The underscore tells it from prose.


class Use(NamedTuple):
    owner: str  # A dotted path, or empty where the source doesn't say.
    name: str
    how: How
    file: Path
    line: int


def uses_in(package: Path) -> Iterator[Use]:
    """Only a part that imports vLLM or torch can hold vLLM's objects. Others may name them."""
    scanners = [_Scanner(file, package.parent) for file in sorted(package.rglob("*.py"))]
    parts = {scanner.file.parts[1] for scanner in scanners if scanner.imported & {"vllm", "torch"}}
    for scanner in scanners:
        yield from (x for x in scanner.uses if scanner.file.parts[1] in parts or x.how == "import")


class _Scanner(ast.NodeVisitor):
    def __init__(self, file: Path, root: Path) -> None:
        self.file = file.relative_to(root)
        self.uses: list[Use] = []
        self.imported: set[str] = set()
        self._module = ".".join(self.file.with_suffix("").parts).removesuffix(".__init__")
        self._paths: ChainMap[str, str] = ChainMap()  # What a variable is, or is an instance of.
        self._words: ChainMap[str, list[str]] = ChainMap()  # The strings that one may hold.
        self.visit(ast.parse(file.read_text("utf-8"), file))

    def _note(self, owner: str, name: str, how: How, node: ast.stmt | ast.expr) -> None:
        if owner.partition(".")[0] in ("", "vllm", self.file.parts[0]):
            self.uses.append(Use(owner, name, how, self.file, node.lineno))

    def _note_path(self, path: str, how: How, node: ast.stmt | ast.expr) -> None:
        owner, _, name = path.rpartition(".")
        if owner:
            self._note(owner, name, how, node)

    def _path(self, node: ast.expr | None) -> str:
        match node:
            case ast.Name(name):
                path = self._paths.get(name, "")
                return "" if path == "typing.Any" else path
            case ast.Attribute(value, name) if owner := self._path(value):
                return f"{owner}.{name}"
            case ast.NamedExpr(value=value):
                return self._path(value)
            case ast.Constant(str(text)) if _QUOTED_TYPE.fullmatch(text):
                first, dot, rest = text.partition(".")
                return self._paths[first] + dot + rest if self._paths.get(first) else ""
        return ""

    def _words_in(self, expression: ast.expr) -> list[str]:
        match expression:
            case ast.Constant(str(text)):
                return text.split()
            case ast.Name(name):
                return self._words.get(name, [])
        parts = (x for x in ast.iter_child_nodes(expression) if isinstance(x, ast.expr))
        return [word for part in parts for word in self._words_in(part)]

    def _bind(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self._words[target.id] = self._words_in(value)
            self._paths[target.id] = self._path(value) or self._paths.get(target.id, "")

    def _visit_scope(self, node: ast.AST, paths: dict[str, str]) -> None:
        self._paths, self._words = self._paths.new_child(paths), self._words.new_child()
        self.generic_visit(node)
        self._paths, self._words = self._paths.parents, self._words.parents

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self.imported.add(package := alias.name.partition(".")[0])
            self._paths[alias.asname or package] = alias.name if alias.asname else package
            self._note_path(alias.name, "import", node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        relative = "." * node.level + (node.module or "")
        module = resolve_name(relative, ".".join(self.file.parent.parts))
        self.imported.add(module.partition(".")[0])
        for alias in node.names:
            self._paths[alias.asname or alias.name] = f"{module}.{alias.name}"
            self._note(module, alias.name, "import", node)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.generic_visit(node)
        self._bind(node.targets[0], node.value)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.generic_visit(node)
        self._bind(node.target, node.value)

    def visit_For(self, node: ast.For) -> None:
        self._bind(node.target, ast.Tuple([node.iter]))  # Its words, but not its type.
        self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        for base in filter(None, map(self._path, node.bases)):
            self._note_path(base, "subclass", node)
            for method in node.body:
                if not isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef):
                    continue
                if base == "typing.Protocol":  # It may describe an object of vLLM's.
                    self._note("", method.name, "read", method)
                self._note(base, method.name, "override", method)
        self._paths[node.name] = f"{self._module}.{node.name}"
        self._visit_scope(node, {"self": self._paths[node.name]})

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        given = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
        paths = {x.arg: self._path(x.annotation) for x in given if x.annotation}
        for decorator in node.decorator_list:
            match decorator:
                case ast.Call(ast.Name("wrap"), [owner, _]) if "self" in paths:
                    paths["self"] = self._path(owner)
        self._visit_scope(node, paths)

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> None:
        self.visit_FunctionDef(node)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self._note(self._path(node.value), node.attr, "read", node)
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [owner, names, *rest]) if (
                name in _LOOKUPS
            ):
                for word in self._words_in(names):
                    self._note(self._path(owner), word, _LOOKUPS[name], node)
                for argument in (owner, *rest):
                    self.visit(argument)
            case _:
                if callee := self._path(node.func):
                    self._note(callee, "__init__", "read", node)
                self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> None:
        if not isinstance(text := node.value, str):
            return
        if _PATH.fullmatch(text):
            self._note_path(text, "import", node)
        elif "." in text:
            self._note_path(self._path(node), "read", node)
        for module, name in _SCRIPT.findall(text):
            self._note(module, name, "import", node)
        for word in text.split() if _FIELDS.fullmatch(text) else ():
            self._note("", word, "read", node)
