"""The doctor's check of the shared store."""

from collections.abc import Iterator

from ...admin import shared
from ...admin.effect import InEffect
from ...tiers.shared.link import missing_client
from .finding import Finding

SLOW_SECONDS = 0.01


def check_shared(effect: InEffect) -> Iterator[Finding]:
    settings, check = effect.settings, "shared store"
    if isinstance(address := settings.shared, str):
        return
    if problem := settings.shared_problem or missing_client(address):
        yield Finding(check, "fail", problem, "Mend that, or set shared = off.")
        return
    with shared.opened(effect.home, settings) as store:
        problem, seconds = store.status().problem, store.round_trip
    keepers = effect.status.tiers.get("shared") if effect.status else None
    if (problem := problem or (keepers.problem if keepers else None)) or seconds is None:
        fix = "Check the store, its address and the key file. Until then, it is a miss."
        yield Finding(check, "warn", problem or f"{address} doesn't answer", fix)
        return
    text = f"{address} answers in {1000 * seconds:.1f} ms"
    if settings.key_file == "none":
        fix = "Set key_file, unless all who can reach the store may read and write any KV."
        yield Finding(check, "warn", f"{text}; what it holds isn't encrypted", fix)
    elif seconds > SLOW_SECONDS:
        fix = "Move it nearer to this host."
        yield Finding(check, "warn", f"{text}, so it is asked only about long prompts", fix)
    else:
        yield Finding(check, "ok", text)
