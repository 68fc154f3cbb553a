"""One result of `pendra-vllm doctor`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    level: Literal["ok", "warn", "fail"]
    detail: str
    fix: str | None = None
