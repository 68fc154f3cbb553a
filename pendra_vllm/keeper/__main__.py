"""A keeper that an engine starts. It forks to leave the process tree that vLLM kills."""

import contextlib
import os

if os.fork():
    os._exit(0)

from .home import Home
from .server import AlreadyRunning, run

home = Home.from_environ()
os.chdir("/")
with contextlib.suppress(AlreadyRunning):
    run(home, own_variables=None)
