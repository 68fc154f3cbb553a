"""What the scheduler side knows of each request: its privacy, its keys, the keeper's answer."""

import secrets
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.kv_offload.base import OffloadKey
from vllm.v1.request import Request

from ..keeper.home import Home
from ..keeper.link import Answer
from ..keeper.protocol import Found, Reply
from ..rules.keys import salt_digest
from ..rules.privacy import carries_marker, salt_is_private
from .adapters import Adapters
from .guard import VERDICT

logger = init_logger("vllm.pendra")


class Question(NamedTuple):
    keys: list[OffloadKey]
    answer: Answer
    whole: bool  # Or only about the prompt's opening.


@dataclass(eq=False)
class Tracked:
    request: Request
    private: bool
    salt: bytes
    epoch: str | None
    adapter: str | None
    chain: int = field(default_factory=lambda: secrets.randbits(62))
    cleared_for_disk: bool = False
    # The lookup.
    question: Question | None = None
    asked_at: float = float("-inf")
    waiting_since: float | None = None
    found: Found | None = None
    tiers: dict[OffloadKey, int] = field(default_factory=dict)
    awaited_store: bytes | None = None
    # The load, and what it brought.
    pool_tokens: int = 0
    load_began: float = 0.0
    loaded: Counter[str] = field(default_factory=Counter)
    declined: bool = False
    counted_by_vllm: bool = False
    reused_tokens: int | None = None  # Known once it first runs.
    stores: int = 0
    finished: bool = False

    @property
    def off_disk(self) -> bool:
        return self.private or not self.cleared_for_disk

    def learn_privacy(self, answer: Reply) -> None:
        """The keeper holds the live settings. What they once made private stays so."""
        if isinstance(answer, Found):
            self.private |= answer.private
            self.cleared_for_disk = True


class Requests:
    def __init__(self, config: VllmConfig, home: Home) -> None:
        self.by_id: dict[str, Tracked] = {}
        self._shares_media_ids = config.ec_transfer_config is not None
        self._run = secrets.token_hex(16)
        self.unsavable = True  # Until the engine's identity is known.
        self.adapters = Adapters(config, home)
        self.epoch: str | None = None  # Set once the weights may have changed in place.

    def admit(self, request: Request, has_partial_tails: bool) -> None:
        extra = (request.sampling_params and request.sampling_params.extra_args) or {}
        own = request.abort_immediately or request.resumable  # vLLM made it, past our guard.
        if request.sampling_params is not None and VERDICT not in extra and not own:
            logger.warning_once(
                "Pendra keeps these requests off the disk: they come through a front end where "
                "it can't see private markers (Rust, gRPC, or AsyncLLM without vLLM's HTTP app)."
            )
        private = (
            extra.get(VERDICT) != "public"
            or carries_marker(extra)
            or salt_is_private(request.cache_salt)
        )
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            request.kv_transfer_params = None
        elif has_partial_tails and params.get("max_offload_tokens") is not None:
            # Below a partial tail, it trips an assertion that ends the engine.
            request.kv_transfer_params, private = params | {"max_offload_tokens": None}, True

        adapter = request.lora_request and self.adapters.for_request(request.lora_request)
        never_again = bool(self.unsavable or self.epoch or (adapter and not adapter.identified))
        digest = adapter.digest if adapter else None
        self.by_id[request.request_id] = Tracked(
            request, private or never_again, salt_digest(request.cache_salt), self.epoch, digest
        )
        # Past our front end, nothing keeps a client's media ids to this run.
        unscoped = VERDICT not in extra or self._shares_media_ids
        run = self._run if request.mm_features and unscoped else None
        if scope := [part for part in (self.epoch, digest, run) if part]:
            # Through the salt, so that vLLM's pool can't hand us older blocks to store either.
            request.cache_salt = "/".join([request.cache_salt or "", *scope])
            request.block_hashes.clear()
            request.update_block_hashes()

    def is_spoiled(self, tracked: Tracked) -> bool:
        """The weights or its adapter changed under it, so its keys no longer name its bytes."""
        lora = tracked.request.lora_request
        if (
            lora
            and tracked.adapter
            and not self.adapters.is_current(lora.lora_int_id, tracked.adapter)
        ):
            if not tracked.request.is_finished():
                self.adapters.distrusted.add(tracked.adapter)
            return True
        return tracked.epoch != self.epoch
