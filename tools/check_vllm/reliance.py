"""Matches our uses to the installed vLLM. A name that it lacks is for another release."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import griffe

from .library import Library, is_vllms, lineage, members
from .uses import Use


@dataclass
class Need:
    """One name of a module or a class."""

    owner: griffe.Object
    name: str
    found: griffe.Object
    uses: set[Use] = field(default_factory=set)
    guesses: set[Use] = field(default_factory=set)  # Matched by the name alone.

    def is_for(self, *ways: str) -> bool:
        return any(use.how in ways for use in self.uses | self.guesses)


class Reliance:
    def __init__(self, uses: Iterable[Use], installed: Library) -> None:
        self.uses = list(uses)
        self.needs: dict[str, Need] = {}
        self._library = installed
        self._held: dict[str, griffe.Object] = {}  # The classes and modules that we may be given.
        untyped = defaultdict(list)
        for use in self.uses:
            if not self._match(use):
                untyped[use.name].append(use)
        self._guess(untyped)

    def _owners(self, path: str) -> list[griffe.Object]:
        """The module or class at a path, or else the types of the attribute there."""
        above, _, name = path.rpartition(".")
        if found := self._library.find(path):
            return [found] if not found.is_attribute else [*self._library.types_of(found)]
        held = (members(owner).get(name) for owner in (self._owners(above) if above else []))
        return [kind for member in filter(None, held) for kind in self._library.types_of(member)]

    def _match(self, use: Use) -> bool:
        """False if its owner's type doesn't settle it."""
        if use.how == "import":
            if is_vllms(use.owner) and (owner := self._library.find(use.owner)):
                self._need(owner, use, is_guess=False)
            return True
        owners = self._owners(use.owner)
        theirs = (next((x for x in lineage(own) if is_vllms(x.path)), None) for own in owners)
        matches = [self._need(owner, use, is_guess=False) for owner in filter(None, theirs)]
        if any(matches) or use.how in ("override", "subclass") or use.name.startswith("__"):
            return True
        # An object may be of a subclass of its annotation, but a module is just what it is.
        return any(owner.is_module or use.name in members(owner) for owner in owners)

    def _need(self, owner: griffe.Object, use: Use, is_guess: bool) -> bool:
        if (found := self._library.find(path := f"{owner.path}.{use.name}")) is None:
            return False
        if found.module.path == "vllm._version":  # The build writes it, so a checkout has none.
            return True
        need = self.needs.setdefault(path, Need(owner, use.name, found))
        (need.guesses if is_guess else need.uses).add(use)
        held = [found] if found.is_class or found.is_module else self._library.types_of(found)
        if use.how in ("wrap", "override") and isinstance(found, griffe.Function):
            held = [*held, *self._library.classes_in(*(x.annotation for x in found.parameters))]
        self._held.update({x.path: x for x in held if is_vllms(x.path)})
        return True

    def _guess(self, untyped: dict[str, list[Use]]) -> None:
        """Tries each name on all that we may hold. A match leads on to that member's type."""
        tried: set[str] = set()
        sought = {x.name for uses in untyped.values() for x in uses if x.how != "read"}
        while fresh := [owner for path, owner in self._held.items() if path not in tried]:
            for owner in fresh:
                tried.add(owner.path)
                for name in sorted(members(owner).keys() & untyped.keys()):
                    sought.discard(name)
                    for use in untyped[name]:
                        self._need(owner, use, is_guess=True)
            if tried >= self._held.keys():  # What we wrap or require must be somewhere.
                definers = (x for name in sorted(sought) for x in self._library.definers(name))
                self._held.update({owner.path: owner for owner in definers})
                sought.clear()
