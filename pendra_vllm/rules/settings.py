"""The settings: their names, what they take, and which source wins."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .addresses import Address, parse_address, redact
from .units import DAY, NUMBER, parse_duration, parse_size

Mode = Literal["off", "memory", "memory+nvme"]
MODES: tuple[Mode, ...] = ("off", "memory", "memory+nvme")  # Strictest first.
HOME_VARIABLE = "PENDRA_VLLM_HOME"
FROM_FILE = "the settings file"
MAX_VALUE_LENGTH = 4096
_QUOTES = "\"'\u201c\u201d\u2018\u2019"


class SettingsError(ValueError):
    """Its message names the setting and what it takes."""


@dataclass(frozen=True)
class Share:
    percent: float


@dataclass(frozen=True)
class Settings:
    mode: Mode = "memory+nvme"
    ownership: Literal["self", "rented", "pendra"] = "self"
    ram: Literal["auto"] | Share | int = "auto"
    disk_cap: Literal["auto"] | int = "auto"
    disk_writes: Literal["auto", "unlimited"] | int = "auto"
    cache_dir: tuple[Path, ...] = (Path("kvcache"),)  # A relative one is under the home.
    shared: Literal["off"] | Address = "off"
    key_file: Literal["unset", "none"] | Path = "unset"
    tenant_cap: Literal["off"] | Share = "off"
    ttl: float = DAY
    density: Literal["standard", "compact"] = "standard"
    private: Literal["marked", "all"] = "marked"
    keeper: Literal["auto", "external"] = "auto"
    origins: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def shared_problem(self) -> str | None:
        if self.shared == "off" or self.key_file != "unset":
            return None
        return (
            "shared needs a key_file, the same on each host: `openssl rand -hex 32` makes one. "
            "On a trusted network, key_file = none stores KV unencrypted"
        )

    @property
    def tenant_share(self) -> float:
        return self.tenant_cap.percent / 100 if isinstance(self.tenant_cap, Share) else 1


def unquote(text: str) -> str:
    """Env files and shells on other systems leave the quotes in."""
    text = text.strip()
    quoted = len(text) > 1 and text[0] in _QUOTES and text[-1] in _QUOTES
    return text[1:-1].strip() if quoted else text


def _words(text: str) -> str:
    return " ".join(text.lower().split()).replace("automatic", "auto")


def _ram(text: str) -> str | Share | int | None:
    text = _words(text)
    if share := re.fullmatch(rf"{NUMBER} ?(%|percent)", text):
        return (Share(percent) if percent else 0) if (percent := float(share[1])) <= 100 else None
    return {"auto": "auto", "off": 0}.get(text, parse_size(text))  # type: ignore[return-value]


def _tenant_cap(text: str) -> str | Share | None:
    """0% would store nothing, which nobody means by it."""
    if _words(text) in ("off", "none"):
        return "off"
    return share if isinstance(share := _ram(text), Share) else None


def _disk_cap(text: str) -> str | int | None:
    size = parse_size(text := _words(text))
    return "auto" if text in ("auto", "0") or size == 0 else size


def _disk_writes(text: str) -> str | int | None:
    if (text := _words(text)) in ("auto", "unlimited"):
        return text
    return parse_size(re.sub(r" ?(/ ?d(ay)?|(a|per) day|daily)$", "", text))


def _folder(text: str) -> Path | None:
    if not text.isprintable() or text.startswith("$"):
        return None
    if re.match(r"[^/]*:/", text):
        return None  # A URL, which would become a local folder named after its scheme.
    if _words(text) in ("off", "none", "no", "false", "0", "auto", "default"):
        return None  # Whoever types these doesn't mean a folder of that name.
    try:
        return Path(text).expanduser()
    except RuntimeError:  # No such user.
        return None


def _folders(text: str) -> tuple[Path, ...] | None:
    """Several are each a whole path, so that a name with a comma is refused, and never split."""
    names = [name.strip().replace(",,", ",") for name in re.findall(r"(?:,,|[^,])+", text)]
    is_list = "," in text.replace(",,", "")
    if is_list and (len(names) < 2 or not all(name.startswith(("/", "~")) for name in names)):
        return None
    folders = tuple(filter(None, map(_folder, names)))
    return folders if len(folders) == len(names) else None


def show_folders(folders: Iterable[Path]) -> str:
    """As `cache_dir` takes them."""
    return ",".join(str(folder).replace(",", ",,") for folder in folders)


def _shared(text: str) -> str | Address | None:
    return "off" if _words(text) in ("off", "none") else parse_address(text)


# Hex, or base64. With no padding, that differs from a path by its many capitals.
_KEY = r"[0-9a-fA-F]{32,}|[\w+/]{42,}=+|(?=(?:.*?[A-Z]){8})[A-Za-z0-9+/]{43,}"


def _key_file(text: str) -> str | Path | None:
    is_a_key = re.fullmatch(_KEY, text)  # Which would then be shown.
    return "none" if _words(text) == "none" else None if is_a_key else _folder(text)


@dataclass(frozen=True)
class Definition:
    variable: str
    parse: Callable[[str], object]
    takes: str


def _choice(variable: str, *words: str) -> Definition:
    def parse(text: str) -> str | None:
        return word if (word := _words(text).replace(" ", "")) in words else None

    return Definition(variable, parse, f"{', '.join(words[:-1])} or {words[-1]}")


def _ttl(text: str) -> float | None:
    return parse_duration(_words(text)) or None


_RAM = "auto, off, a share up to 100% (30%) or a size (64GiB, 64GB)"
_SHARED = (
    "off, mooncake://HOST:PORT, or valkey://, redis://, valkeys:// or rediss:// and "
    "[USER:PASSWORD@]HOST[:PORT][/DB], with the password percent-encoded"
)
_KEY_FILE = "the path of a file with at least 32 random bytes, not the key itself; or none"
_TENANT = "off, or a share above 0% and up to 100% (25%)"
_WRITES = "auto, unlimited or a size a day (2TB)"
_FOLDER = (
    "a folder on this host (/mnt/nvme, ~/fast), not a URL; or a whole path for each drive, with "
    "commas between. Write a comma in a folder's own name twice"
)
DEFINITIONS = {
    "mode": _choice("PENDRA_KV_CACHE", *MODES),
    "ownership": _choice("PENDRA_OWNERSHIP", "self", "rented", "pendra"),
    "ram": Definition("PENDRA_KV_RAM", _ram, _RAM),
    "disk_cap": Definition("PENDRA_KV_DISK_CAP", _disk_cap, "auto, 0 or a size (250GB, 1.5TiB)"),
    "disk_writes": Definition("PENDRA_KV_DISK_WRITES", _disk_writes, _WRITES),
    "cache_dir": Definition("PENDRA_KV_CACHE_DIR", _folders, _FOLDER),
    "shared": Definition("PENDRA_KV_SHARED", _shared, _SHARED),
    "key_file": Definition("PENDRA_KV_KEY_FILE", _key_file, _KEY_FILE),
    "tenant_cap": Definition("PENDRA_KV_TENANT_CAP", _tenant_cap, _TENANT),
    "ttl": Definition("PENDRA_KV_TTL", _ttl, "a duration above zero, with its unit (8s, 24h)"),
    "density": _choice("PENDRA_KV_DENSITY", "standard", "compact"),
    "private": _choice("PENDRA_KV_PRIVATE", "marked", "all"),
    "keeper": _choice("PENDRA_KV_KEEPER", "auto", "external"),
}
_VARIABLES = [HOME_VARIABLE, *(definition.variable for definition in DEFINITIONS.values())]


def _unknown(name: str, known: Iterable[str], near: list[str]) -> SettingsError:
    hint = f"Did you mean {near[0]}?" if near else f"There are: {', '.join(known)}."
    return SettingsError(f"{name[:80]!r} is not a setting. {hint}")


def normal_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def key_named(name: str) -> str:
    if (key := normal_name(name)) not in DEFINITIONS:
        raise _unknown(name, DEFINITIONS, difflib.get_close_matches(key, DEFINITIONS, 1))
    return key


def parse_value(key: str, text: str, source: str = "") -> Any:
    definition = DEFINITIONS[key]
    typed = unquote(text)
    value = definition.parse(typed) if 0 < len(typed) <= MAX_VALUE_LENGTH else None
    if value is None:
        where = f" (from {source})" if source else ""
        shown = "..." if key == "key_file" and len(typed) >= 32 else redact(text)[:80]
        raise SettingsError(f"{key} = {shown!r}{where}: {key} takes {definition.takes}.")
    return value


def pick_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Our variables that are set. A misspelt one is refused: it may have meant `no disk`."""
    for name in environ.keys() - _VARIABLES:
        upper = name.upper()
        kubernetes_service_link = re.search(r"_(SERVICE|PORT)(_|$)", upper)
        if kubernetes_service_link or not environ[name].strip():
            continue
        near = difflib.get_close_matches(upper, _VARIABLES, 1, cutoff=0.88)
        keyed = [d.variable for k, d in DEFINITIONS.items() if _misnames(upper, environ[name], k)]
        if near or keyed or upper.startswith("PENDRA_KV"):
            raise _unknown(name, _VARIABLES, keyed or near)
    return {name: environ[name] for name in _VARIABLES[1:] if unquote(environ.get(name, ""))}


def _misnames(variable: str, text: str, key: str) -> bool:
    # Plain PENDRA_MODE and the like may belong to the `pendra` program, unless the value is ours.
    if (variable, key) in (("PENDRA_MODE", "mode"), ("PENDRA_OWNER", "ownership")):
        return DEFINITIONS[key].parse(unquote(text)) is not None
    stems = ("KV_", "VLLM_", "") if key == "private" else ("KV_", "VLLM_")
    return any(variable == f"PENDRA_{stem}{key.upper()}" for stem in stems)


def resolve(variables: Mapping[str, str], file: Mapping[str, str]) -> Settings:
    """A variable beats the file, which beats the default."""
    values, origins = {}, {}
    for key, definition in DEFINITIONS.items():
        given = {FROM_FILE: file.get(key), definition.variable: variables.get(definition.variable)}
        for origin, text in given.items():
            if text is not None:
                values[key], origins[key] = parse_value(key, text, origin), origin
    if values.get("ownership") == "pendra":
        values.setdefault("mode", "memory")
    return Settings(**values, origins=origins)
