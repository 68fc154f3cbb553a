"""The disk format. A file holds one run: some blocks of a prompt, in order, with all local shards.

Its functions block, so they run in threads.

prefix   magic, format version, length of the description, its xxh3-64
header   the description, in MessagePack, padded with zeros to a multiple of 4096
blocks   all blocks of shard 0, then all of shard 1, and so on

Format 2 is for encrypted or packed files. The key's id and a seed precede the description. That
and each block are pieces of the codec, and the blocks' pieces lie end to end.
"""

import contextlib
import errno
import fcntl
import itertools
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from xxhash import xxh3_64_digest

from ...rules.keys import KEY_BYTES, SlotLayout
from ...rules.units import MIB, PAGE, round_up
from ..codec import SEED_BYTES, TAG_BYTES, Codec, Key, Scratch
from ..codec import Damaged as Damaged

FORMAT_VERSION, ENCODED_VERSION = 1, 2
MAX_RUN_BLOCKS = 1024  # Linux takes this many buffers in one call.
MAX_HEADER_BYTES = MIB
TEMPORARY_SUFFIX = ".new"
_MAGIC = b"PENDRAKV"
_PREFIX = struct.Struct("<8sII8s")
_CHECKSUM_BYTES = 8
_NO_KEY = bytes(8)
_CLEAR_BYTES = len(_NO_KEY) + SEED_BYTES
_STEP_BYTES = 4 * MIB  # Of pieces at a time, which bounds each thread's buffer.
_scratch = Scratch()


class Locked(OSError):
    """It may be whole, but wasn't saved under the key at hand."""


class Encoding(NamedTuple):
    """Of a file in format 2."""

    key: Key | None
    seed: bytes


class Header(msgspec.Struct, frozen=True, array_like=True, gc=False):
    layout: SlotLayout
    salt: bytes
    keys: Annotated[tuple[bytes, ...], msgspec.Meta(min_length=1, max_length=MAX_RUN_BLOCKS)]
    # One for each block of each shard, in the order of the file. In format 2, where its piece ends.
    checksums: bytes


_decoder = msgspec.msgpack.Decoder(Header)


def _framed(version: int, body: bytes) -> bytes:
    prefix = _PREFIX.pack(_MAGIC, version, len(body), xxh3_64_digest(body))
    return (prefix + body).ljust(round_up(len(prefix) + len(body)), b"\0")


def encode_header(header: Header, encoding: Encoding | None = None) -> bytes:
    body = msgspec.msgpack.encode(header)
    if encoding is None:
        return _framed(FORMAT_VERSION, body)
    key, seed = encoding
    Codec(key, seed).encode(
        0, memoryview(body), memoryview(out := bytearray(len(body) + TAG_BYTES))
    )
    return _framed(ENCODED_VERSION, (key.id if key else _NO_KEY) + seed + out)


def _header_size(layout: SlotLayout, salt: bytes, keys: tuple[bytes, ...], encoded: bool) -> int:
    blank = bytes(len(keys) * len(layout.slot_bytes) * _CHECKSUM_BYTES)
    body = len(msgspec.msgpack.encode(Header(layout, salt, keys, blank)))
    return round_up(_PREFIX.size + body + encoded * (_CLEAR_BYTES + TAG_BYTES))


def file_size(
    layout: SlotLayout, salt: bytes, keys: tuple[bytes, ...], encoded: bool = False
) -> int:
    """Packing makes it less."""
    blocks = len(keys) * (layout.block_bytes + encoded * TAG_BYTES * len(layout.slot_bytes))
    return _header_size(layout, salt, keys, encoded) + (round_up(blocks) if encoded else blocks)


def _end_of(header: Header, piece: int) -> int:
    """From the header's end. Pieces count from 1."""
    return int.from_bytes(header.checksums[max(piece - 1, 0) * 8 : piece * 8])


def _decrypted(body: bytes, key: Key | None) -> tuple[bytes, Encoding]:
    if len(body) <= _CLEAR_BYTES + TAG_BYTES:
        raise Damaged("the header is cut short")
    key_id, seed = body[: len(_NO_KEY)], body[len(_NO_KEY) : _CLEAR_BYTES]
    if key_id != _NO_KEY and not (key and key.id == key_id):
        raise Locked("it was saved under another key")
    encoding = Encoding(None if key_id == _NO_KEY else key, seed)
    plain = bytearray(len(body) - _CLEAR_BYTES - TAG_BYTES)
    Codec(*encoding).decode(0, memoryview(body)[_CLEAR_BYTES:], memoryview(plain))
    return bytes(plain), encoding


def read_header(fd: int, size: int, key: Key | None = None) -> tuple[Header, Encoding | None]:
    start = os.pread(fd, PAGE, 0)
    if len(start) < PAGE:
        raise Damaged("the header is cut short")
    magic, version, length, checksum = _PREFIX.unpack_from(start)
    is_ours = magic == _MAGIC and version in (FORMAT_VERSION, ENCODED_VERSION)
    if not is_ours or length > MAX_HEADER_BYTES:
        raise Damaged("not a run file of this format")
    if (end := _PREFIX.size + length) > PAGE:
        start = os.pread(fd, round_up(end), 0)
    body, padding = start[_PREFIX.size : end], start[end:]
    if xxh3_64_digest(body) != checksum or padding != bytes(len(padding)):
        raise Damaged("the header's checksum is wrong")
    body, encoding = _decrypted(body, key) if version == ENCODED_VERSION else (body, None)
    try:
        header = _decoder.decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Damaged("the header can't be read") from error
    blocks, sizes = len(header.keys), header.layout.slot_bytes
    stored = round_up(_end_of(header, blocks * len(sizes))) if encoding else blocks * sum(sizes)
    if (
        min(sizes, default=0) <= 0
        or not all(0 < len(key) <= KEY_BYTES for key in header.keys)
        or len(header.checksums) != blocks * len(sizes) * _CHECKSUM_BYTES
        or size != round_up(end) + stored
    ):
        raise Damaged("the header doesn't describe this file")
    return header, encoding


def _open_direct(path: Path | str, flags: int) -> int:
    flags |= os.O_NOFOLLOW
    try:
        return os.open(path, flags | os.O_DIRECT, 0o600)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return os.open(path, flags, 0o600)  # This file system has no direct I/O.


def _transfer(fd: int, buffers: Sequence[memoryview], offset: int, *, write: bool) -> None:
    """Reads or writes all of `buffers`."""
    rest = list(buffers)
    while rest:
        try:
            count = (os.pwritev if write else os.preadv)(fd, rest[:MAX_RUN_BLOCKS], offset)
        except OSError as error:
            if error.errno != errno.EINVAL or not _leave_direct(fd):
                raise
            continue
        if count == 0:
            raise Damaged("the file is cut short")
        offset += count
        whole = 0
        while whole < len(rest) and count >= len(rest[whole]):
            count -= len(rest[whole])
            whole += 1
        rest = rest[whole:]
        if count:
            rest[0] = rest[0][count:]


def _leave_direct(fd: int) -> bool:
    """Some file systems accept O_DIRECT at open, then refuse the transfer or its alignment."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    fcntl.fcntl(fd, fcntl.F_SETFL, flags & ~os.O_DIRECT)
    return bool(flags & os.O_DIRECT)


@contextlib.contextmanager
def _creating(path: Path) -> Iterator[int]:
    """No fsync: what a power cut spoils fails its checksum, and is a miss."""
    temporary = path.with_suffix(TEMPORARY_SUFFIX)
    fd = _open_direct(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    try:
        yield fd
        temporary.rename(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    finally:
        os.close(fd)


def _aligned(data: bytes) -> memoryview:
    (memory := mmap.mmap(-1, len(data))).write(data)
    return memoryview(memory)


def write_run(
    path: Path,
    layout: SlotLayout,
    salt: bytes,
    keys: tuple[bytes, ...],
    shards: Sequence[Sequence[memoryview]],
) -> Header:
    checksums = b"".join(xxh3_64_digest(block) for blocks in shards for block in blocks)
    header = Header(layout, salt, keys, checksums)
    with _creating(path) as fd:
        _transfer(fd, [_aligned(encode_header(header)), *itertools.chain(*shards)], 0, write=True)
    return header


def write_encoded(
    path: Path,
    layout: SlotLayout,
    salt: bytes,
    keys: tuple[bytes, ...],
    shards: Sequence[Sequence[memoryview]],
    key: Key | None,
    packs: bool,
) -> tuple[Header, Encoding, int]:
    """With the file's size."""
    codec = Codec(*(encoding := Encoding(key, os.urandom(SEED_BYTES))))
    buffer = _scratch.take(_STEP_BYTES + max(layout.slot_bytes) + 2 * PAGE)
    start = offset = _header_size(layout, salt, keys, True)
    ends, filled = [], 0
    with _creating(path) as fd:
        for number, slot in enumerate(itertools.chain(*shards), 1):
            if filled >= _STEP_BYTES:
                _transfer(fd, [buffer[: (whole := filled - filled % PAGE)]], offset, write=True)
                buffer[: filled - whole] = buffer[whole:filled]
                offset, filled = offset + whole, filled - whole
            filled += codec.encode(number, slot, buffer[filled:], packs)
            ends.append((offset + filled - start).to_bytes(8))
        buffer[filled : (whole := round_up(filled))] = bytes(-filled % PAGE)
        _transfer(fd, [buffer[:whole]], offset, write=True)
        header = Header(layout, salt, keys, b"".join(ends))
        _transfer(fd, [_aligned(encode_header(header, encoding))], 0, write=True)
    return header, encoding, offset + whole


def read_encoded(
    path: Path | str,
    header: Header,
    encoding: Encoding,
    size: int,
    shard: int,
    first: int,
    slots: Sequence[memoryview],
) -> None:
    """As `read_blocks`."""
    blocks, sizes, codec = len(header.keys), header.layout.slot_bytes, Codec(*encoding)
    start = size - round_up(_end_of(header, blocks * len(sizes)))
    before, step = shard * blocks + first, max(_STEP_BYTES // sizes[shard], 1)
    fd = _open_direct(path, os.O_RDONLY)
    try:
        for done in range(before, before + len(slots), step):
            some = slots[done - before : done - before + step]
            ends = [_end_of(header, done + count) for count in range(len(some) + 1)]
            if not 0 < ends[-1] - ends[0] <= len(some) * (sizes[shard] + TAG_BYTES):
                raise Damaged("a block has the wrong size")
            low = ends[0] - ends[0] % PAGE
            _transfer(
                fd, [buffer := _scratch.take(round_up(ends[-1]) - low)], start + low, write=False
            )
            for at, slot in enumerate(some):
                codec.decode(done + at + 1, buffer[ends[at] - low : ends[at + 1] - low], slot)
    finally:
        os.close(fd)


def read_blocks(
    path: Path | str, header: Header, size: int, shard: int, first: int, slots: Sequence[memoryview]
) -> None:
    """Fills `slots` with one shard of the blocks from `first` on, and verifies them."""
    blocks, sizes = len(header.keys), header.layout.slot_bytes
    offset = size - blocks * sum(sizes[shard:]) + first * sizes[shard]
    fd = _open_direct(path, os.O_RDONLY)
    try:
        _transfer(fd, slots, offset, write=False)
    finally:
        os.close(fd)
    start = (shard * blocks + first) * _CHECKSUM_BYTES
    found = b"".join(map(xxh3_64_digest, slots))
    if found != header.checksums[start : start + len(found)]:
        raise Damaged("a block's checksum is wrong")
