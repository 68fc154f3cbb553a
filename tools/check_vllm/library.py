"""One vLLM's source, and ours, as griffe sees them."""

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import griffe


def is_vllms(path: str) -> bool:
    return path.partition(".")[0] == "vllm"


def lineage(owner: griffe.Object) -> list[griffe.Object]:
    return [owner, *owner.mro()] if isinstance(owner, griffe.Class) else [owner]


def members(owner: griffe.Object) -> dict[str, griffe.Object]:
    """With the inherited ones, and without imports."""
    every = (member for kind in reversed(lineage(owner)) for member in kind.members.values())
    return {member.name: member for member in every if isinstance(member, griffe.Object)}


def syntax(obj: griffe.Object) -> ast.AST:
    node: ast.AST = obj.extra[__name__]["node"]
    return node


class _Syntax(griffe.Extension):
    def on_instance(self, *, node: Any, obj: griffe.Object, **_: Any) -> None:
        obj.extra[__name__]["node"] = node

    def on_class_members(self, *, node: Any, cls: griffe.Class, **_: Any) -> None:
        """Griffe sees only the attributes that `__init__` sets."""
        for child in ast.walk(node):
            match child:
                case ast.Attribute(ast.Name("self"), name, ast.Store()) if name not in cls.members:
                    cls.set_member(name, late := griffe.Attribute(name, lineno=child.lineno))
                    self.on_instance(node=child, obj=late)


class Library(griffe.ModulesCollection):
    """Reads each module when it is first asked for: the whole of vLLM takes a minute."""

    def __init__(self, vllm: Path, ours: Path) -> None:
        super().__init__()
        self.folders = {"vllm": vllm, ours.name: ours}
        self._modules: dict[str, griffe.Module | None] = {}
        self._following: set[str] = set()

    def _module(self, path: str) -> griffe.Module | None:
        package, *parts = path.split(".")
        if package in self.folders and path not in self._modules:
            self._modules[path] = None
            stem = self.folders[package].joinpath(*parts)
            is_folder = stem.is_dir() and any(stem.rglob("*.py"))
            file = stem / "__init__.py" if is_folder else stem.with_name(f"{stem.name}.py")
            if is_folder or file.exists():
                above, _, name = path.rpartition(".")
                self._modules[path] = griffe.visit(
                    name,
                    file,
                    file.read_text("utf-8") if file.exists() else "",
                    extensions=griffe.Extensions(_Syntax()),
                    parent=self._module(above),
                    modules_collection=self,
                )
        return self._modules.get(path)

    def get_member(self, key: str | Sequence[str]) -> griffe.Object:
        """Griffe resolves base classes through this."""
        if (found := self.find(key if isinstance(key, str) else ".".join(key))) is None:
            raise KeyError(key)
        return found

    def find(self, path: str) -> griffe.Object | None:
        """What a dotted path leads to, through imports and inheritance."""
        if (module := self._module(path)) is not None:
            return module
        above, _, name = path.rpartition(".")
        if not above or path in self._following or (owner := self.find(above)) is None:
            return None
        if name in (own := members(owner)):
            return own[name]
        self._following.add(path)  # Imports can run in a circle.
        try:
            sources = (
                f"{alias.target_path}.{name}" if alias.wildcard else alias.target_path
                for alias in owner.members.values()
                if isinstance(alias, griffe.Alias) and (alias.wildcard or alias.name == name)
            )
            return next(filter(None, map(self.find, sources)), None)
        finally:
            self._following.remove(path)

    def classes_in(self, *expressions: str | griffe.Expr | None) -> list[griffe.Class]:
        """Those that an annotation or a value names, also by way of a type alias or a call."""
        found: dict[str, griffe.Object] = {}
        left = list(expressions)
        while left:
            if isinstance(expression := left.pop(), griffe.ExprCall):
                left.append(expression.function)
            elif isinstance(expression, griffe.ExprName | griffe.ExprAttribute):
                if (obj := self.find(expression.canonical_path)) and obj.path not in found:
                    found[obj.path] = obj
                    left.append(_type_of(obj))
            elif isinstance(expression, griffe.Expr):
                left.extend(expression.iterate(flat=False))
        return [obj for obj in found.values() if isinstance(obj, griffe.Class)]

    def types_of(self, obj: griffe.Object) -> list[griffe.Class]:
        """Of what an attribute holds, or a function returns."""
        return self.classes_in(_type_of(obj))

    @functools.cached_property
    def _texts(self) -> dict[str, bytes]:
        folder = self.folders["vllm"]
        return {
            ".".join(["vllm", *file.relative_to(folder).with_suffix("").parts]): file.read_bytes()
            for file in sorted(folder.rglob("*.py"))
        }

    def search(self, word: str, before: str = "", after: str = "") -> list[str]:
        """The modules whose text has this word between these patterns."""
        needle, pattern = word.encode(), re.compile(f"{before}{re.escape(word)}{after}".encode())
        found = (path for path, text in self._texts.items() if needle in text)
        return [x.removesuffix(".__init__") for x in found if pattern.search(self._texts[x])]

    def definers(self, name: str) -> Iterator[griffe.Object]:
        """The modules and classes that define a name, unless it is too common to tell much."""
        paths = self.search(name, r"(?m)(?:def |class |self\.|^ *)", r" ?[(:=]")
        for module in filter(None, map(self.find, paths if len(paths) <= 20 else [])):
            for owner in (module, *members(module).values()):
                if isinstance(owner.members.get(name), griffe.Object):
                    yield owner

    def counterpart(self, theirs: griffe.Object) -> griffe.Object | None:
        """Of another release's object, even if it has gone to another module."""
        if (same := self.find(theirs.path)) or theirs.is_module or theirs.parent is None:
            return same
        if theirs.parent.is_class:
            owner = self.counterpart(theirs.parent)
            return members(owner).get(theirs.name) if owner else None
        moved = [x.members[theirs.name] for x in self.definers(theirs.name) if x.is_module]
        return self.find(moved[0].path) if len(moved) == 1 else None


def _type_of(obj: griffe.Object) -> str | griffe.Expr | None:
    if isinstance(obj, griffe.Function):
        return obj.returns
    if not isinstance(obj, griffe.Attribute):
        return None
    if obj.annotation and not str(obj.annotation).endswith("TypeAlias"):
        return obj.annotation
    init = obj.parent.members.get("__init__") if obj.parent else None
    if isinstance(init, griffe.Function) and str(obj.value) in init.parameters:
        return init.parameters[str(obj.value)].annotation  # As in `self.config = config`.
    return obj.value
