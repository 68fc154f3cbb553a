"""Admits each request: where its blocks may go, and its keys.

The scheduler's thread owns it. The session's sets `unsavable` once, and an erasure reads `by_id`.
"""

import secrets
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.kv_offload.base import OffloadKey
from vllm.v1.request import Request

from ....ipc.connection import Answer
from ....ipc.protocol import Found
from ....rules.keys import salt_digest
from ....rules.markers import KEEP, carries_marker, salt_is_private
from ....rules.privacy import Reach
from ...frontend.arguments import SAVE_SPLIT, SPLITS
from ...frontend.guard import VERDICT, began_at
from ...identity.adapters import Adapter, Adapters
from ...identity.request_inputs import name_rendered_media, unhashed_inputs
from ...identity.traits import Traits
from ...telemetry.stats import RequestStats
from .stores.hints import Actions, Hints
from .stores.owners import Owner, new_tag

logger = init_logger("vllm.pendra")


class Question(NamedTuple):
    keys: list[OffloadKey]
    answer: Answer
    whole: bool  # Or only about the prompt's opening.
    shared_until: float | None = None  # It asks the shared store, and waits so long for that.


@dataclass(eq=False, kw_only=True)
class RequestState(RequestStats):
    owner: Owner
    adapter: str | None
    began_at: float  # Of the call that made it.
    hints: Hints | None = None
    question: Question | None = None
    asked_at: float = float("-inf")
    waiting_since: float | None = None
    tiers: dict[OffloadKey, int] = field(default_factory=dict)
    awaited_store: bytes | None = None
    reads_ahead: bool = False
    has_asked_pool: bool = False  # To store what it holds but can't serve.
    stores: int = 0
    finished: bool = False

    @property
    def reach(self) -> Reach:
        return self.owner.reach

    @property
    def may_be_announced(self) -> bool:
        """In vLLM's pool events. Not before the keeper has answered: a setting may have changed."""
        answer = self.question.answer if self.question else None
        found = self.found or (answer and answer.done() and answer.result())
        return isinstance(found, Found) and min(self.reach, found.reach) > Reach.PRIVATE

    def restrict(self, reach: Reach) -> None:
        self.owner.restrict(reach)


class Requests:
    def __init__(self, config: VllmConfig, traits: Traits, allowed: Callable[[], Reach]) -> None:
        """`allowed`: by the settings, as they are just now."""
        assert config.kv_transfer_config is not None
        self.by_id: dict[str, RequestState] = {}
        self.adapters = Adapters(config, traits)
        self.epoch: str | None = None  # Set while the weights aren't those that were loaded.
        self.unsavable = True  # Until the engine's identity is known.
        self._config, self._traits, self._allowed = config, traits, allowed
        self._options = config.kv_transfer_config.kv_connector_extra_config
        self._run = secrets.token_hex(16)

    def _reach_of(
        self, request: Request, adapter: Adapter | None, split: bool, capped: bool
    ) -> Reach:
        """Where its blocks may go. Later, `restrict` and the keeper's `Peer.reach` may lower it."""
        extra = (request.sampling_params and request.sampling_params.extra_args) or {}
        if request.lora_request and adapter is None:  # Its drive doesn't answer.
            return Reach.NOWHERE
        if (
            extra.get(VERDICT) != "public"
            or carries_marker(extra)
            or salt_is_private(request.cache_salt)
            or (split and not self._options.get(SAVE_SPLIT))  # Its proxy may have overwritten one.
        ):
            return Reach.PRIVATE
        keys_die_with_this_run = (
            self.unsavable or self.epoch or (adapter and not adapter.identified)
        )
        return min(Reach.RAM if capped or keys_die_with_this_run else Reach.ANY, self._allowed())

    def admit(
        self, request: Request, has_partial_tails: bool, read_hints: Callable[[Request], Actions]
    ) -> RequestState:
        # First, since vLLM's own code needs it even if the rest should fail.
        params, capped = request.kv_transfer_params, False
        if not isinstance(params, dict):
            request.kv_transfer_params = None
        elif capped := has_partial_tails and params.get("max_offload_tokens") is not None:
            # Below a partial tail, it trips an assertion that ends the engine.
            request.kv_transfer_params = params | {"max_offload_tokens": None}

        extra = (request.sampling_params and request.sampling_params.extra_args) or {}
        own = request.abort_immediately or request.resumable  # vLLM made it, past our guard.
        if request.sampling_params is not None and VERDICT not in extra and not own:
            logger.warning_once(
                "Pendra keeps these requests off the disk: they come through a front end where "
                "it can't see private markers (Rust, gRPC, or AsyncLLM without vLLM's HTTP app)."
            )
        only_keeps = isinstance(params, dict) and params.keys() == {KEEP}
        split = bool(self._options.get(SPLITS) and params and not only_keeps)
        adapter, digest = None, None
        if request.lora_request:
            adapter = self.adapters.for_request(request.lora_request)
            digest = adapter.digest if adapter else secrets.token_hex(16)
        owner = Owner(
            self._reach_of(request, adapter, split, capped), salt_digest(request.cache_salt)
        )
        owner.may_spill = (request.kv_transfer_params or {}).get("max_offload_tokens") is None
        state = RequestState(request, split, owner=owner, adapter=digest, began_at=began_at(extra))
        self.by_id[request.request_id] = state
        state.hints = Hints.of(request, read_hints)
        owner.may_spill &= not (state.hints and state.hints.forbids_spills)
        # Past our front end, nothing keeps a client's media ids to this run.
        unscoped = VERDICT not in extra or self._config.ec_transfer_config is not None
        run = self._run if request.mm_features and unscoped else None
        lora = self._config.lora_config
        tower = digest if lora and lora.enable_tower_connector_lora else None
        name_rendered_media(request, self._config, self._traits, (self.epoch or "") + (tower or ""))
        inputs = unhashed_inputs(request, self._config, self._traits)
        if scope := [part for part in (self.epoch, digest, run, inputs) if part]:
            # Through the salt, so that vLLM's pool can't hand us older blocks to store either.
            request.cache_salt = "/".join([request.cache_salt or "", *scope])
            request.block_hashes.clear()
            request.update_block_hashes()
        return state

    def any_running(self) -> bool:
        return any(x.reach and not x.request.is_finished() for x in self.by_id.values())

    def change_epoch(self, epoch: str | None) -> None:
        self.epoch = epoch
        for state in self.by_id.values():
            state.restrict(Reach.NOWHERE)
            request = state.request
            request.prefix_cache_hit_limit = 0  # Its hashes name the earlier weights.

    def retag(self, tags: Container[int]) -> None:
        """The keeper is to refuse what they have sent, but not what they compute from now on."""
        for owner in (state.owner for state in self.by_id.values()):
            if owner.tag in tags:
                owner.tag = new_tag()

    def check_adapter(self, state: RequestState) -> None:
        """If it has changed under the request, its keys no longer name its bytes."""
        lora = state.request.lora_request
        if lora and state.adapter and not self.adapters.is_current(lora.lora_int_id, state.adapter):
            if not state.request.is_finished():
                self.adapters.invalidated.add(state.adapter)
            state.restrict(Reach.NOWHERE)
