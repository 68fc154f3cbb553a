"""Compares a target with the installed vLLM, section by section."""

import ast
import difflib
import os
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import griffe

from . import surface
from .library import Library, lineage, members, syntax
from .reliance import Need, Reliance
from .uses import Use

_LABELS = {"async", "staticmethod", "classmethod"}
_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


class Move(NamedTuple):
    name: str
    change: str
    uses: Collection[Use] = ()
    is_guess: bool = False
    diff: str = ""


def _short(obj: griffe.Object) -> str:
    return obj.path.removeprefix(f"{obj.module.path}.") if not obj.is_module else obj.path


def _move(name: str, change: str, *needs: Need, diff: str = "") -> Move:
    uses = {use for need in needs for use in need.uses}
    guesses = {use for need in needs for use in need.guesses}
    shown = uses | {use for use in guesses if use.how != "read" or not uses}
    return Move(name, change, shown, bool(guesses) and not uses, diff)


def _difference(old: Collection[str], new: Collection[str]) -> str:
    return ", ".join(
        [f"-{x}" for x in old if x not in new] + [f"+{x}" for x in new if x not in old]
    )


def _ordered_difference(old: list[str], new: list[str]) -> str:
    kept = [x for x in new if x in old]
    order = "in another order" if kept != [x for x in old if x in new] else ""
    return ", ".join(filter(None, [_difference(old, new), order]))


def _shape(obj: griffe.Object) -> list[str]:
    """All that a caller sees of it, in parts that can be told apart."""
    if not isinstance(obj, griffe.Function):
        return [obj.kind.value]
    parts = ["function", *sorted(obj.labels & _LABELS)]
    for x in obj.parameters:
        if x.kind is griffe.ParameterKind.keyword_only and "*" not in parts:
            parts.append("*")
        stars = _STARS.get(x.kind, "") if x.kind else ""
        default = f" = {x.default}" if x.default and not stars else ""
        parts.append(f"{stars}{x.name}{f': {x.annotation}' if x.annotation else ''}{default}")
    return [*parts, f"returns {obj.returns}"]


def _code(obj: griffe.Object) -> list[str]:
    """Without comments, docstrings or layout."""
    tree = ast.parse(ast.unparse(syntax(obj)))  # A copy.
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:]
    return ast.unparse(tree).splitlines()


class Comparison:
    def __init__(self, reliance: Reliance, old: Library, new: Library) -> None:
        self._reliance, self._old, self._new = reliance, old, new
        self._needs = sorted(reliance.needs.values(), key=lambda x: (x.owner.path, x.name))

    def sections(self) -> dict[str, list[Move]]:
        """Those that aren't empty. A title says what to do."""
        libraries = self._old, self._new
        (old_routes, old_models), (new_routes, new_models) = map(surface.routes, libraries)
        keyed = [surface.records(x, surface.CONFIG, *surface.REQUESTS) for x in libraries]
        every = {
            "Missing names": self._missing(),
            "Changed signatures and types": self._signatures(),
            "Fields of records that we use": self._records(skip=keyed[0]),
            "New methods of classes that we subclass": self._hooks(),
            "Engine calls: a new one may change the weights or the pool": self._engine_calls(),
            "Routes: a new one may drop a private marker": self._each(old_routes, new_routes),
            "Fields of HTTP requests": self._fields(old_models, new_models),
            "Config and request fields: class each in test_key_fields.py": self._fields(*keyed),
            "Variables: a new one may change the KV": self._each(
                *map(surface.variables, libraries)
            ),
            "Reread: we wrap or override these, or they hash blocks": self._bodies(),
        }
        return {title: found for title, moves in every.items() if (found := list(moves))}

    def _uses_of(self, names: Collection[str], how: str) -> list[Use]:
        return [use for use in self._reliance.uses if use.name in names and use.how == how]

    def _now(self, need: Need) -> griffe.Object | None:
        """It follows a class or a function to another module."""
        if need.owner.is_module:
            return self._new.find(f"{need.owner.path}.{need.name}") or self._new.counterpart(
                need.found
            )
        owner = self._new.counterpart(need.owner)
        return members(owner).get(need.name) if owner else None

    def _missing(self) -> Iterator[Move]:
        for root in surface.ROOTS:
            if self._old.find(root) and not self._new.find(root):
                yield Move(root, "is gone, and this tool starts from it: see surface.py")
        named = {need.found.path for need in self._needs}
        gone: dict[str, list[Need]] = {}
        ownerless: dict[str, list[Need]] = {}
        for need in self._needs:
            if need.owner.is_module:
                if not self._new.find(path := f"{need.owner.path}.{need.name}"):
                    now = self._now(need)
                    yield _move(path, f"is in {now.module.path}" if now else "is gone", need)
            elif not self._new.counterpart(need.owner):
                if need.owner.path not in named:  # Or its own line says so.
                    ownerless.setdefault(need.owner.path, []).append(need)
            elif not self._now(need):
                gone.setdefault(_short(need.found), []).append(need)
        yield from (_move(name, "is gone", *needs) for name, needs in gone.items())
        for path, needs in ownerless.items():
            yield _move(path, f"is gone, with {', '.join(need.name for need in needs)}", *needs)

    def _pairs(self, needs: Iterable[Need]) -> Iterator[tuple[list[Need], griffe.Object]]:
        """Each object that both have, once, however many classes inherit it."""
        groups: dict[tuple[str, griffe.Object], list[Need]] = {}
        for need in needs:
            if now := self._now(need):
                groups.setdefault((need.found.path, now), []).append(need)
        return ((group, now) for (_, now), group in groups.items())

    def _signatures(self) -> Iterator[Move]:
        for needs, now in self._pairs(self._needs):
            pair = (was := needs[0].found), now
            types = [
                [str(x.annotation)]
                for x in pair
                if isinstance(x, griffe.Attribute) and x.annotation
            ]
            if change := _ordered_difference(*(types if len(types) == 2 else map(_shape, pair))):
                yield _move(_short(was), change, *needs)

    def _records(self, skip: Collection[str]) -> Iterator[Move]:
        used = (x for x in self._needs if surface.is_record(x.found) and x.found.name not in skip)
        for needs, now in self._pairs(used):
            old, new = (list(surface.fields(kind)) for kind in (needs[0].found, now))
            if change := _ordered_difference(old, new):
                yield _move(now.name, change, *needs)

    def _overrides(self, base: griffe.Object, name: str) -> list[Use]:
        parents = ((use, self._old.find(use.owner)) for use in self._uses_of([name], "override"))
        return [use for use, parent in parents if parent and base in lineage(parent)]

    def _hooks(self) -> Iterator[Move]:
        seen: set[str] = set()
        for needs, now in self._pairs(x for x in self._needs if x.is_for("subclass")):
            old = members(needs[0].found)
            subclasses = [use for need in needs for use in need.uses if use.how == "subclass"]
            for name, method in members(now).items():
                if not method.is_function and "property" not in method.labels:
                    continue
                ours = self._overrides(needs[0].found, name)  # Perhaps for this very release.
                if "abstractmethod" in method.labels - (old[name].labels if name in old else set()):
                    change = "is abstract"
                elif name not in old and (ours or not name.startswith("_")):
                    change = "is new"
                else:
                    continue
                if method.path not in seen:
                    seen.add(method.path)
                    change += ", and we define it" * bool(ours)
                    yield Move(_short(method), change, ours or subclasses)

    def _engine_calls(self) -> Iterator[Move]:
        old, new = (
            [name for name, member in members(core).items() if member.is_function] if core else []
            for core in (self._old.find(surface.CORE), self._new.find(surface.CORE))
        )
        if added := [name for name in new if name not in old and not name.startswith("_")]:
            yield Move("EngineCore", _difference([], added))
        old, new = map(surface.worker_calls, (self._old, self._new))
        if change := _difference(old, new):
            yield Move("collective_rpc", change, self._uses_of({*old} ^ {*new}, "read"))

    def _each(self, old: list[str], new: list[str]) -> Iterator[Move]:
        yield from (Move(x, "is new") for x in new if x not in old)
        yield from (Move(x, "is gone", self._uses_of([x], "read")) for x in old if x not in new)

    def _fields(
        self, old: dict[str, griffe.Object], new: dict[str, griffe.Object]
    ) -> Iterator[Move]:
        """A record that only one has shows as a field or a route."""
        for name in sorted(old.keys() & new.keys()):
            if change := _difference(surface.fields(old[name]), surface.fields(new[name])):
                yield Move(name, change)

    def _bodies(self) -> Iterator[Move]:
        replaced = (x for x in self._needs if x.is_for("wrap", "override"))
        pairs = {(needs[0].found, now): needs for needs, now in self._pairs(replaced)}
        for was in surface.hashing(self._old):
            if now := self._new.counterpart(was):  # Otherwise its caller has changed.
                pairs.setdefault((was, now), [])
        for (was, now), needs in pairs.items():
            if diff := list(difflib.unified_diff(_code(was), _code(now), lineterm=""))[2:]:
                file = os.path.relpath(str(now.filepath), self._new.folders["vllm"])
                size = sum(line[0] in "+-" for line in diff)
                change = f"differs in {size} lines, at vllm/{file}:{now.lineno}"
                yield _move(_short(was), change, *needs, diff="\n".join(diff))
