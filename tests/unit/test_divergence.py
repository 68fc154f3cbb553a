import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pendra_vllm.cli.explain.explain import matches_again
from pendra_vllm.engine.telemetry.divergence import fingerprints_of
from pendra_vllm.rules import divergence
from pendra_vllm.rules.divergence import MAX_SECTION, Finder, common_length

KEY = bytes(range(7, 39))
BLOCK = 32


def text(seed, length):
    return random.Random(str(seed)).choices(range(100, 49000), k=length)


class Engine:
    """A cache that forgets nothing."""

    def __init__(self):
        self._finder, self._seen = Finder(), []

    def ask(self, tokens, key=KEY, media=()):
        marks = fingerprints_of(tokens, key, media)
        shared = max((common_length(marks, seen, 4) for seen in self._seen), default=0)
        self._seen.append(marks)
        return self._finder.observe(marks, shared // BLOCK * BLOCK, BLOCK)


@given(
    st.integers(0, 3000), st.integers(0, MAX_SECTION), st.integers(1, MAX_SECTION), st.booleans()
)
def test_a_short_change_is_found_to_the_token_however_it_shifts_the_rest(head, one, two, swap):
    engine, (one, two) = Engine(), (two, one) if swap else (one, two)
    assert engine.ask(text("head", head) + text("one", one) + text("tail", 2000)) is None
    found = engine.ask(text("head", head) + text("two", two) + text("tail", 2000))
    assert found[:3] == (head, two, 2000)


@pytest.mark.parametrize("period", [1, 5, 64, 150])
def test_text_that_repeats_itself_is_no_obstacle(period):
    engine, tail = Engine(), (text("line", period) * 2000)[:2000]
    engine.ask(text("head", 14) + text(1, 9) + tail)
    found = engine.ask(text("head", 14) + text(2, 11) + tail)
    assert (found.position, found.lost) == (14, pytest.approx(2000, abs=64))


@pytest.mark.parametrize("gap", [100, 240, 300, 1000])
def test_all_that_follows_several_changing_fields_is_counted(gap):
    engine = Engine()
    for stamp in (9, 11):
        fields = (text((stamp, n), stamp + 5 * n) + text(n, gap) for n in range(5))
        found = engine.ask(text("head", 14) + [token for field in fields for token in field])
    assert found[:3] == (14, 11, 5 * gap)


@pytest.mark.parametrize("opening", [300, 1000])
def test_tenants_that_take_turns_are_each_compared_with_their_own(opening):
    engine = Engine()
    for turn in range(8):
        found = engine.ask(text(turn % 2, opening) + text(("stamp", turn), 9) + text("body", 2000))
        assert found == ((opening, 9, 2000, "") if turn > 1 else None)


def test_a_stamped_system_prompt_loses_each_chats_own_history_too():
    engine = Engine()
    for turn in range(1, 4):
        for user in "ab":
            history = text(user, 600 * turn)
            found = engine.ask(text((turn, user), 10) + text("system", 500) + history)
            assert turn == 1 or found.lost == 500 + 600 * (turn - 1)


@given(st.randoms(use_true_random=False), st.integers(0, 2000))
def test_chats_under_one_system_prompt_raise_no_alarm(generator, system):
    engine, template = Engine(), text("end of turn", 12)
    chats = [text("system", system) for _ in range(4)]
    for turn in range(16):
        chat = generator.choice(chats)
        words = text(generator.choice((turn, "thanks")), generator.choice((3, 40, 40, 200)))
        chat += words + template
        assert engine.ask(chat) is None
        chat += text(("reply", turn), generator.randrange(300)) + template


def test_what_is_no_early_divergence():
    engine, head, tail = Engine(), text("head", 14), text("tail", 2000)
    engine.ask(head + text(1, 9) + tail)
    assert engine.ask(head + text(2, 9) + tail, key=KEY[::-1]) is None, "another salt"
    assert engine.ask(head + text(3, 9) + tail[:200]) is None, "little is lost"
    assert engine.ask(head + text(4, 600) + tail) is None, "the change is long"
    for picture in (1, 2):
        tokens = head + text(picture + 4, 9) + [7] * 576
        assert engine.ask(tokens, media=[(23, 576, picture)]) is None, "another picture"
    finder, marks = Finder(), fingerprints_of(tail, KEY)
    assert [finder.observe(marks, 0, BLOCK) for _ in range(2)] == [None, None], "an evicted repeat"


def test_memory_is_bounded_and_the_latest_prompts_stay(monkeypatch):
    monkeypatch.setattr(divergence, "MAX_TOKENS", 10_000)
    finder = Finder()
    for number in range(100):
        finder.observe(fingerprints_of(text(number, 1000), KEY), 0, BLOCK)
        held = {marks for index in (finder._newer, finder._older) for marks in index.values()}
        assert sum(map(len, held)) <= 2 * 10_000 * 4
    for number, lost in ((95, 1000), (5, None)):
        found = finder.observe(fingerprints_of([1, *text(number, 1000)], KEY), 0, BLOCK)
        assert (found and found.lost) == lost


@given(st.permutations(range(5)))
def test_explain_finds_every_moved_section(order):
    sections = [text(number, 100) for number in range(5)]
    a, b = ([t for n in numbers for t in sections[n]] for numbers in (range(5), order))
    parted = 100 * next((n for n in range(5) if order[n] != n), 5)
    stretches = matches_again(a, b, parted)
    assert sum(length for _, _, length in stretches) == 500 - parted
    assert all(a[i : i + length] == b[j : j + length] for i, j, length in stretches)
