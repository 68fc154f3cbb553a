"""The shared store's address, and how to show one without its password. Pure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import SplitResult, urlsplit

SCHEMES = ("mooncake", "valkey", "valkeys", "redis", "rediss")
HIDDEN = "***"


def redact(text: str) -> str:
    """Also of an address that can't be parsed, whose password may hold any character."""
    text = re.sub(r"^(\W*\w+://)?.*@", rf"\1{HIDDEN}@", text, flags=re.DOTALL)
    return re.sub(r"(?is)((?:pass|secret|token)\w*=).*", rf"\1{HIDDEN}", text)


def redacted(settings: Mapping[str, str]) -> dict[str, str]:
    """Of variables, or of a file's entries."""
    return {k: redact(v) if k.lower().endswith("shared") else v for k, v in settings.items()}


@dataclass(frozen=True, repr=False)
class Address:
    url: str

    def __repr__(self) -> str:
        return redact(self.url)

    @property
    def parts(self) -> SplitResult:
        return urlsplit(self.url)

    @property
    def place(self) -> str:
        """The same under any user or password."""
        return self.parts.netloc.rpartition("@")[2] + self.parts.path


def parse_address(text: str) -> Address | None:
    scheme, _, rest = text.partition("://")
    address = Address(f"{scheme.lower()}://{rest}")
    try:
        parts, port = address.parts, address.parts.port
        (parts.hostname or "").encode("idna")  # As a socket will.
    except ValueError:
        return None
    is_mooncake, path = parts.scheme == "mooncake", parts.path.strip("/")
    if (
        "@" in rest.removeprefix(parts.netloc)
        or parts.fragment
        or re.search(r"[\s,]", parts.hostname or " ")
    ):
        return None
    is_whole = port and not (path or parts.username or parts.password) if is_mooncake else True
    return address if parts.scheme in SCHEMES and is_whole and (path or "0").isdecimal() else None
