"""Orders for the keeper."""

import contextlib

from ..keeper import protocol as p
from ..keeper.home import Home
from ..keeper.link import KeeperError, Link, open_link
from ..keeper.service import STOP_SECONDS

NO_KEEPER = (FileNotFoundError, ConnectionRefusedError)


def fetch_status(home: Home) -> p.Status | None:
    try:
        link = open_link(home)
    except NO_KEEPER:
        return None
    with contextlib.closing(link):
        return link.call(p.GetStatus(), p.Status)


def stop(home: Home) -> str:
    try:
        link = Link(home)  # With no greeting, so that it works on any version's keeper.
    except NO_KEEPER:
        return "No keeper is running."
    with contextlib.closing(link):
        link.ask(p.Stop())
        if not link.lost.wait(STOP_SECONDS + 5):
            raise KeeperError(f"the keeper doesn't stop. See {home.log_file}")
    return "The keeper has finished its writes and stopped."
