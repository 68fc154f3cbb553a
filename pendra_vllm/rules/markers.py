"""Finds what says "not on disk" in a request, however it is spelt and wherever it stands.

It scans JSON's bytes, in any thread. A parse would cost more, and lose a repeated key.
"""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from urllib.parse import unquote_plus

import msgspec

MARKER = "pendra_private"
SALT_PREFIX = "pendra-private"
PARAMS = "kv_transfer_params"
KEEP, KEPT = "pendra_keep", "pendra_kept"  # In a request's `PARAMS`, and in its response's.
# What these hold is the prompt's own text, which may quote a marker.
_TEXT_FIELDS = ("content", "text", "prompt", "input", "output", "system", "instructions")
_NAMES = ("endra", "ENDRA")
_MAX_LAYERS = 8  # Of JSON text in JSON text.

# What is repeated with `+` must be atomic, `(?>`, or Python before 3.11.5 loses its place.
# Between letters may stand anything but a letter, escaped or not.
_GAP = r'(?>[^a-zA-Z"\\]|\\[bfnrt/\\]|\\u(?!00[46][^0]|00[57][0-9aA])....){0,64}+'
_COLON = rf'(?:"|{_GAP}")\s*+:\s*+'
_NO_OBJECT = rf"{_COLON}(?!\{{|null)"


def _spelt(*names: str) -> str:
    """A pattern for any of the names in any case, with any separators and escapes."""

    def letter(c: str) -> str:
        return rf"(?:{c}|{c.upper()}|\\u00(?i:{ord(c):x}|{ord(c.upper()):x}))"

    loose = (_GAP.join(map(letter, filter(str.isalpha, name))) for name in names)
    return f"(?>{'|'.join([*map(re.escape, names), *loose])})"  # As written first, for speed.


def _field() -> str:
    """From a key's start. Group 1 is a marker, and group 2 a `PARAMS` that is no object."""
    text = rf'{_COLON}[\[\s]*+"{_GAP}'
    flags = _spelt(MARKER, "pendra_kv_private", "lmcache.skip_save", "skip_save")
    marker = (
        rf"{flags}{_COLON}(?!false)"
        rf"|{_spelt('cache_salt')}{text}{_spelt(SALT_PREFIX)}"
        rf"|{_spelt('prompt_cache_retention')}{text}{_spelt('in_memory', 'memory')}"
    )
    path = rf"(?:{_spelt(PARAMS, 'extra_body', 'vllm_xargs', 'x')}{_GAP}){{0,3}}?"
    return rf"{_GAP}{path}({marker})|({_spelt(PARAMS)}){_NO_OBJECT}"


def _json_text() -> str:
    """From a string's start. Its group is all of one that opens as JSON does."""
    space = r"(?> |\\[nrt]|\\u00(?:0.|20))"
    bracket = r'\{|\[(?![a-zA-Z]++\])|\\"|\\u00(?:[57][bB]|22)'  # Or a quote, but no `[INST]`.
    opening = rf"(?=\{{|{space}{{0,64}}+(?:{bracket}|{space}))"
    after_name = "|".join(f'(?<="{name})' for name in _TEXT_FIELDS)
    colons = ('": "', '":"', '" : "')  # A look behind has one width.
    no_prompt = "".join(f"(?<!(?={colon})(?:{after_name}){colon})" for colon in colons)
    whole = r'[^"\\]*+(?>\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})[^"\\]*+)*+'
    return f'{opening}(?:(?<="arguments": ")|{no_prompt})({whole})'  # The first is only quicker.


def _pattern() -> str:
    """It looks only at quotes, and leaves most within two characters. That keeps it cheap."""
    # How a name above, a separator or JSON text may begin, unless the quote is escaped.
    may_open = r'"[cekplsvxCEKPLSVX_.$@#{\[\\ -][^bdghijoqwyz](?<!\\"..)'
    common = rf'call|prompt"|properties"|{MARKER}": ?false|{PARAMS}": ?\{{|\\u[^0]'
    # Back at the string's start, and past what is common and known to be neither:
    string = rf"(?<=(?!{common})(?=(?=[^{{\[])(?:{_field()})|{_json_text()})..)"
    return rf"{may_open}{string}(?(1)(.*))"  # The first marker ends it, with the rest in group 4.


_find = re.compile(_pattern().encode(), re.DOTALL).findall
_find_misshapen = re.compile(f'"{PARAMS}{_NO_OBJECT}'.encode()).search
# For the few bodies that have our name: at the end of a longer key, split over two, or in no JSON.
_SPLIT = rf'"\s*+:\s*+\{{[^{{}}]{{0,256}}?"{_spelt("private")}{_COLON}(?!false)'
_STRAY = [
    *(rf"{name}(?:{_GAP}{_spelt('private')}{_COLON}(?!false)|{_SPLIT})" for name in _NAMES),
    rf'extra_body{_COLON}"(?>[^"\\]|\\.){{0,4096}}?{_spelt(MARKER)}[\' ]*+[:=](?! *+[fF]alse)',
]
_find_stray = [re.compile(pattern.encode()).search for pattern in _STRAY]
_SALT = re.compile(f'"{_GAP}{_spelt(SALT_PREFIX)}')
_HEADER = re.compile(b"private|save|salt|retention|params|body|xargs").search  # In lower case.
_unescape = json.JSONDecoder(strict=False).raw_decode


def scan(raw: bytes, layer: int = 0) -> tuple[bool, bool]:
    """Whether this UTF-8 JSON has a marker, and whether any `PARAMS` in it is no object.

    The second may be a marker gone wrong, so it is never public either.
    """
    if any(name.encode() in raw for name in _NAMES) and any(find(raw) for find in _find_stray):
        return True, bool(_find_misshapen(raw))
    if not (found := _find(raw)):
        return False, False
    misshapen, texts = False, []
    for marker, params, text, rest in found:
        if marker:
            return True, misshapen or bool(_find_misshapen(rest))
        if params:
            misshapen = True
        else:
            texts.append(text)
    if not (joined := b" ".join(texts)):
        return False, misshapen
    if joined.find(b"{'") >= 0:  # What Python's `str` makes of a dict.
        joined = b" ".join(t.replace(b"'", b'\\"') if t[:2] == b"{'" else t for t in texts)
    inner = _unescape(f'"{joined.decode("latin-1")}"')[0].encode("latin-1", "replace")
    return layer == _MAX_LAYERS or any(scan(inner, layer + 1)), misshapen


def _plain(value: object) -> object:
    """What JSON lacks. Tensors, pictures and the like hold no marker."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if hasattr(value, "model_fields_set") and isinstance(value, Iterable):  # Pydantic's.
        return dict(value)
    is_bytes = isinstance(value, bytes | bytearray | memoryview)
    return list(value) if isinstance(value, Sequence | Set) and not is_bytes else None


_encode = json.JSONEncoder(skipkeys=True, default=_plain).encode


def carries_marker(fields: object) -> bool:
    """Whether a marker stands in these nested objects, in its right place or not."""
    try:
        return any(scan(_encode(fields).encode()))
    except (RecursionError, ValueError):
        return True  # Too deep to search, or circular, so it can't be called public.


def salt_is_private(salt: object) -> bool:
    return isinstance(salt, str) and bool(_SALT.match(_encode(salt)))


def _in_pairs(pairs: Iterable[Iterable[str]]) -> bool:
    """A plain false can only be written as text here. A name may be a path, as in `a[b]`."""
    parts = ((part, value) for name, value in pairs for part in {name, *re.split(r"[.\[]", name)})
    return carries_marker([{part: value != "false" and value} for part, value in parts])


def in_query(query: bytes) -> bool:
    def plain(text: str) -> str:
        return unquote_plus(unquote_plus(text))  # A proxy may have encoded it again.

    # Its separators may have been encoded too, or may be part of a value.
    raw = query.decode("latin-1")
    fields = {*re.split("[&;?]", plain(raw)), *map(plain, re.split("[&;]", raw))}
    return _in_pairs(field.partition("=")[::2] for field in fields)


def in_headers(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    found = [pair for pair in headers if _HEADER(pair[0])]
    return bool(found) and _in_pairs([part.decode("latin-1") for part in pair] for pair in found)
