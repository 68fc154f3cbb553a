"""The disk format. A file holds one run: some blocks of a prompt, in order, with all local shards.

Its functions block, so they run in threads.

prefix   magic, format version, length of the description, its xxh3-64
header   the description, in MessagePack, padded with zeros to a multiple of 4096
blocks   all blocks of shard 0, then all of shard 1, and so on
"""

import errno
import fcntl
import itertools
import mmap
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from xxhash import xxh3_64_digest

from ...rules.keys import KEY_BYTES, SlotLayout
from ...rules.units import MIB, PAGE, round_up
from ..codec import Damaged as Damaged

FORMAT_VERSION = 1
MAX_RUN_BLOCKS = 1024  # Linux takes this many buffers in one call.
MAX_HEADER_BYTES = MIB
TEMPORARY_SUFFIX = ".new"
_MAGIC = b"PENDRAKV"
_PREFIX = struct.Struct("<8sII8s")
_CHECKSUM_BYTES = 8


class Header(msgspec.Struct, frozen=True, array_like=True, gc=False):
    layout: SlotLayout
    salt: bytes
    keys: Annotated[tuple[bytes, ...], msgspec.Meta(min_length=1, max_length=MAX_RUN_BLOCKS)]
    checksums: bytes  # One for each block of each shard, in the order of the file.


_decoder = msgspec.msgpack.Decoder(Header)


def encode_header(header: Header) -> bytes:
    body = msgspec.msgpack.encode(header)
    prefix = _PREFIX.pack(_MAGIC, FORMAT_VERSION, len(body), xxh3_64_digest(body))
    return (prefix + body).ljust(round_up(len(prefix) + len(body)), b"\0")


def file_size(layout: SlotLayout, salt: bytes, keys: tuple[bytes, ...]) -> int:
    blank = bytes(len(keys) * len(layout.slot_bytes) * _CHECKSUM_BYTES)
    return len(encode_header(Header(layout, salt, keys, blank))) + len(keys) * layout.block_bytes


def read_header(fd: int, size: int) -> Header:
    start = os.pread(fd, PAGE, 0)
    if len(start) < PAGE:
        raise Damaged("the header is cut short")
    magic, version, length, checksum = _PREFIX.unpack_from(start)
    if (magic, version) != (_MAGIC, FORMAT_VERSION) or length > MAX_HEADER_BYTES:
        raise Damaged("not a run file of this format")
    end = _PREFIX.size + length
    if end > PAGE:
        start = os.pread(fd, round_up(end), 0)
    body, padding = start[_PREFIX.size : end], start[end:]
    if xxh3_64_digest(body) != checksum or padding != bytes(len(padding)):
        raise Damaged("the header's checksum is wrong")
    try:
        header = _decoder.decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Damaged("the header can't be read") from error
    blocks, sizes = len(header.keys), header.layout.slot_bytes
    if (
        min(sizes, default=0) <= 0
        or not all(0 < len(key) <= KEY_BYTES for key in header.keys)
        or len(header.checksums) != blocks * len(sizes) * _CHECKSUM_BYTES
        or size != round_up(end) + blocks * sum(sizes)
    ):
        raise Damaged("the header doesn't describe this file")
    return header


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


def write_run(
    path: Path,
    layout: SlotLayout,
    salt: bytes,
    keys: tuple[bytes, ...],
    shards: Sequence[Sequence[memoryview]],
) -> Header:
    """No fsync: what a power cut spoils fails its checksum, and is a miss."""
    checksums = b"".join(xxh3_64_digest(block) for blocks in shards for block in blocks)
    header = Header(layout, salt, keys, checksums)
    encoded = encode_header(header)
    aligned = mmap.mmap(-1, len(encoded))
    aligned.write(encoded)
    temporary = path.with_suffix(TEMPORARY_SUFFIX)
    fd = _open_direct(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    try:
        _transfer(fd, [memoryview(aligned), *itertools.chain(*shards)], 0, write=True)
        temporary.rename(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    finally:
        os.close(fd)
    return header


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
