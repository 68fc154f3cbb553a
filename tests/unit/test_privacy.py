"""Who may use the disk, and what makes a request private."""

import json
import re
from collections import UserDict, deque
from dataclasses import make_dataclass
from functools import reduce
from itertools import product
from types import MappingProxyType

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pendra_vllm.engine.frontend.guard import Inspected, inspect
from pendra_vllm.rules.markers import carries_marker, in_headers, salt_is_private
from pendra_vllm.rules.privacy import Reach, policy_for

OFF, MEMORY, DISK = ({"PENDRA_KV_CACHE": mode} for mode in ("off", "memory", "memory+nvme"))
PENDRA, RENTED = ({"PENDRA_OWNERSHIP": owner} for owner in ("pendra", "rented"))
ALL, MARKED = ({"PENDRA_KV_PRIVATE": which} for which in ("all", "marked"))


@pytest.mark.parametrize(
    ("engine", "keeper", "file", "mode"),
    [
        ({}, {}, {}, "memory+nvme"),
        (RENTED, RENTED, {}, "memory+nvme"),
        (MEMORY, DISK, {}, "memory"),
        (DISK, MEMORY, {}, "memory"),
        (OFF, MEMORY, {}, "off"),
        (MEMORY, OFF, {}, "off"),
        ({}, {}, {"mode": "off"}, "off"),
        (DISK, {}, {"mode": "off"}, "memory+nvme"),  # The file alone yields to a variable.
        (DISK, ALL, {"mode": "off"}, "memory+nvme"),
        (PENDRA, {}, {}, "memory"),
        (PENDRA, DISK, {}, "memory"),
        ({}, PENDRA, {}, "memory"),
        (RENTED, PENDRA, {}, "memory"),
        (DISK, PENDRA, {}, "memory"),
        ({}, {}, {"ownership": "pendra"}, "memory"),
        (PENDRA | DISK, {}, {}, "memory+nvme"),
        ({}, PENDRA | DISK, {}, "memory+nvme"),
        (PENDRA, PENDRA, {"mode": "memory+nvme"}, "memory+nvme"),
    ],
)
def test_the_stricter_mode_wins(engine, keeper, file, mode):
    assert policy_for(engine, keeper, file).mode == mode


@pytest.mark.parametrize(
    ("engine", "keeper", "file", "all_private"),
    [
        ({}, {}, {}, False),
        (ALL, MARKED, {}, True),
        (MARKED, ALL, {}, True),
        ({}, {}, {"private": "all"}, True),
        ({}, MARKED, {"private": "all"}, True),
        (MARKED, DISK, {"private": "all"}, False),
    ],
)
def test_the_stricter_privacy_wins(engine, keeper, file, all_private):
    assert (policy_for(engine, keeper, file).reach is Reach.PRIVATE) is all_private


def test_one_setting_in_six_reaches_the_disk():
    cases = product(("off", "memory", "memory+nvme"), ("marked", "all"))
    reaches = [policy_for({}, {}, {"mode": mode, "private": which}).reach for mode, which in cases]
    assert reaches == [Reach.RAM, Reach.PRIVATE] * 2 + [Reach.ANY, Reach.PRIVATE]


@pytest.mark.parametrize("value", [True, 1, 0, 0.0, "true", "false", "", None, [], {}])
def test_any_value_but_a_plain_false_is_private(value):
    assert carries_marker({"kv_transfer_params": {"pendra_private": value}})


def nested(depth, core):
    return reduce(lambda inner, _: {"properties": inner}, range(depth), core)


@pytest.mark.parametrize(
    "body",
    [
        {"pendra_private": True},
        {"vllm_xargs": {"pendra_private": 1}},
        {"extra_body": {"kv_transfer_params": {"pendra_private": True}}},
        {"messages": [{"role": "system"}, {"role": "user", "pendra_private": True}]},
        {"kv_transfer_params": {"Pendra-Private": True}},
        {"kv_transfer_params": {"pendraPrivate": True}},
        {"pendra_private": False, "kv_transfer_params": {"pendra_private": True}},
        {"kv_transfer_params": {"pendra_private": False}, "cache_salt": "pendra-private"},
        {"extra_body": {"cache_salt": "pendra-private-7"}},
        pytest.param(nested(5000, {"pendra_private": True}), id="past the recursion limit"),
    ],
)
def test_a_misplaced_marker_never_fails_open(body):
    assert carries_marker(body)


@pytest.mark.parametrize(
    "body",
    [
        None,
        {"kv_transfer_params": {"pendra_private": False}, "cache_salt": "team-a"},
        {"prompt": "pendra_private", "user": "pendra-private", "logit_bias": {7: 1}},
        {"prompt": [[1, 2], []], "messages": [{"content": '{"pendra_private": true}'}]},
        pytest.param({"response_format": nested(20, {})}, id="a deep schema"),
    ],
)
def test_other_requests_are_public(body):
    assert not carries_marker(body)


def test_salts():
    for salt in ("pendra-private", "pendra-private-" + "x" * 500, "Pendra_Private:7"):
        assert salt_is_private(salt), salt
    for salt in (None, "", 7, "pendra", "private", "not-pendra-private"):
        assert not salt_is_private(salt), salt


MARK = {"pendra_private": True}


def verdict(body="{}", query="", path="/v1/completions"):
    return inspect(Inspected(path, query.encode(), body.encode()))


@pytest.mark.parametrize(
    "body",
    [
        '{"messages": [[{"role": "user", "pendra_private": true}]]}',
        '{"content": ["Hi", {"pendra_private": true}]}',
        '{"kv_transfer_params": {"pendra_private": true}, "kv_transfer_params": null}',
        '{"pendra_private": true, "pendra_private": false}',
        '{"cache_salt": "pendra-private", "cache_salt": "team-a"}',
        '{"prompt": "C:\\\\", "pendra_private"\n:\ttrue}',
        '{"kv_transfer_params.pendra_private": true}',
        '{"extra_body[kv_transfer_params][pendra_private]": true}',
        '{"extra_headers": {"X-Pendra-Private": "1"}}',
        '{"pendra\u2011private": true}',
        '{"pendra\\u2011private": true}',
        '{"lmcache": {"skip_save": true}}',
        '{"metadata.pendra_private": true}',
        '{"extra_body.metadata.PENDRA_PRIVATE": true}',
        '{"kv_transfer_params": {"pendra": {"tenant": "a", "private": true}}}',
        json.dumps({"extra_body": str([MARK])}),
        json.dumps({"extra_body": "{ pendra_private: true}"}),
        json.dumps({"extra_body": "pendra_private=true"}),
        '{"extra_body": {"kv_transfer_params": "private"}}',
        json.dumps({"extra_body": str({"kv_transfer_params": MARK})}),
        json.dumps({"extra_body": json.dumps(json.dumps(MARK))}),
        json.dumps({"extra_body": " " * 100 + json.dumps(MARK)}),
        json.dumps({"a": '{"b": "[', "c": json.dumps(MARK)}),
        pytest.param('{"a":' * 5000 + json.dumps(MARK) + "}" * 5000, id="5,000 deep"),
    ],
)
def test_a_marker_is_found_in_the_bytes(body):
    assert verdict(body) == "private"


@pytest.mark.parametrize(
    "body",
    [
        '{"kv_transfer_params": {"pendra_private" : false, "lmcache.skip_save": false}}',
        '{"prompt_cache_retention": "24h", "prompt_cache_key": "in_memory"}',
        '{"prompt_cache_retention": null, "cache_salt": null, "user": "pendra-private"}',
        '{"stop": ["pendra_private", "cache_salt"], "private": true, "pendra": true}',
        '\n{"prompt": "Hi", "unread": NaN}',
        '{"metadata.pendra_private": false, "pendra": {"private": false}}',
        json.dumps({"extra_body": json.dumps({"pendra_private": False})}),
        json.dumps({"prompt": 'Send {"pendra_private": true}. ' + "\u79c1\U0001f512" * 999}),
        json.dumps({"prompt": ['[INST] What does "pendra_private": true do?']}),
        json.dumps({"tools": [{"description": 'Adds "pendra_private": true to a body.'}]}),
        json.dumps({"arguments": json.dumps({"code": 'x = "[\\d]"', "pendra_private": False})}),
        json.dumps({"messages": [{"content": json.dumps(MARK)}]}, separators=(",", ":")),
        pytest.param(json.dumps({"response_format": nested(200, {})}), id="a very deep schema"),
    ],
)
def test_ordinary_bodies_are_public(body):
    assert verdict(body) == "public"


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("PENDRA_PRIVATE=true", "private"),
        ("a=1&%70endra_private", "private"),
        ("a=1;%2570endra+private=0", "private"),
        ("pendra_private=true&pendra_private=false", "private"),
        ("options%5Bpendra_private%5D=1", "private"),
        ("extra_body=%7B%22pendra_private%22:true%7D", "private"),
        ("Cache-Salt=%50endra-private-7", "private"),
        ("lmcache.skip_save=true", "private"),
        ("prompt_cache_retention=in-memory", "private"),
        ("x=1?pendra_private=true", "private"),
        ("?pendra_private=true", "private"),
        ("pendra_private%3Dtrue", "private"),
        ("pendra_private=false", "public"),
        ("api-version=1&team=pendra&cache_salt=a&%ff=%", "public"),
    ],
)
def test_markers_in_a_query(query, expected):
    assert verdict(query=query) == expected


def test_markers_in_headers():
    for name in (b"x-pendra-private", b"pendra_private", b"x-lmcache-skip-save"):
        assert in_headers([(b"host", b"a"), (name, b"true")])
        assert not in_headers([(name, b"false")])
    assert in_headers([(b"x-cache-salt", b"pendra-private")])
    assert not in_headers([(b"cache-control", b"private"), (b"private-token", b"pendra-private")])


@pytest.mark.parametrize(
    "hold",
    [
        lambda fields: ("Hi", fields),
        lambda fields: deque([fields]),
        lambda fields: {(1, 2): b"bytes", 3: object(), "prompt": "\ud800"} | fields,
        MappingProxyType,
        UserDict,
        make_dataclass("Options", ["fields"]),
        pydantic.create_model("Message", __config__={"extra": "allow"}).model_validate,
    ],
)
def test_markers_in_python_objects(hold):
    assert carries_marker([hold(MARK)])
    assert not carries_marker([hold({"pendra_private": False})])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32-be"])
@pytest.mark.parametrize("unread", [1, float("inf")])
def test_a_marked_render_body_gets_the_marker_in_place_and_loses_nothing(encoding, unread):
    body = {"prompt": "\u79c1", "kv_transfer_params": {"a": 1}, "unread": unread} | MARK
    request = Inspected("/v1/completions/render", b"", json.dumps(body).encode(encoding))
    assert inspect(request) == "private"
    assert json.loads(request.body) == body | {"kv_transfer_params": {"a": 1} | MARK}


def test_params_that_are_no_object_are_refused_beside_a_marker_too():
    for body in (MARK | {"kv_transfer_params": "x"}, {"kv_transfer_params": []} | MARK):
        with pytest.raises(ValueError, match="must be an object"):
            verdict(json.dumps(body))
    hidden = '{"pendra_private": true, "kv_transfer_p\\u0061rams": "x"}'
    assert verdict(hidden, path="/v1/completions/render") == "private"


BODY = {
    "model": "model",
    "messages": [
        {"role": "system", "content": 'Never say {"pendra_private": true} in C:\\'},
        {"role": "user", "content": ["Hi", {"type": "text", "text": "\u79c1"}]},
    ],
    "prompt": [[1, 2], [3]],
    "kv_transfer_params": {"pendra_private": False},
    "vllm_xargs": {},
}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(' "\\{}[]:,aupv0\n\u79c1', max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=6,
)
FIELDS = [  # A name, a value that marks, and one that doesn't.
    *(("pendra private", value, False) for value in (True, 0, None, "false", {})),
    ("lmcache skip save", True, False),
    ("cache salt", "pendra private 7", "team pendra private"),
    ("prompt cache retention", "in memory", "24h"),
]


class Pairs(list):
    """An object whose keys may repeat."""


def as_pairs(value):
    return json.loads(json.dumps(value), object_pairs_hook=Pairs)


def containers(value):
    if isinstance(value, list):
        yield value
        for item in value:
            yield from containers(item[1] if isinstance(value, Pairs) else item)


def respell(words, random):
    if not isinstance(words, str):
        return words
    case = random.choice([str.lower, str.upper, str.title])
    return random.choice(["_", "-", ".", " ", "", "__"]).join(map(case, words.split()))


def write(value, random):
    """As JSON, with escapes and spaces at random."""
    if isinstance(value, Pairs):
        colon = random.choice([":", ": ", "\n:\t"])
        return "{" + ",".join(write(k, random) + colon + write(v, random) for k, v in value) + "}"
    if isinstance(value, list):
        return "[ " + ", ".join(write(item, random) for item in value) + "]"
    share = random.choice([0, 0, 0.3, 1])

    def escape(match):
        if random.random() >= share:
            return match[0]
        return "\\u" + format(ord(json.loads(f'"{match[0]}"')), random.choice(["04x", "04X"]))

    text = json.dumps(value, ensure_ascii=random.random() < 0.5)
    if not isinstance(value, str):
        return text
    return '"' + re.sub(r"\\u....|\\.|[ -~]", escape, text[1:-1]) + '"'


@settings(max_examples=400)
@given(VALUES, st.sampled_from(FIELDS), st.booleans(), st.randoms(use_true_random=True))
def test_a_marker_planted_anywhere_in_a_valid_body_holds(noise, field, marks, random):
    name = respell(field[0], random)
    planted = Pairs([(name, respell(field[1 if marks else 2], random))])
    if random.random() < 0.3:
        planted.insert(random.randrange(2), (name, field[2]))
    for _ in range(random.randrange(4)):
        wrappers = [["Hi", planted], [[planted]], Pairs([("a", planted)]), write(planted, random)]
        planted = random.choice(wrappers)
    body = as_pairs(BODY | {"metadata": noise})
    place = random.choice(list(containers(body)))
    if not isinstance(place, Pairs):
        additions = [planted]
    else:
        additions = planted if isinstance(planted, Pairs) else [("extra_body", planted)]
    for addition in additions:
        place.insert(random.randint(0, len(place)), addition)
    text = write(body, random)
    json.loads(text)
    assert verdict(text) == ("private" if marks else "public")


@pytest.mark.parametrize(
    ("body", "salt"),
    [
        (b'{"cache_salt": "a", "unread": NaN}', "a"),
        (b'{"cache\\u005fsalt": "a"}', "a"),
        ('{"cache_salt": "a"}'.encode("utf-16"), "a"),
        (b'{"messages": [{"cache_salt": "a"}]}', None),
        (b"--form\r\ncache_salt", None),
    ],
)
def test_a_salt_is_read_from_a_body_as_vllm_would(body, salt):
    assert Inspected("/cohere/v2/chat", b"", body).salt == salt
