"""What `status` says of each drive and of the key. Built on the keeper's loop."""

from ...ipc.drives import DriveStatus, KeyStatus
from ...tiers.disk.folders import Folders


def drives_status(folders: Folders) -> list[DriveStatus]:
    found: dict[object, DriveStatus] = {}
    for name, place in folders.named.items():
        drive = found.setdefault(place or name, DriveStatus(str(name)))
        if place is None:
            drive.problem = folders.unresolved_problem(name)
            continue
        drive.limit_source, drive.problem = place.budget.label, place.trouble
        drive.limit_bytes = place.budget.limit if place.index else 0
        drive.held_bytes = place.index.held if place.index else 0
    return list(found.values())


def key_status(folders: Folders) -> KeyStatus:
    keyring, indexes = folders.keyring, folders.indexes
    return KeyStatus(
        str(keyring.path) if keyring.path else None,
        keyring.key is not None,
        keyring.problem,
        sum(index.plain_bytes for index in indexes),
        sum(index.scanner.locked for index in indexes),
    )
