"""The state of each drive and of the key, with a keeper or without, and that in words."""

from collections.abc import Sequence

import msgspec

from ..rules.units import show_size


class DriveStatus(msgspec.Struct):
    folder: str  # As `cache_dir` names it.
    held_bytes: int = 0
    limit_bytes: int | None = None
    limit_source: str | None = None
    problem: str | None = None


class KeyStatus(msgspec.Struct, frozen=True):
    file: str | None = None
    is_at_hand: bool = False
    file_problem: str | None = None
    unencrypted_bytes: int = 0  # Saved before the key was set.
    locked_files: int = 0  # Saved under another key.

    @property
    def problem(self) -> str | None:
        if self.file_problem and not self.is_at_hand:
            return f"{self.file_problem}. Nothing is saved until it is mended"
        if not self.locked_files:
            return None
        why = f"another key than that in {self.file}" if self.file else "a key, and none is set"
        return (
            f"{self.locked_files:,} cache files were saved under {why}. They miss, and stay until "
            "they expire: put their key_file back, or run `pendra-vllm clear`"
        )


def first_problem(drives: Sequence[DriveStatus], key: KeyStatus) -> str | None:
    """The disk tier's."""
    for drive in drives:
        if drive.problem:
            is_clear = len(drives) == 1 or drive.folder in drive.problem
            return drive.problem if is_clear else f"{drive.folder}: {drive.problem}"
    return key.problem


def show_drive(drive: DriveStatus) -> str:
    limit = f" of {show_size(drive.limit_bytes)}" if drive.limit_bytes else ""
    why = f" ({drive.limit_source})" if drive.limit_source else ""
    problem = f" {drive.problem}." if drive.problem else ""
    return f"{drive.folder} holds {show_size(drive.held_bytes)}{limit}{why}.{problem}"


def show_key(key: KeyStatus) -> list[str]:
    """Nothing where no key is in play."""
    lines = []
    if key.is_at_hand:
        lines.append(f"Saved copies are encrypted with the key in {key.file}.")
        lines += [f"{key.file_problem}. The key holds until a restart."] * bool(key.file_problem)
    if key.unencrypted_bytes:
        lines.append(f"{show_size(key.unencrypted_bytes)} on disk has yet to be encrypted.")
    return lines + [f"{key.problem}."] * bool(key.problem)
