"""Collects the keys whose place may have changed, for those who follow a namespace."""

from collections.abc import Iterable


class Journal:
    MAX_UNREAD = 2**19

    def __init__(self) -> None:
        self._followers: dict[object, tuple[str, dict[bytes, None]]] = {}

    def follow(self, who: object, namespace: str, changed: dict[bytes, None]) -> None:
        self._followers[who] = namespace, changed

    def follows(self, who: object) -> bool:
        return who in self._followers

    def unfollow(self, who: object) -> None:
        self._followers.pop(who, None)

    def note(self, namespace: str, keys: Iterable[bytes]) -> None:
        if not self._followers:
            return
        noted = dict.fromkeys(keys)
        for who, (followed, changed) in list(self._followers.items()):
            if followed == namespace:
                changed.update(noted)
                if len(changed) > self.MAX_UNREAD:  # It is frozen, and will start afresh.
                    changed.clear()
                    self.unfollow(who)
