"""The token that changes need, and why one is refused."""

import secrets
import zlib


def _sealed(secret: str) -> str:
    """The checksum guards nothing. It tells an earlier console's token from a mistyped one."""
    return f"{secret}{zlib.crc32(secret.encode()):08x}"


def new_token() -> str:
    return _sealed(secrets.token_urlsafe(24))


def refusal(token: str, authorization: str) -> str | None:
    """None if the header holds the token."""
    if secrets.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
        return None
    if not (given := authorization.removeprefix("Bearer").strip()):
        return "Read only. Changes need the token that pendra-vllm console printed."
    if given == _sealed(given[:-8]):
        return "That token is from another run of the console. Each start prints a new one."
    return "That token is wrong. Copy all of the one that pendra-vllm console printed."
