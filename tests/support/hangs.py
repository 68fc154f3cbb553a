"""Writes that never return, as on a drive that has hung."""

import contextlib
import os


def hang_writes(host, save_one_file):
    """In a keeper that has written nothing yet. The next two writes open these pipes, and block."""
    earlier = host.files()
    save_one_file()
    host.settle()
    (first,) = host.files().keys() - earlier.keys()
    pipes = [first.with_name(f"{number}.new") for number in (2, 3)]
    for pipe in pipes:
        os.mkfifo(pipe)
    return pipes


@contextlib.contextmanager
def hung_writes(host, save_one_file):
    hang_writes(host, save_one_file)
    keeper = host.keeper()
    try:
        yield
    finally:
        keeper.kill()
