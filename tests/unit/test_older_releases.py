"""What an older vLLM leaves out of its hashes or its checks is made up for. These run on each."""

import argparse
import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from vllm import config as configs
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
from vllm.model_executor.model_loader import DefaultModelLoader, DummyModelLoader
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.multimodal.media import MediaWithBytes
from vllm.multimodal.parse import MultiModalDataParser
from vllm.v1 import kv_cache_interface

from pendra_vllm.engine.compat import identity, plugin
from pendra_vllm.engine.frontend import arguments

from ..support.releases import before

OURS = {"kv_connector": "pendra", "kv_role": "kv_both"}


def attention(**fields):
    sizes = {"block_size": 16, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float16}
    return kv_cache_interface.FullAttentionSpec(**sizes | fields)


def test_a_load_format_gives_its_loader():
    loads = (configs.LoadConfig(load_format=name) for name in ("auto", "dummy"))
    assert [*map(identity.traits().loader_class, loads)] == [DefaultModelLoader, DummyModelLoader]


@before("0.35")
def test_a_group_gives_each_layers_spec():
    group, specs_of = kv_cache_interface.KVCacheGroupSpec, identity.traits().layer_specs
    assert specs_of(group(["a", "b"], attention())) == {"a": attention(), "b": attention()}
    mixed = {"a": attention(), "b": attention(head_size=16)}
    uniform = kv_cache_interface.UniformTypeKVCacheSpecs.from_specs(mixed)
    assert specs_of(group(["a", "b"], uniform)) == mixed


@before("0.35")
@pytest.mark.parametrize("shares_encoder", [False, True])
def test_a_clients_media_hash_never_passes_for_vllms_own(monkeypatch, shares_encoder):
    async def serve_tokens(self, request, raw_request=None):
        return request.features.mm_hashes["image"][0]

    monkeypatch.setattr(ServingTokens, "serve_tokens", serve_tokens)
    identity.mark_given_hashes()
    serving = Mock(**{"engine_client.vllm_config.ec_transfer_config": shares_encoder or None})
    request = SimpleNamespace(features=SimpleNamespace(mm_hashes={"image": ["ab12"]}))
    name = asyncio.run(ServingTokens.serve_tokens(serving, request, None))
    item = MultiModalFeatureSpec(None, "image", name, PlaceholderRange(0, 1), mm_hash=name)
    assert (name == "ab12") is shares_encoder
    assert identity.traits().came_processed(item) is not shares_encoder


@before("0.36")
@pytest.mark.parametrize("needs_metadata", [False, True])
def test_a_video_is_named_by_its_frames(needs_metadata):
    config = Mock(**{"model_config.multimodal_config.mm_hasher_algorithm": "blake3"})

    def ids(value, fps=1, **given):
        video = MediaWithBytes((np.full((2, 4, 4, 3), value, np.uint8), {"fps": fps}), b"file")
        parser = MultiModalDataParser(video_needs_metadata=needs_metadata)
        return identity.with_video_ids(given, parser.parse_mm_data({"video": [video] * 2}), config)

    assert ids(0) == ids(0) != ids(1)
    assert ids(0) != ids(0, fps=2)
    assert ids(0, video=["own", None]) == {"video": ["own", ids(0)["video"][1]]}


def test_a_model_that_attends_to_its_whole_prompt_is_left_alone():
    model = Mock(is_encoder_decoder=False, attn_type="decoder", architecture="HrmTextForCausalLM")
    assert "whole prompt" in arguments._nothing_to_offload(model)


@before("0.35")
def test_other_non_causal_layers_are_refused():
    class Worker:
        def __init__(self, transfer, non_causal):
            self.vllm_config = SimpleNamespace(kv_transfer_config=transfer)
            self.specs = {"layer": attention(non_causal=non_causal)}

        def get_kv_cache_spec(self):
            return self.specs

    identity.refuse_non_causal_layers(Worker)
    assert Worker(OURS, False).get_kv_cache_spec() and Worker(None, True).get_kv_cache_spec()
    with pytest.raises(ValueError, match="layer has non-causal attention"):
        Worker(OURS, True).get_kv_cache_spec()


def test_a_snapshot_is_refused():
    from vllm.entrypoints.cli import snapshot

    plugin._refuse_snapshots()
    with pytest.raises(ValueError, match=r"snapshot create .*(pendra|--kv-transfer-config)"):
        snapshot.validate_create_args(argparse.Namespace(kv_transfer_config=OURS))
