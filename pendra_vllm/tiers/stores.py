"""The stores below RAM, as a load sees them: the disk first. The keeper's loop owns it."""

from collections.abc import Sequence

from .base import Extent, Store, Transfer


class Stores:
    def __init__(self, disk: Store, shared: Store) -> None:
        self._disk, self._shared = disk, shared

    @property
    def takes_writes(self) -> bool:
        return bool(self._disk.limit or self._shared.limit)

    def contains(
        self, namespace: str, keys: Sequence[bytes], readable: bool = False
    ) -> Sequence[Extent | None]:
        near = self._disk.contains(namespace, keys, readable)
        if not self._shared.limit:
            return near
        far = self._shared.contains(namespace, keys, readable)
        return [own or other for own, other in zip(near, far, strict=True)]

    def read(self, extent: Extent, first: int, transfer: Transfer, ahead: bool) -> None:
        (self._shared if extent.is_remote else self._disk).read(extent, first, transfer, ahead)

    def was_read(self, namespace: str, keys: Sequence[bytes]) -> None:
        self._disk.was_read(namespace, keys)
