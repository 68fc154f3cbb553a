"""The disk format: what is written comes back, and nothing else does."""

import errno
import fcntl
import hashlib
import mmap
import os
import struct

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_digest

from pendra_vllm.rules.keys import SlotLayout
from pendra_vllm.tiers.disk.runfile import Damaged, file_size, read_blocks, read_header, write_run

PAGE = 4096
SALT = b"s" * 16


def slot(content):
    (view := memoryview(mmap.mmap(-1, len(content))))[:] = content  # Aligned, for direct I/O.
    return view


class Run:
    """Fixed content, different in every block of every shard."""

    def __init__(self, blocks=3, sizes=(PAGE, 2 * PAGE)):
        self.layout = SlotLayout("namespace", "weights", "model", tuple(sizes))
        self.keys = tuple(block.to_bytes(24) for block in range(blocks))
        self.shards = [
            [hashlib.shake_128(f"{shard} {block}".encode()).digest(size) for block in range(blocks)]
            for shard, size in enumerate(sizes)
        ]

    def write(self, path):
        shards = [list(map(slot, blocks)) for blocks in self.shards]
        return write_run(path, self.layout, SALT, self.keys, shards)


def header_of(path):
    with path.open("rb") as file:
        return read_header(file.fileno(), path.stat().st_size)[0]


def read(path, header, shard, first, count):
    slots = [slot(bytes(header.layout.slot_bytes[shard])) for _ in range(count)]
    size = file_size(header.layout, header.salt, header.keys)
    read_blocks(path, header, size, shard, first, slots)
    return list(map(bytes, slots))


def read_all(path, header=None):
    header = header or header_of(path)
    shards = range(len(header.layout.slot_bytes))
    return [read(path, header, shard, 0, len(header.keys)) for shard in shards]


def headed(body, version=1):
    """A header with a valid checksum, built without the code under test."""
    start = b"PENDRAKV" + struct.pack("<II", version, len(body)) + xxh3_64_digest(body) + body
    return start + bytes(-len(start) % PAGE)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "1.kv"


def put(folder, content):
    (path := folder / "made.kv").unlink(missing_ok=True)  # Truncating would wait for the drive.
    path.write_bytes(content)
    return path


shard_sizes = st.lists(st.sampled_from([PAGE, PAGE, 3 * PAGE, 100]), min_size=1, max_size=3)


@given(st.integers(1, 6), shard_sizes, st.data())
def test_any_part_of_any_shard_comes_back(scratch, blocks, sizes, data):
    run, path = Run(blocks, sizes), scratch / "1.kv"
    assert run.write(path) == (header := header_of(path))
    assert path.stat().st_size == file_size(run.layout, SALT, run.keys)
    shard = data.draw(st.integers(0, len(sizes) - 1))
    first = data.draw(st.integers(0, blocks - 1))
    count = data.draw(st.integers(1, blocks - first))
    assert read(path, header, shard, first, count) == run.shards[shard][first : first + count]


def test_the_longest_run_has_a_header_of_many_pages(path):
    (run := Run(1024, [PAGE])).write(path)
    assert read_all(path) == run.shards


def test_format_version_1_is_pinned(path):
    """If this fails, saved files can't be read any more: raise the format version."""
    run = Run()
    blocks = [block for shard in run.shards for block in shard]
    layout = ["namespace", "weights", "model", [PAGE, 2 * PAGE]]
    fields = [layout, SALT, run.keys, b"".join(map(xxh3_64_digest, blocks))]
    golden = headed(msgspec.msgpack.encode(fields)) + b"".join(blocks)
    pinned = "0cbadb21bf8fb695688f15ef826d5e10ff98d1f99a78534ff701908b00e7f336"
    assert hashlib.sha256(golden).hexdigest() == pinned
    header = run.write(path)
    assert path.read_bytes() == golden
    assert path.stat().st_mode & 0o777 == 0o600
    assert header_of(path) == header
    assert read_all(path) == run.shards


def test_every_flipped_byte_of_a_header_is_caught(path):
    Run().write(path)
    content = path.read_bytes()
    with path.open("r+b") as file:
        for at in range(PAGE):
            os.pwrite(file.fileno(), bytes([content[at] ^ 1 << at % 8]), at)
            with pytest.raises(Damaged):
                read_header(file.fileno(), len(content))
            os.pwrite(file.fileno(), content[at : at + 1], at)


@pytest.fixture(scope="module")
def whole(scratch):
    """The header and the bytes of a good file of ten pages."""
    return Run().write(scratch / "whole.kv"), (scratch / "whole.kv").read_bytes()


@given(st.integers(PAGE, 10 * PAGE - 1), st.integers(1, 255))
def test_any_flipped_byte_of_a_block_is_caught(scratch, whole, at, bits):
    content = bytearray(whole[1])
    content[at] ^= bits
    with pytest.raises(Damaged):
        read_all(put(scratch, content))


@pytest.mark.parametrize("size", [0, 23, PAGE - 1, PAGE, 4 * PAGE, 10 * PAGE - 1])
def test_truncation_is_caught_at_indexing_and_after_it(scratch, whole, size):
    header, content = whole
    path = put(scratch, content[:size])
    with pytest.raises(Damaged):
        header_of(path)
    with pytest.raises(Damaged):
        read_all(path, header)


def test_swapped_blocks_are_caught_and_the_others_still_load(scratch, whole):
    header, content = whole
    pages = [content[at : at + PAGE] for at in range(0, len(content), PAGE)]
    pages[1], pages[2] = pages[2], pages[1]
    path = put(scratch, b"".join(pages))
    for first, count in ((0, 1), (1, 1), (0, 3)):
        with pytest.raises(Damaged):
            read(path, header, 0, first, count)
    assert read(path, header, 0, 2, 1) == Run().shards[0][2:]


@pytest.mark.parametrize("calls", [["open"], ["pwritev", "preadv"]])
def test_buffered_io_takes_over_where_direct_io_is_refused(path, monkeypatch, calls):
    refused = set()

    def refusing(name, original):
        def call(target, second, *rest):
            flags = second if name == "open" else fcntl.fcntl(target, fcntl.F_GETFL)
            if flags & os.O_DIRECT:
                refused.add(name)
                raise OSError(errno.EINVAL, "Invalid argument")
            return original(target, second, *rest)

        return call

    try:
        os.close(os.open(path, os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder itself has no direct I/O")
    for name in calls:
        monkeypatch.setattr(os, name, refusing(name, getattr(os, name)))
    Run().write(path)
    assert read_all(path) == Run().shards
    assert refused == set(calls)


@pytest.mark.parametrize("most", [1000, PAGE, PAGE + 1, 3 * PAGE])
def test_short_reads_and_writes_are_continued(path, whole, monkeypatch, most):
    def shortened(original):
        def call(fd, buffers, offset):
            left, cut = most, []
            for buffer in buffers:
                cut.append(buffer[:left])
                left -= len(cut[-1])
            return original(fd, cut, offset)

        return call

    for name in ("pwritev", "preadv"):
        monkeypatch.setattr(os, name, shortened(getattr(os, name)))
    Run().write(path)
    assert path.read_bytes() == whole[1]
    assert read_all(path) == Run().shards


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EINVAL])
def test_a_failed_write_leaves_no_file(path, monkeypatch, code):
    def fail(*_):
        assert not path.exists()  # It has its name only once it is whole.
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "pwritev", fail)
    with pytest.raises(OSError, match=os.strerror(code)):
        Run().write(path)
    assert not list(path.parent.iterdir())


def body(sizes=(PAGE,), salt=b"", keys=(b"k",), checksums=bytes(8)):
    return msgspec.msgpack.encode([["n", "w", "m", sizes], salt, keys, checksums])


def test_the_control_for_hostile_headers_is_read(scratch):
    assert header_of(put(scratch, headed(body()) + bytes(PAGE))).keys == (b"k",)


HOSTILE = {
    "a later version": headed(body(), version=2),
    "no shards": headed(body(sizes=(), checksums=b"")),
    "an empty shard": headed(body(sizes=(0, PAGE), checksums=bytes(16))),
    "a negative shard": headed(body(sizes=(-PAGE, 2 * PAGE), checksums=bytes(16))),
    "a huge shard": headed(body(sizes=(2**64 - 1,))),
    "no keys": headed(body(keys=(), checksums=b"")),
    "a long key": headed(body(keys=(bytes(25),))),
    "too many keys": headed(body((2,), keys=(b"k",) * 2048, checksums=bytes(8 * 2048))),
    "too few checksums": headed(body(checksums=b"")),
    "a name that isn't UTF-8": headed(body().replace(b"\xa1m", b"\xa1\xff")),
    "deep nesting": headed(b"\x95" + body()[1:] + b"\x91" * 100_000),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_fields_under_a_valid_checksum_are_refused(scratch, name):
    with pytest.raises(Damaged):
        header_of(put(scratch, HOSTILE[name] + bytes(PAGE)))


@given(st.integers(0, len(body())), st.integers(0, 4), st.binary(max_size=4))
def test_a_mutated_header_is_refused_or_describes_its_file(scratch, at, cut, insert):
    content = headed(body()[:at] + insert + body()[at + cut :]) + bytes(PAGE)
    try:
        header = header_of(put(scratch, content))
    except Damaged:
        return
    assert len(header.keys) * header.layout.block_bytes == PAGE


@given(st.sampled_from([b"", b"PENDRAKV\1\0\0\0"]), st.binary(), st.sampled_from([0, PAGE]))
def test_arbitrary_bytes_are_refused(scratch, start, rest, padding):
    with pytest.raises(Damaged):
        header_of(put(scratch, start + rest + bytes(padding)))


def test_a_length_past_the_limit_is_refused_without_reading_it(scratch, monkeypatch):
    path, asked, pread = put(scratch, headed(bytes(2**20 + 1))), [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, n, at: asked.append(n) or pread(fd, n, at))
    with pytest.raises(Damaged):
        header_of(path)
    assert asked == [PAGE]
