"""A connected process, as the keeper sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..rules.privacy import Policy
from ..tiers.shelf import Shelf
from .protocol import Hello, Message, Report


@dataclass(eq=False)
class Peer:
    send: Callable[[int, Message, int | None], None]  # Id, message, descriptor.
    hello: Hello | None = None
    policy: Policy = field(default=Policy("off", all_private=True))
    shelf: Shelf | None = None
    shard: int | None = None
    pins: bool = False
    model: str = ""
    report: Report | None = None

    @property
    def is_engine(self) -> bool:
        return self.hello is not None and self.hello.role != "tool"

    def reply(self, id: int, message: Message) -> None:
        if id:
            self.send(id, message, None)
