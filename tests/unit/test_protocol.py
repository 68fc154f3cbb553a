"""Frames on the keeper's socket: whatever arrives, only messages or ProtocolError come out."""

import hashlib
import json
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pendra_vllm.ipc import protocol as p
from pendra_vllm.rules.keys import SlotLayout
from pendra_vllm.rules.privacy import Reach

FRAMES = [
    (1, p.Hello("1.0", "worker", 7, "engine", {"PENDRA_KV_TTL": "8s"})),
    (2, p.Attach(SlotLayout("namespace", "weights", "model", (4096, 8192)), 1)),
    (3, p.Lookup([b"k" * 24, b"l" * 20], Reach.ANY)),
    (2**40, p.Reserve([p.Span([b"k" * 24], Reach.PRIVATE, -1, 0, b"s" * 16)])),
    (0, p.Report(0, {"gpu": p.TierStatus(held_bytes=1)}, "standard", None, None, p.Footprint())),
    (4, p.Stop()),
]
STREAM = b"".join(p.encode_frame(*frame) for frame in FRAMES)
cuts = st.lists(st.integers(0, len(STREAM)))


def framed(body):
    return len(body).to_bytes(4) + body


def feed(data, cuts=(), decoder=p.REQUESTS):
    """The frames, and whether it ended in a refusal."""
    reader, frames = p.FrameReader(decoder), []
    try:
        for start, end in pairwise([0, *sorted(cuts), None]):
            for frame in reader.feed(data[start:end]):
                frames.append(frame)
    except p.ProtocolError:
        return frames, True
    return frames, False


@given(cuts)
def test_frames_survive_any_split(cuts):
    assert feed(STREAM, cuts) == (FRAMES, False)


def test_the_protocols_version_is_pinned_to_its_messages():
    """If releases can no longer read each other, raise VERSION. Then pin the new digest."""
    _, shapes = msgspec.json.schema_components([p.Request, p.Reply])
    for shape in shapes.values():
        shape.pop("description", None)
    digest = hashlib.sha256(json.dumps(shapes, sort_keys=True).encode()).hexdigest()[:16]
    assert (p.VERSION, digest) == ("7", "b2ea05b8ed7318fd")


def test_a_later_release_may_add_fields_at_a_messages_end():
    frame = framed(msgspec.msgpack.encode([1, ["Fetch", [b"k"], 3, "later"]]))
    assert feed(frame) == ([(1, p.Fetch([b"k"], Reach.ANY))], False)


def test_frames_survive_arriving_byte_by_byte():
    assert feed(STREAM, range(len(STREAM))) == (FRAMES, False)


@given(st.binary() | st.binary().map(framed), cuts, st.sampled_from([p.REQUESTS, p.REPLIES]))
def test_arbitrary_bytes_read_the_same_however_they_are_split(data, cuts, decoder):
    assert feed(data, cuts, decoder) == feed(data, (), decoder)


@settings(max_examples=300)
@given(st.sampled_from(FRAMES), st.integers(0, 70), st.integers(0, 3), st.binary(max_size=4), cuts)
def test_a_mutated_frame_spoils_none_before_it(frame, at, cut, insert, cuts):
    body = p.encode_frame(*frame)[4:]
    frames, refused = feed(STREAM + framed(body[:at] + insert + body[at + cut :]), cuts)
    assert frames[: len(FRAMES)] == FRAMES
    assert len(frames) == len(FRAMES) + (not refused)


REFUSED = {
    "empty": b"",
    "unknown message": msgspec.msgpack.encode([1, ["Later"]]),
    "a reply": p.encode_frame(1, p.Done())[4:],
    "a long key": p.encode_frame(1, p.Lookup([bytes(25)], Reach.ANY))[4:],
    "an empty key": p.encode_frame(1, p.Lookup([b""], Reach.ANY))[4:],
    "too many keys": p.encode_frame(1, p.Lookup([b"k"] * (p.MAX_KEYS + 1), Reach.ANY))[4:],
    "no word on privacy": msgspec.msgpack.encode([1, ["Lookup", []]]),
    "a negative shard": p.encode_frame(1, p.Attach(FRAMES[1][1].layout, -1))[4:],
    "not UTF-8": p.encode_frame(1, p.Clear("x"))[4:].replace(b"x", b"\xff"),
    "deep nesting": b"\x92\x01\x92\xa4Stop" + b"\x91" * 100_000,
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_message_is_refused(name):
    assert feed(framed(REFUSED[name])) == ([], True)


@pytest.mark.parametrize(
    ("length", "refused"), [(2**24 - 4, False), (2**24 - 3, True), (2**32 - 1, True)]
)
def test_a_frame_over_16_mib_is_refused_from_its_first_four_bytes(length, refused):
    assert feed(length.to_bytes(4)) == ([], refused)


@pytest.mark.parametrize(
    ("message", "shape"),
    [
        (p.Hello("1.0", "tool", 7), ["Hello", "1.0", "tool", 7, "", {}, {}, False]),
        (p.Welcome(7), ["Welcome", 7]),
        (p.Stop(), ["Stop"]),
        (p.Done(), ["Done"]),
        (p.Refused("why"), ["Refused", "why", False]),
    ],
)
def test_the_messages_that_pass_between_releases_keep_their_shape(message, shape):
    assert p.encode_frame(1, message) == framed(msgspec.msgpack.encode([1, shape]))
