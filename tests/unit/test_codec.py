"""The codec and the key file: every bit comes back, and no change passes."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pendra_vllm.tiers import codec
from pendra_vllm.tiers.codec import TAG_BYTES, Codec, Damaged, Key, Packing
from pendra_vllm.tiers.keyring import read_key

KEYS = pytest.mark.parametrize("key", [None, Key(b"k" * 32)], ids=["no key", "key"])


def values(size, dtype="bf16"):
    floats = np.random.default_rng(0).normal(size=size // 2).astype(np.float32)
    return (floats.view(np.uint16)[1::2] if dtype == "bf16" else floats[: size // 4]).tobytes()


def encoded(key, plain, packs, seed=b"seed", number=3):
    out = memoryview(bytearray(len(plain) + TAG_BYTES))
    return bytes(out[: Codec(key, seed).encode(number, memoryview(plain), out, packs)])


def decoded(key, piece, size, seed=b"seed", number=3):
    Codec(key, seed).decode(number, memoryview(piece), slot := memoryview(bytearray(size)))
    return bytes(slot)


@KEYS
@given(st.integers(1, 8), st.sampled_from(["bf16", "fp32", "zeros", "noise"]), st.booleans())
def test_every_bit_comes_back(key, pages, kind, packs):
    size = pages * 4096
    plain = {"zeros": bytes(size), "noise": random.Random(0).randbytes(size)}.get(kind)
    piece = encoded(key, plain := plain or values(size, kind), packs)
    assert decoded(key, piece, size) == plain
    assert (len(piece) < 0.75 * size) == (packs and kind in ("bf16", "zeros"))
    assert key is None or kind == "zeros" or plain[:16] not in piece


@KEYS
@given(st.integers(0, 10**6), st.booleans())
def test_a_flipped_cut_or_moved_piece_is_damaged(key, place, packs):
    piece = encoded(key, values(4096), packs)
    at = place % len(piece)
    flipped = piece[:at] + bytes([piece[at] ^ 1 << place % 8]) + piece[at + 1 :]
    for args in (
        (flipped, 4096),
        (piece[:at], 4096),
        (piece, 4096, b"other"),
        (piece, 4096, b"seed", 4),
    ):
        with pytest.raises(Damaged):
            decoded(key, *args)
    with pytest.raises(Damaged):
        decoded(Key(b"x" * 32), piece, 4096)


@pytest.mark.parametrize(
    ("dtype", "link", "pays"), [("bf16", 1e6, True), ("fp32", 1e6, False), ("bf16", 1e11, False)]
)
def test_only_16_bit_kv_on_a_slow_link_is_packed(dtype, link, pays):
    sample = memoryview(values(codec.TRIAL_BYTES, dtype))
    assert Packing(lambda: 0).pays("namespace", sample, link) == pays


def test_a_text_key_is_the_same_however_it_was_saved(tmp_path):
    def id_of(content):
        (tmp_path / "key").write_bytes(content)
        return read_key(tmp_path / "key").id

    text = b"0123456789abcdef" * 4
    assert len({id_of(x) for x in (text, text + b"\n", b"\xef\xbb\xbf" + text + b"\r\n")}) == 1
    assert id_of(b"\xff" * 32) != id_of(b"\xff" * 32 + b"\n") != id_of(text)
    for content in (b"short" + b" " * 40, b"k" * 5000):
        with pytest.raises(OSError, match="must hold 32 to 4096 bytes"):
            id_of(content)
    with pytest.raises(OSError, match="no plain file"):
        read_key("/dev/urandom")
