"""The keeper's messages, for any thread. They carry keys, leases and counters, never KV bytes.

A frame is a 4-byte length, then `[id, message]` in MessagePack. A reply carries its request's
id; id 0 gets none.

Releases with one `VERSION` work together. A field with a default may be added at a message's end;
any other change needs a new `VERSION`. `Hello`, `Welcome`, `Stop`, `Done` and `Refused` may only
grow so, since any release must be able to replace or stop any other's keeper.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Annotated, Generic, Literal, TypeVar

import msgspec

from ..rules.addresses import redacted
from ..rules.keys import KEY_BYTES, SlotLayout
from ..rules.privacy import Reach
from ..rules.settings import Mode
from ..rules.units import MIB
from .drives import DriveStatus, KeyStatus

VERSION = "7"
OTHER_PROTOCOL = 3  # The exit code of a keeper that was started for another.
MAX_FRAME_BYTES = 16 * MIB
MAX_KEYS = 500_000
MAX_ID_LENGTH, REMEMBERED_REQUESTS = 128, 10_000
AGES = (300, 3600, 86_400)  # Where an inventory divides them, in seconds.

Keys = Annotated[
    list[Annotated[bytes, msgspec.Meta(min_length=1, max_length=KEY_BYTES)]],
    msgspec.Meta(max_length=MAX_KEYS),
]
Count = Annotated[int, msgspec.Meta(ge=0)]
Salt = Annotated[bytes, msgspec.Meta(max_length=16)]


def short_id(request_id: str) -> str:
    """A client may choose it, at any length and in any characters."""
    return request_id[:MAX_ID_LENGTH].encode(errors="replace").decode()


class ProtocolError(ValueError):
    pass


class Tier(IntEnum):
    NONE = 0
    RAM = 1
    DISK = 2
    SHARED = 4


class TierStatus(msgspec.Struct):
    """None is "not measured"."""

    held_bytes: int | None = None
    limit_bytes: int | None = None
    reused_tokens: int | None = None
    lookups: int | None = None
    hits: int | None = None
    saved_seconds: float | None = None
    limit_source: str | None = None
    problem: str | None = None


class Diverged(msgspec.Struct):
    time: float
    position: int
    section: int
    lost: int
    earlier_request: str
    request: str


class Footprint(msgspec.Struct):
    """The GPUs and the weights that an engine uses."""

    devices: dict[str, int] = {}  # Each GPU's memory, by its id.
    weight_bytes: int = 0  # As on disk.
    model_folder: str | None = None
    unified_memory: bool = False


class EngineStatus(msgspec.Struct):
    id: str
    index: int  # Its data-parallel rank.
    model: str
    pid: int
    mode: Mode
    tiers: dict[str, TierStatus]
    density: str
    density_note: str | None
    variables: dict[str, str]
    footprint: Footprint
    divergences: list[Diverged]  # The latest few.
    problem: str | None  # Why it serves uncached.
    port: int | None
    missed_tokens: dict[str, int]  # By reason.


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Hello(Message):
    version: str
    role: Literal["scheduler", "worker", "tool"]
    pid: int
    engine_id: str = ""
    variables: dict[str, str] = {}
    settings: dict[str, str] = {}  # The file's, as it last knew them.
    can_replace: bool = False  # It can start a keeper of its own protocol.


class Attach(Message):
    layout: SlotLayout
    shard: Count | None = None  # A scheduler has none.
    numa_node: Count | None = None
    again: bool = False  # The engine isn't new; it had lost its keeper.
    cores: list[Count] = []  # Of that NUMA node.
    pins: bool = False  # So a segment's pages come free only once this worker has let go.
    spans_hosts: bool = False  # If it is a worker, it passes erasures on to the other hosts.


class Lookup(Message):
    keys: Keys
    reach: Reach
    tag: int = 0
    read_from: Count | None = None  # The request may queue: read ahead, from this key on.
    shared_from: Count | None = None  # Ask the shared store too, from this key on.
    salt: Salt = b""


class Cause(IntEnum):
    """Why blocks are stored. All but the first are of a request that has ended."""

    IN_USE = 0  # Just computed, or about to be needed.
    SPILL = 1  # The pool is about to reuse them.
    FLUSH = 2  # The pool is about to end.
    WRITE = 3  # The keeper wants them for the disk. The pool keeps them.


class Span(msgspec.Struct, array_like=True, gc=False):
    """Some blocks of one request."""

    keys: Keys
    reach: Reach
    tag: int
    position: Count  # How many of the request's keys come before these.
    salt: Salt
    cause: Cause = Cause.IN_USE


class Reserve(Message):
    """Asks for slots to store these blocks in. Held until `Release`."""

    spans: list[Span]


class Fetch(Message):
    """Asks for slots that hold these blocks, read from disk if need be. Held until `Release`."""

    keys: Keys
    reach: Reach


class Release(Message):
    lease: int
    filled: bool = False
    lost: list[Count] = []  # But for the blocks at these places in the lease.


class RequestStarted(Message):
    """It waits no more, and its engine's pool now has these blocks too."""

    keys: Keys
    tag: int


class RequestEnded(Message):
    """It reused its first `reused` keys. The reply is `Wanted`."""

    keys: Keys
    reach: Reach
    tag: int
    reused: Count
    worked: bool  # It computed something on top of those.
    pooled: bytes = b""  # A flag for each key: the pool has it, and will spill it.
    prompt_keys: Count = MAX_KEYS
    tokens: Count = 0
    reply_tokens: Count = 0


class PoolEnding(Message):
    """The pool holds blocks of these requests, and is about to lose them. The reply is `Order`."""

    tags: Annotated[list[int], msgspec.Meta(max_length=MAX_KEYS)]


class Invalidate(Message):
    """One file of this load was bad, and its others may be: the recompute saves them afresh."""

    keys: Keys
    is_shared: bool = False  # It was an object in the shared store.


class Keep(Message):
    """Asks that these blocks aren't evicted for a while. They may have yet to be stored."""

    name: str
    keys: Keys
    reach: Reach
    salt: Salt
    seconds: Annotated[float, msgspec.Meta(ge=0)]


class Unkeep(Message):
    name: str
    reach: Reach
    drops: bool  # Its copies go too, but for those that are kept under another name.


class WhyMissed(Message):
    """Each list has a key for the same places in one prompt, as far as it goes."""

    groups: Annotated[list[Keys], msgspec.Meta(min_length=1, max_length=2)]
    others: dict[str, Keys]  # By namespace: those of the same model.
    reach: Reach
    salt: Salt


class Served(msgspec.Struct, gc=False):
    """One request, at its first token."""

    id: str
    time: float
    prompt_tokens: int
    reused_tokens: dict[str, int]  # By tier.
    missed_tokens: dict[str, int]  # By reason.
    model: str = ""


class NoteServed(Message):
    """From an engine, and the reply to `GetServed`."""

    requests: list[Served]


class GetServed(Message):
    part_of_id: str
    most: Count


class Unmapped(Message):
    segment: int


class Report(Message):
    index: int
    tiers: dict[str, TierStatus]
    density: str
    density_asked: str | None  # The setting at the engine's start, unless a flag overrode it.
    density_note: str | None
    footprint: Footprint
    lost_tokens: int = 0
    divergences: list[Diverged] = []
    problem: str | None = None
    port: int | None = None
    missed_tokens: dict[str, int] = {}


class Clear(Message):
    """Erases the copies that match all that is given."""

    namespace: str | None = None
    model_names: list[str] = []  # Spellings of one model's name.
    salt: Salt | None = None
    thorough: bool = False  # From the engines too, and from files that aren't indexed.
    unless_shared: bool = False  # Not if another server uses the namespace.
    relayed: bool = False  # From another host, which tells the rest.
    tags: list[int] = []  # Of requests in flight, which must store no more.
    spared: list[str] = []  # Namespaces.
    shared: bool = False  # From the shared store too.
    weights: list[str] = []  # The digests that `model_names` stand for there.

    @property
    def takes_all(self) -> bool:
        return (
            self.namespace is None and self.salt is None and not (self.model_names or self.spared)
        )

    def matches_names(self, names: str) -> bool:
        return not self.model_names or not set(names.split("\n")).isdisjoint(self.model_names)

    def matches_model(self, layout: SlotLayout) -> bool:
        is_named = self.namespace in (None, layout.namespace) and self.matches_names(layout.model)
        return is_named and layout.namespace not in self.spared

    def matches(self, layout: SlotLayout, salt: bytes) -> bool:
        return self.salt in (None, salt) and self.matches_model(layout)


class GetInventory(Message):
    which: Clear = msgspec.field(default_factory=Clear)  # Nothing is erased.
    may_be_old: bool = False  # The longer that it takes to make, the older.


class MakeRoom(Message):
    """Gives RAM back ahead of something that needs this much of it."""

    size: Count


class Reload(Message):
    """The settings file is whole, and has changed."""


class GetStatus(Message):
    with_passwords: bool = False  # For a command that goes by the keeper's settings.


class GetAdvice(Message):
    pass


class GetChanges(Message):
    """Since this engine last asked."""

    afresh: bool


class Stop(Message):
    pass


class Welcome(Message):
    pid: int


class Refused(Message):
    reason: str
    other_protocol: bool = False


class Done(Message):
    pass


class Cleared(Message):
    ram_bytes: int
    disk_bytes: int
    problems: list[str] = []  # What can't be shown to be gone.
    folders: list[str] = []  # Where it looked.
    pools: list[str] = []  # Likewise.
    engines: list[str] = []  # The ids of those that are accounted for.
    tags: list[int] = []
    shared_blocks: int = 0

    def add(self, other: "Cleared") -> None:
        self.shared_blocks += other.shared_blocks
        self.ram_bytes += other.ram_bytes
        self.disk_bytes += other.disk_bytes
        for name in ("problems", "folders", "pools", "engines", "tags"):
            setattr(self, name, list(dict.fromkeys(getattr(self, name) + getattr(other, name))))


class Erase(Message):
    """To a scheduler: forget these. To a worker: pass it on. Each answers with `Erased`."""

    order: int
    request: Clear
    reached: list[str] = []  # The ids of the engines that have answered so far.


class Erased(Message):
    order: int
    result: Cleared


class SettingsUpdate(Message):
    """Sent on greeting an engine, and at each change of the settings."""

    settings: dict[str, str]  # The file's, for the next keeper to have should it vanish.
    reach: Reach  # The most that they allow this engine's requests.


class SharedState(msgspec.Struct, array_like=True):
    round_trip: float | None  # None while it doesn't answer.
    rate: float | None  # Bytes a second, if it has been read lately.


class Found(Message):
    tiers: bytes  # A `Tier` for each key.
    ram_usable: bool
    disk_usable: bool
    reach: Reach  # What the settings leave of the request's.
    disk_rate: float | None  # Bytes a second, if it has been read lately.
    ram_blocks: int = 0  # How many the tier may hold.
    room: int = MAX_KEYS  # How many more to store as they are computed. The rest wait for a spill.
    read_ahead: int = 0  # Of those on the disk, how many are in RAM already.
    shared: SharedState | None = None  # If this request may use it.


class Wanted(Message):
    places: list[int]  # Of the keys that the pool is to store now, for the disk.


class Kept(Message):
    """How many of the first keys each tier keeps, and for how long."""

    in_ram: int
    saved: int
    seconds: float


class Why(Message):
    reasons: bytes  # A `Reason` for each place.


class Held(msgspec.Struct, gc=False):
    """One tenant's copies of one namespace, in one tier."""

    layout: SlotLayout
    salt: bytes | None  # None stands for all tenants that have no row of their own.
    tier: str
    by_age: list[int]
    size: int = 0
    kept: int = 0


class Inventory(Message):
    rows: list[Held]
    in_use: list[SlotLayout]
    engines: list[str]  # The ids of those that use them.
    starting: list[int]  # The pids of those that have no namespace yet.
    folders: list[str]
    is_indexed: bool


class Order(Message):
    places: list[int]  # Of the tags, the most valuable first.


class Changes(Message):
    afresh: bool  # What was told before no longer holds, and all is told again.
    keys: list[bytes]
    tiers: bytes  # For each key, the sum of the `Tier`s that hold it for a public request.
    more: bool


class Granted(Message):
    """A slot for each key. In a store, an index of -1 means that the block isn't wanted."""

    segments: list[int]
    indexes: list[int]


class Status(Message):
    keeper_pid: int
    since: float
    mode: Mode
    cache_dir: str
    pending_writes: int
    indexed: bool
    tiers: dict[str, TierStatus]
    engines: list[EngineStatus]
    disk_written_bytes: int
    disk_errors: dict[str, int]
    evictions: dict[str, dict[str, int]]
    skipped_stores: dict[str, dict[str, int]]
    settings_problem: str | None
    host_variables: dict[str, str]
    self_started: bool
    memory_bytes: int
    memory_free_bytes: int
    divergence_lost_tokens: int | None
    unified_memory: bool
    ram_mapped_bytes: int
    memory_spare_bytes: int  # What the cache could take, whatever its share.
    unreadable_files: int
    other_folders: dict[str, int]  # What each earlier cache folder still holds.
    vanished_settings: dict[str, str]  # Those that hold though the file is gone.
    keeper_version: str
    prompt_tokens: int | None
    token_hit_rate: float | None
    missed_tokens: dict[str, int] | None  # By reason.
    shared_written_bytes: int
    shared_errors: dict[str, int]
    drives: list[DriveStatus] = []
    key: KeyStatus = KeyStatus()

    def hide_passwords(self) -> "Status":
        self.host_variables = redacted(self.host_variables)
        self.vanished_settings = redacted(self.vanished_settings)
        return self


class Forecast(msgspec.Struct):
    """The share of the prompts' tokens reused, with so many times the RAM and the disk."""

    ram: float
    disk: float
    reuse: float
    from_memory: float  # From the pool and RAM alone.


class Advice(Message):
    """Its counts are since the keeper started, or a size last changed by much."""

    forecasts: list[Forecast]
    requests: int
    seconds: float
    sampled_blocks: int
    computed_bytes: int
    pool_bytes: int  # Of all engines.
    ram_bytes: int
    disk_bytes: int
    spare_bytes: int  # What RAM could take, whatever its share.
    write_share: float  # Of the traffic, that the write budget takes just now.
    unwritten_blocks: int  # For lack of that budget.
    capped: list[str]  # The tiers in which a tenant has met its cap, which the shadows lack.


class Map(Message):
    """Comes with the segment's descriptor, once its pages are in memory."""

    segment: int
    slots: int
    slot_bytes: int


class Unmap(Message):
    segment: int


class Alive(Message):
    """Tells a slow answer from a frozen keeper."""


_Joining = Hello | Attach | Report | Unmapped | Erased
_Caching = Lookup | Reserve | Fetch | Release | Invalidate | GetChanges
_Using = RequestStarted | RequestEnded | PoolEnding | Keep | Unkeep
Inquiry = WhyMissed | NoteServed | GetServed | GetInventory | GetAdvice
Request = _Joining | _Caching | _Using | Inquiry | Clear | MakeRoom | Reload | GetStatus | Stop
Push = Map | Unmap | Alive | Erase | SettingsUpdate
_Answers = Found | Wanted | Order | Changes | Granted | Kept
_Findings = Status | Why | NoteServed | Inventory | Advice
Reply = Welcome | Refused | Done | Cleared | _Answers | _Findings | Push
DAMAGED = "a saved copy is damaged"

M = TypeVar("M", bound=Message)
REQUESTS = msgspec.msgpack.Decoder(tuple[int, Request])
REPLIES = msgspec.msgpack.Decoder(tuple[int, Reply])


def encode_frame(id: int, message: Message | msgspec.Raw) -> bytes:
    body = msgspec.msgpack.encode((id, message))
    return len(body).to_bytes(4) + body


class FrameReader(Generic[M]):
    def __init__(self, decoder: "msgspec.msgpack.Decoder[tuple[int, M]]") -> None:
        self._decoder = decoder
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[int, M]]:
        self._buffer += data
        while len(self._buffer) >= 4:
            end = 4 + int.from_bytes(self._buffer[:4])
            if end > MAX_FRAME_BYTES:
                raise ProtocolError(f"a message of {end} bytes is past {MAX_FRAME_BYTES}")
            if len(self._buffer) < end:
                return
            body = self._buffer[4:end]
            del self._buffer[:end]
            try:
                frame = self._decoder.decode(body)
            except (ValueError, RecursionError) as error:
                raise ProtocolError(f"a message can't be read: {error}") from error
            yield frame
