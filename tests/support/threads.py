"""Lets a test see a real worker's threads. vLLM imports it in workers."""

import os
import threading

from .models import ROOT

FLAGS = ("--worker-extension-cls", f"{__name__}.Threads")
VARIABLES = {"PYTHONPATH": str(ROOT)}


class Threads:
    def cores_by_thread(self):
        return [[t.name, len(os.sched_getaffinity(t.native_id))] for t in threading.enumerate()]


def cores_by_thread(server):
    return server.post("/collective_rpc", {"method": "cores_by_thread"}).json()["results"][0]
