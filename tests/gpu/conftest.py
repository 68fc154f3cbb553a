import contextlib

import pytest
import torch

from .rig import Rig


@pytest.fixture(params=["cpu", "strict", "cuda", "cuda-own"])
def kind(request):
    if "cuda" in request.param and not (torch.version.cuda and torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU")
    return request.param


@pytest.fixture
def make_rig(kind):
    def make(**shape):
        rigs.append(stack.enter_context(contextlib.closing(Rig(kind, **shape))))
        return rigs[-1]

    rigs = []
    with contextlib.ExitStack() as stack:
        yield make
    assert [found for rig in rigs for found in getattr(rig.device, "violations", ())] == []
