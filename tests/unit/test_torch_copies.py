"""Our runtime for the older vLLMs asks of torch just what the newest's own runtime does."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from pendra_vllm.transfer.torch_copies import Calls, TorchRuntime

from ..support.releases import needs


class Recorder:
    """Stands in for `torch.cuda`, and notes the calls."""

    def __init__(self):
        self.calls, self._streams = [], itertools.count()
        self._current = self.Stream()

    def Stream(self):
        name = next(self._streams)
        return SimpleNamespace(
            name=name,
            wait_stream=lambda other: self.calls.append((name, "waits for stream", other.name)),
            wait_event=lambda event: self.calls.append((name, "waits for event", event.place)),
        )

    def Event(self, **_):
        def record(stream):
            event.place = stream.name, sum(call[1] == "copies" for call in self.calls)

        event = SimpleNamespace(place=None, record=record)
        event.query = lambda: self.calls.append((None, "queried", event.place))
        event.synchronize = lambda: self.calls.append((None, "awaited", event.place))
        return event

    def current_stream(self):
        return self._current

    @contextlib.contextmanager
    def stream(self, stream):
        with patch.object(self, "_current", stream):
            yield

    def copy(self, *columns, is_src_access_order_any):
        given = [(x.tolist(), x.dtype, x.is_contiguous()) for x in columns]
        self.calls.append((self._current.name, "copies", given, is_src_access_order_any))

    def clear_error(self):
        self.calls.append((None, "cleared"))


def exercise(engine):
    mark, channel, batch = engine.new_stream(), engine.new_stream(), engine.new_batch(5)
    for number, column in enumerate((batch.src_ptrs, batch.dst_ptrs, batch.sizes)):
        column.view(np.int64)[:] = np.arange(5) + (2**46 << number)
    mark.wait_for_compute()
    mark.submit(batch, 0)
    channel.wait_for(mark)
    channel.submit(batch, 3)
    for call in (channel.make_compute_wait, channel.done, channel.abort, channel.synchronize):
        call()


@needs("0.36", "it has no runtime to compare with")
@pytest.mark.parametrize("to_host", [False, True])
def test_it_makes_the_same_calls_as_vllms(to_host):
    from vllm.v1.kv_offload.cpu.engines import torch as vllms

    ours, theirs = Recorder(), Recorder()
    runtime = TorchRuntime(Calls(ours, ours.copy, False, ours.clear_error), None, None)
    options = dict(device_to_cpu=to_host, host_memory_is_pinned=True, page_sizes=[1 << 16])
    exercise(runtime.create_copy_engine(**options))
    with (
        patch.object(torch, "Event", theirs.Event),
        patch.object(torch.accelerator, "current_stream", theirs.current_stream),
        patch.object(vllms, "PIN_MEMORY", False),
    ):
        config = vllms.TorchEngineConfig(theirs, theirs.copy, clear_error=theirs.clear_error)
        exercise(vllms.TorchCopyEngine(config, device_to_cpu=to_host))
    assert len(ours.calls) == 7
    assert ours.calls == theirs.calls
