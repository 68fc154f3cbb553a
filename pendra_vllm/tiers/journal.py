"""Collects the keys whose tier may have changed, for KV events. The keeper's loop owns it."""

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

    def start_afresh(self) -> None:
        """Too much has changed to name it."""
        self._followers.clear()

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
