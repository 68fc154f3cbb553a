"""The checksum of loaded weights: what must change it, what mustn't, and when it gives up."""

import multiprocessing
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from vllm.config import OffloadConfig
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from pendra_vllm.engine.identity import checksum as module
from pendra_vllm.engine.identity import weights
from pendra_vllm.engine.identity.checksum import Fingerprinter, checksum


def build():
    layer = nn.Module()
    values = (torch.arange(24 * 16) % 7 + 1).view(24, 16)  # Rows repeat, which tempts collisions.
    layer.weight = nn.Parameter(values.to(torch.bfloat16), requires_grad=False)
    layer.register_buffer("packed", values[:3, :5].to(torch.float8_e4m3fn))
    layer.register_buffer("fused", torch.ones(3), persistent=False)
    layer.register_buffer("cos_sin_cache", torch.ones(3), persistent=False)
    layer.quant_method = SimpleNamespace(config=SimpleNamespace(scales=[torch.tensor(0.5)]))
    layer._k_scale_float, layer.kv_cache = 1.0, torch.ones(3)
    return nn.Sequential(layer)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(module, "SIDE", 4)


def test_it_is_pinned_and_leaves_the_random_state_alone():
    model, state = build(), torch.get_rng_state()
    model[0].wide = torch.arange(5_000_000).view(1, -1)  # One row, of more than a chunk.
    assert checksum([model]) == "b8a6840d42fbdfbe073ecfa06876d678"
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.weight.copy_(layer.weight[[1, 0, *range(2, 24)]]),
        lambda layer: layer.weight.copy_(layer.weight.roll(4, 0)),  # Whole chunks.
        lambda layer: layer.weight.copy_(layer.weight.roll(4, 1)),  # Whole words.
        lambda layer: layer.weight.resize_(16, 24),
        lambda layer: layer.packed.view(torch.uint8)[-1, -1].add_(1),
        lambda layer: layer.fused.neg_(),
        lambda layer: layer.quant_method.config.scales[0].mul_(2),
        lambda layer: setattr(layer, "_k_scale_float", 2.0),
    ],
)
def test_an_edit_changes_it(edit, small_chunks):
    edit((model := build())[0])
    assert checksum([model]) != checksum([build()])


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.weight.data[3, 3].mul_(1.01),
        lambda layer: layer.packed.view(torch.uint8)[-1, -1].add_(1),
        lambda layer: layer.cos_sin_cache.neg_(),
        lambda layer: layer.quant_method.config.scales[0].mul_(2),
        lambda layer: setattr(layer, "eps", 0.1),
        lambda layer: layer.register_forward_hook(lambda *_: None),
        lambda layer: setattr(layer, "forward", lambda x: x),
        lambda layer: layer.add_module("adapter", nn.Identity()),
    ],
)
def test_the_fingerprint_changes_with_an_edit_and_not_with_activations(edit):
    fingerprint = Fingerprinter().measure
    layer = (model := build())[0]
    layer.hidden_states = torch.zeros(3)
    before = fingerprint([model])
    layer.hidden_states += 1
    layer.kv_cache.zero_()
    assert fingerprint([model]) == before
    edit(layer)
    assert fingerprint([model]) != before


def test_packed_weights_are_told_by_the_function_that_holds_them():
    fingerprint = Fingerprinter().measure
    record_metadata_for_reloading(model := build())
    model[0].weight = nn.Parameter(torch.empty(0))
    with pytest.raises(OSError, match="out of sight"):
        fingerprint([model])
    found = []
    for _ in range(2):
        model[0].cpu_linear = lambda x: x
        found += [fingerprint([model]), fingerprint([model])]
    assert found[0] == found[1] != found[2]


def test_no_pattern_of_sign_flips_cancels(small_chunks):
    """Each is a word's top bit, in a 3 by 3 corner of equal words: the worst case for a sum."""
    model, sums = build(), set()
    for pattern in range(512):
        model[0].weight.fill_(1)
        for bit in range(9):
            model[0].weight[bit // 3, bit % 3 * 4 + 3] = -1 if pattern >> bit & 1 else 1
        sums.add(checksum([model]))
    assert len(sums) == 512


def test_scratch_memory_and_strides_dont_change_it(small_chunks):
    layer = (model := build())[0]
    layer.kv_cache.zero_()
    layer.cos_sin_cache = torch.zeros(9)
    layer.weight.data = layer.weight.t().contiguous().t()
    assert checksum([model]) == checksum([build()])


@pytest.mark.parametrize("left", [torch.empty(0), torch.empty(24, 16, device="meta")])
def test_it_gives_up_on_weights_that_it_cannot_see(left):
    record_metadata_for_reloading(model := build())
    checksum([model])
    model[0].weight = nn.Parameter(left)
    with pytest.raises((OSError, NotImplementedError), match=r"out of sight|meta"):
        checksum([model])


def test_a_table_that_is_built_on_first_use_is_no_change():
    fingerprint, model = Fingerprinter().measure, build()
    model[0].cos_sin = None
    before = fingerprint([model])
    model[0].cos_sin = model[0].freqs_cis = torch.ones(4)
    assert fingerprint([model]) == before


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Of an engine with a draft model, whose loader leaves no files."""
    (tmp_path / "config.json").touch()
    target, draft = (SimpleNamespace(model=str(tmp_path), revision=None) for _ in "ab")
    models = [build(), build()]
    worker = Mock(get_model=lambda: models[0], get_draft_model=lambda: models[1])
    monkeypatch.setattr("vllm.distributed.get_pp_group", lambda: SimpleNamespace(is_last_rank=True))
    return SimpleNamespace(
        models=models,
        worker=worker,
        weights=weights.LoadedWeights(worker),
        model_config=target,
        load_config=SimpleNamespace(load_format="tensorizer"),
        speculative_config=SimpleNamespace(draft_model_config=draft, draft_load_config=None),
        parallel_config=SimpleNamespace(enable_elastic_ep=False, distributed_executor_backend="mp"),
        offload_config=OffloadConfig(),
        engram_config=None,
    )


def test_it_covers_the_draft_model_or_gives_up(config):
    before = config.weights.checksum(config)
    config.models[1][0].weight.neg_()
    assert config.weights.checksum(config) != before
    config.models[1] = None
    with pytest.raises(OSError, match="draft"):
        config.weights.checksum(config)


def test_it_gives_up_on_layers_that_take_turns_on_the_gpu(config):
    config.offload_config.prefetch.offload_group_size = 2
    with pytest.raises(OSError, match="offloaded"):
        config.weights.checksum(config)


def test_a_name_covers_every_rank_and_is_taken_once(config, host, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "RANKS_TIMEOUT", timedelta(seconds=5))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    fork = multiprocessing.get_context("fork")

    def rank(number, store, prepare, results):
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=number)
        try:
            prepare()
            name = config.weights.name_by_checksum(config, host.home)
            config.models.clear()  # As if asleep.
            assert config.weights.name_by_checksum(config, host.home) == name
        except Exception:
            name = None
        results.put(name)

    def names(case, on_second_rank):
        results = fork.Queue()
        ranks = [
            fork.Process(target=rank, args=(number, tmp_path / case, prepare, results))
            for number, prepare in enumerate((lambda: None, on_second_rank))
        ]
        for process in ranks:
            process.start()
        found = {results.get(timeout=60) for _ in ranks}
        for process in ranks:
            process.join()
        return found

    (name,) = names("first", lambda: None)
    assert name and names("again", lambda: None) == {name}
    (other,) = names("edited", config.models[0][0].weight.neg_)
    assert other not in (name, None)
    assert names("failed", config.models.clear) == {None}
    assert names("absent", lambda: 1 / 0) == {None}
    (tmp_path / "preprocessor_config.json").touch()
    assert names("companion", lambda: None).isdisjoint({name, None})
