"""A connected process, as the keeper sees it. The keeper's loop owns it."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from ...ipc.protocol import Clear, Cleared, Erase, Hello, Message, ProtocolError, Report
from ...rules.privacy import Policy, Reach
from ...tiers.ram.pool import NamespacePool


def _new_holder() -> int:
    return 1 + secrets.randbits(62)


@dataclass(eq=False)
class Peer:
    send: Callable[[int, Message, int | None], None]  # Id, message, descriptor.
    hello: Hello | None = None
    policy: Policy = field(default=Policy("off", Reach.PRIVATE))
    pool: NamespacePool | None = None
    shard: int | None = None
    pins: bool = False
    spans_hosts: bool = False
    stays_apart: bool = False  # It asks for another shared store than the keeper's, or for none.
    model: str = ""
    report: Report | None = None
    erasures: dict[int, Cleared | None] = field(default_factory=dict)  # Its answers, by order.
    holder: int = field(default_factory=_new_holder)  # Names its pool, until that is emptied.
    _orders: int = 0

    @property
    def is_engine(self) -> bool:
        return self.hello is not None and self.hello.role != "tool"

    @property
    def is_scheduler(self) -> bool:
        return self.hello is not None and self.hello.role == "scheduler"

    @property
    def may_share(self) -> bool:
        """A model across hosts may not: only one of its keepers hears of a lookup."""
        spans_hosts = self.pool is not None and self.pool.spans_hosts
        return self.policy.reach is Reach.ANY and not (self.stays_apart or spans_hosts)

    @property
    def engine_id(self) -> str:
        return self.hello.engine_id if self.hello else ""

    @property
    def name(self) -> str:
        return f"the engine with pid {self.hello and self.hello.pid}"

    @property
    def attached_pool(self) -> NamespacePool:
        if self.pool is None:
            raise ProtocolError("this needs an Attach first")
        return self.pool

    def reach(self, of_request: Reach) -> Reach:
        """The settings may have become stricter since the request began."""
        return min(of_request, self.policy.reach)

    def renew_holder(self) -> int:
        """Returns the earlier one."""
        earlier, self.holder = self.holder, _new_holder()
        return earlier

    def order_erasure(self, request: Clear, reached: list[str]) -> int:
        self._orders += 1
        self.erasures[self._orders] = None
        self.send(0, Erase(self._orders, request, reached), None)
        return self._orders

    def reply(self, id: int, message: Message) -> None:
        if id:
            self.send(id, message, None)
