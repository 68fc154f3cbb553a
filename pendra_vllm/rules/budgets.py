"""How much RAM, disk space and write traffic the cache may take."""

import math
from dataclasses import dataclass, field

from .settings import Settings, Share
from .units import DAY, GB, GIB, MIB, show_size

BUFFER_PER_WORKER = 128 * MIB
LAST_RESERVE = 256 * MIB  # What even the disk buffer leaves free.
READY_PER_SHARD = 512 * MIB  # Kept faulted in while the disk holds copies that RAM doesn't.
NO_SPARE_MEMORY = "Not enough free memory for the RAM cache right now"
NO_BUFFER = "Not enough free memory to move copies to and from the disk right now"
MAX_AUTO_CAP = 250 * GB
MIN_AUTO_CAP = 8 * GB


@dataclass(frozen=True)
class Capacity:
    """Of the memory that this host may use, or of a drive."""

    total: int
    free: int
    in_memory: bool = False  # A drive whose files are RAM, such as tmpfs.
    device: int | None = field(default=None, compare=False)  # A drive's file system.
    in_kubernetes: bool = False  # Which evicts pods once 10 to 15% of a drive is free.


def ram_share(settings: Settings, total: int) -> int:
    ram = settings.ram
    if ram == "auto":
        ram = Share(80 if settings.ownership == "pendra" else 50)
    return int(total * ram.percent / 100) if isinstance(ram, Share) else min(ram, total)


def ram_margin(total: int) -> int:
    return max(total // 10, GIB)


def ram_limit(settings: Settings, total: int, spare: float) -> int:
    return int(max(0, min(ram_share(settings, total), spare)))


class RamBudget:
    """Drops at once under pressure, and grows back only after a calm spell: no see-saw."""

    CALM_SECONDS = 5.0
    WANTED_SECONDS = 30.0
    SLACK = 128 * MIB  # Left unused, so that noise in the reading costs no copies.
    margin = staticmethod(ram_margin)

    def __init__(self) -> None:
        self._spare = math.inf
        self._lowest_since_change = math.inf
        self._changed_at = -math.inf

    def spare(self, memory: Capacity, resident: int, now: float, wanted: int = 0) -> int:
        """The cache itself takes `resident` bytes. Something else is about to take `wanted`."""
        spare = memory.free + resident - wanted - self.margin(memory.total)
        self._lowest_since_change = min(self._lowest_since_change, spare)
        if spare < self._spare:
            self._settle(spare - self.SLACK, now + (self.WANTED_SECONDS if wanted else 0))
        elif now - self._changed_at >= self.CALM_SECONDS:
            self._settle(max(self._spare, self._lowest_since_change - self.SLACK), now)
        return int(max(self._spare, 0))

    def _settle(self, spare: float, now: float) -> None:
        self._spare, self._lowest_since_change, self._changed_at = spare, math.inf, now


class BufferBudget(RamBudget):
    """The disk buffer may eat into the margin, but takes at most half of what is left."""

    SLACK = 16 * MIB

    @staticmethod
    def margin(total: int) -> int:
        return min(total // 4, LAST_RESERVE)

    def size(self, wanted: int, memory: Capacity, resident: int, now: float) -> int:
        return min(wanted, self.spare(memory, resident, now) // 2)


@dataclass
class Intake:
    """How fast slots are taken. One burst doesn't count, since nothing may follow it."""

    WINDOW_SECONDS = 0.5

    slots: int = 0  # In the window that is open.
    _opened_at: float = -math.inf
    _rates: tuple[float, float] = (0, 0)

    def next_second(self, now: float) -> int:
        if not 0 <= (seconds := now - self._opened_at) < self.WINDOW_SECONDS:
            self._rates = self._rates[1], max(self.slots / seconds, 0)
            self.slots, self._opened_at = 0, now
        return int(min(self._rates))


def segment_bytes(capacity: int, shards: int) -> int:
    """For each shard. Small enough to give back finely, large enough to need few descriptors."""
    return min(max(capacity // 512 // shards, 32 * MIB), GIB)


@dataclass(frozen=True)
class DiskBudget:
    limit: int
    label: str  # Where the cap comes from.
    problem: str | None = None


def disk_budget(settings: Settings, drive: Capacity | None, held: int) -> DiskBudget:
    if settings.disk_cap != "auto":
        cap, label, keep_free = settings.disk_cap, "set by you", GB
    elif drive is None:
        cap, label, keep_free = MAX_AUTO_CAP, "default: the drive's size can't be read", 0
    else:
        cap = min(drive.total // 5, MAX_AUTO_CAP)
        keep_free = drive.total * (16 if drive.in_kubernetes else 5) // 100
        label = "automatic: a fifth of the drive, at most 250 GB"
        if cap < MIN_AUTO_CAP:
            fifth = show_size(cap, decimal=True)
            why = f"A fifth of the drive is {fifth}, under 8 GB. Set disk_cap to use it anyway"
            return DiskBudget(0, label, why)
    if drive is not None and (room := held + drive.free - keep_free) < cap:
        kept = f"{show_size(keep_free, decimal=True)} of the drive is kept free"
        full = f"The drive is nearly full: {kept}" if drive.free <= keep_free else None
        return DiskBudget(max(room, 0), f"{label}; less, since {kept}", full)
    return DiskBudget(cap, label)


def within_ram(disk: DiskBudget, drive: Capacity | None, ram: int) -> DiskBudget:
    """Files that are RAM get at most half of its budget."""
    if drive is None or not drive.in_memory or disk.limit <= ram // 2:
        return disk
    why = None if ram else "The cache folder is in RAM, and the RAM cache has no room"
    return DiskBudget(ram // 2, "half of the RAM budget, since the cache folder is in RAM", why)


def daily_writes(settings: Settings, drive: Capacity | None) -> float:
    if settings.disk_writes == "auto":
        return drive.total if drive else 5 * MAX_AUTO_CAP
    return math.inf if settings.disk_writes == "unlimited" else settings.disk_writes


@dataclass
class WriteBudget:
    """A bucket that holds one day's writes and drains in a day."""

    UNRATIONED, FIRST_SHARE = 0.25, 0.3  # Of the bucket, and then of the traffic.

    daily: float = math.inf
    spent: float = 0.0
    spent_at: float = 0.0

    def allowance(self, now: float) -> float:
        """Bytes that may be written now."""
        if self.daily == math.inf:
            return math.inf
        drained = max(now - self.spent_at, 0) * self.daily / DAY
        self.spent = max(min(self.spent, self.daily) - drained, 0)
        self.spent_at = max(now, self.spent_at)
        return self.daily - self.spent

    def share(self, now: float) -> float:
        """Of the traffic, to write. It falls as the bucket fills, until writes match the drain."""
        if self.daily == math.inf or not self.daily:
            return float(bool(self.daily))
        left = max(self.allowance(now), 0) / self.daily / (1 - self.UNRATIONED)
        return 1 if left >= 1 else self.FIRST_SHARE * math.sqrt(left)

    def recall(self, spent: float, at: float) -> None:
        """Takes over another record of the same drive, erring on the side of wear."""
        if spent > self.spent:
            self.spent, self.spent_at = spent, at

    def spend(self, size: int) -> None:
        if self.daily != math.inf:
            self.spent += size
