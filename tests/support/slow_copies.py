"""Delays each of a real server's copies, as a busy GPU stream would. vLLM imports it in workers."""

import os
import random
import time

from pendra_vllm.transfer.kernels.cpu import CpuBatch

from .models import ROOT

FLAGS = ("--worker-extension-cls", f"{__name__}.SlowCopies")


def variables(seconds, rank=""):
    """Each copy starts up to `seconds` late: on that rank, or else on all."""
    return {"PYTHONPATH": str(ROOT), "SLOW_COPIES": f"{seconds},{rank}"}


class SlowCopies:
    pass


def _copy_late(batch, *span, copy=CpuBatch.copy):
    from torch.distributed import get_rank

    seconds, rank = os.environ["SLOW_COPIES"].split(",")
    if rank in ("", str(get_rank())):
        time.sleep(random.uniform(0.5, 1) * float(seconds))
    copy(batch, *span)


if "SLOW_COPIES" in os.environ:
    CpuBatch.copy = _copy_late
