"""A connected process, as the keeper sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..rules.privacy import Policy
from ..tiers.shelf import Shelf
from .protocol import Cleared, Hello, Message, Report


@dataclass(eq=False)
class Peer:
    send: Callable[[int, Message, int | None], None]  # Id, message, descriptor.
    hello: Hello | None = None
    policy: Policy = field(default=Policy("off", all_private=True))
    shelf: Shelf | None = None
    shard: int | None = None
    pins: bool = False
    spans_hosts: bool = False
    model: str = ""
    report: Report | None = None
    erasures: dict[int, Cleared | None] = field(default_factory=dict)  # Its answers, by order.

    @property
    def is_engine(self) -> bool:
        return self.hello is not None and self.hello.role != "tool"

    @property
    def is_scheduler(self) -> bool:
        return self.hello is not None and self.hello.role == "scheduler"

    @property
    def engine_id(self) -> str:
        return self.hello.engine_id if self.hello else ""

    @property
    def name(self) -> str:
        return f"the engine with pid {self.hello and self.hello.pid}"

    def reply(self, id: int, message: Message) -> None:
        if id:
            self.send(id, message, None)
