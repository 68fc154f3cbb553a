"""The scheduler's look at an adapter's files."""

import threading
from types import SimpleNamespace

from vllm.lora.request import LoRARequest

from pendra_vllm.engine.compat.identity import traits
from pendra_vllm.engine.identity import adapters

from ..support.host import eventually


def test_an_adapters_hung_drive_holds_up_no_request(tmp_path, monkeypatch):
    (tmp_path / "adapter_model.safetensors").write_bytes(b"weights")
    known = adapters.Adapters(SimpleNamespace(lora_config=None), traits())
    request, answers, looks = LoRARequest("tuned", 1, str(tmp_path)), threading.Event(), []
    first, real = eventually(lambda: known.for_request(request)), adapters._stamps
    monkeypatch.setattr(adapters, "_stamps", lambda f: looks.append(answers.wait()) or real(f))
    assert [known.for_request(request) for _ in range(100)] == [None] * 100
    answers.set()
    eventually(lambda: looks)
    assert len(looks) == 1
    assert eventually(lambda: known.for_request(request)).digest == first.digest
