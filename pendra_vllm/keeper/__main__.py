"""A keeper that an engine starts. It forks to leave the process tree that vLLM kills."""

import contextlib
import os
import sys

from ..ipc.protocol import OTHER_PROTOCOL, VERSION

# The engine names its protocol, since the package may have been upgraded under it.
if sys.argv[1:] not in ([], [VERSION]):
    sys.exit(OTHER_PROTOCOL)
if os.fork():
    os._exit(0)

from ..ipc.home import Home
from .doorway import AlreadyRunning
from .server import run

home = Home.from_environ()
os.chdir("/")
with contextlib.suppress(AlreadyRunning):
    run(home, own_variables=None)
