"""What the scheduler side knows of each request: its privacy, its keys, the keeper's answer."""

import secrets
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.kv_offload.base import OffloadKey
from vllm.v1.request import Request

from ..keeper.link import Answer
from ..keeper.protocol import Found, Reply
from ..rules.keys import salt_digest
from ..rules.markers import carries_marker, salt_is_private
from .adapters import Adapters
from .guard import verdict_on
from .inputs import name_rendered_media, unhashed_inputs
from .setup import SAVE_SPLIT, SPLITS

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
    adapter: str | None
    marked: bool  # Private, and not only kept off the disk.
    split: bool  # Between a prefill and a decode engine.
    chain: int = field(default_factory=lambda: secrets.randbits(62))
    cleared_for_disk: bool = False
    spoiled: bool = False  # Erased, or the weights changed under it: it loads and stores no more.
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

    @property
    def is_public(self) -> bool:
        """Known only once the keeper has answered."""
        return self.cleared_for_disk and not self.marked

    def learn_privacy(self, answer: Reply) -> None:
        """The keeper holds the live settings. What they once made private stays so."""
        if isinstance(answer, Found):
            self.private |= answer.private
            self.marked |= answer.all_private
            self.cleared_for_disk = True


class Requests:
    def __init__(self, config: VllmConfig) -> None:
        self.by_id: dict[str, Tracked] = {}
        self._config = config
        self._shares_media_ids = config.ec_transfer_config is not None
        self._options = config.kv_transfer_config.kv_connector_extra_config  # type: ignore[union-attr]
        self._run = secrets.token_hex(16)
        self.unsavable = True  # Until the engine's identity is known.
        self.adapters = Adapters(config)
        self.epoch: str | None = None  # Set while the weights aren't those that were loaded.

    def admit(self, request: Request, has_partial_tails: bool) -> Tracked:
        # First, since vLLM's own code needs it even if the rest should fail.
        params, capped = request.kv_transfer_params, False
        if not isinstance(params, dict):
            request.kv_transfer_params = None
        elif capped := has_partial_tails and params.get("max_offload_tokens") is not None:
            # Below a partial tail, it trips an assertion that ends the engine.
            request.kv_transfer_params = params | {"max_offload_tokens": None}

        extra = (request.sampling_params and request.sampling_params.extra_args) or {}
        own = request.abort_immediately or request.resumable  # vLLM made it, past our guard.
        verdict = verdict_on(request)
        if request.sampling_params is not None and verdict is None and not own:
            logger.warning_once(
                "Pendra keeps these requests off the disk: they come through a front end where "
                "it can't see private markers (Rust, gRPC, or AsyncLLM without vLLM's HTTP app)."
            )
        split = bool(self._options.get(SPLITS) and params)
        marked = (
            verdict != "public"
            or carries_marker(extra)
            or salt_is_private(request.cache_salt)
            or (split and not self._options.get(SAVE_SPLIT))  # Its proxy may have overwritten one.
        )
        adapter = request.lora_request and self.adapters.for_request(request.lora_request)
        never_again = bool(self.unsavable or self.epoch or (adapter and not adapter.identified))
        is_unknown = bool(request.lora_request and not adapter)
        digest = adapter.digest if adapter else secrets.token_hex(16) if is_unknown else None
        salt = salt_digest(request.cache_salt)
        private = marked or capped or never_again
        tracked = Tracked(request, private, salt, digest, marked, split)
        tracked.spoiled = is_unknown
        self.by_id[request.request_id] = tracked
        # Past our front end, nothing keeps a client's media ids to this run.
        unscoped = verdict is None or self._shares_media_ids
        run = self._run if request.mm_features and unscoped else None
        lora = self._config.lora_config
        tower = digest if lora and lora.enable_tower_connector_lora else None
        name_rendered_media(request, self._config, (self.epoch or "") + (tower or ""))
        inputs = unhashed_inputs(request, self._config)
        if scope := [part for part in (self.epoch, digest, run, inputs) if part]:
            # Through the salt, so that vLLM's pool can't hand us older blocks to store either.
            request.cache_salt = "/".join([request.cache_salt or "", *scope])
            request.block_hashes.clear()
            request.update_block_hashes()
        return tracked

    def any_running(self) -> bool:
        return not all(t.spoiled or t.request.is_finished() for t in self.by_id.values())

    def change_epoch(self, epoch: str | None) -> None:
        self.epoch = epoch
        for tracked in self.by_id.values():
            tracked.spoiled = True
            tracked.request.prefix_cache_hit_limit = 0  # Its hashes name the earlier weights.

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
        return tracked.spoiled
