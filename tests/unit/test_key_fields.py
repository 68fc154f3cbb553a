"""Every field of vLLM's config and requests is in the key, or is known not to change the KV.

When a new one fails here, read how vLLM uses it. Then key it, or list it below.
"""

import copy
import dataclasses
import json
import os
import typing
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
import pytest
import torch
from vllm import config as configs
from vllm import envs
from vllm.multimodal import inputs as media
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request

from pendra_vllm.engine.compat.identity import traits
from pendra_vllm.engine.identity import adapters
from pendra_vllm.engine.identity.namespace_inputs import (
    VARIABLE_DEFAULTS,
    engine_inputs,
    variable_inputs,
)
from pendra_vllm.engine.identity.request_inputs import name_rendered_media, unhashed_inputs
from pendra_vllm.rules.keys import digest_of

from ..support.models import model
from ..support.releases import since

# A field that the namespace names outright is in no list: the test finds it by changing it.
# A nested config in a list stands for all of its fields.
KEYED_OTHERWISE = {  # By the weights, the resolved config, the KV groups, the hash or the salt.
    "VllmConfig": "device_config model_share_config num_hash_lookahead_tokens quant_config",
    "ModelConfig": """config_format convert generation_config hf_config hf_config_path hf_overrides
        hf_text_config max_model_len model model_weights override_generation_config revision runner
        tokenizer tokenizer_mode tokenizer_revision trust_remote_code""",
    "MultiModalConfig": "interleave_mm_strings mm_hasher_algorithm",
    "CacheConfig": """effective_attention_block_size hash_block_size is_attention_free
        kv_cache_layout mamba_cache_mode mamba_page_size_padded prefix_match_unit
        skip_page_size_padded""",
    "ParallelConfig": "dcp_kv_cache_interleave_size rank world_size",
    "SchedulerConfig": "disable_hybrid_kv_cache_manager runner_type",
    "LoadConfig": "ignore_patterns load_format model_loader_extra_config",
    "LoRAConfig": adapters._OPTIONS + " default_mm_loras",
    "SpeculativeConfig": """code_revision disable_eagle_block_drop disable_lookahead_block_hashes
        draft_decode_context_parallel_size draft_parallel_config model revision subfolder
        target_model_config target_parallel_config""",
    "Request": """_all_token_ids _output_token_ids all_token_ids block_hashes cache_salt
        kv_transfer_params num_prompt_tokens output_token_ids prompt_embeds prompt_is_token_ids
        prompt_token_ids""",
    "EngineCoreRequest": "block_hashes cache_salt prompt_embeds prompt_is_token_ids "
    "prompt_token_ids",
    # Of its keys, only an M-RoPE shift reaches the KV of a model that takes a connector.
    "SamplingParams": "extra_args",
    "LoRARequest": "is_3d_lora_weight load_inplace lora_int_id lora_name lora_path",
    "MultiModalFeatureSpec": "data identifier modality",
    "PlaceholderRange": "is_embed length offset",
}
HARMLESS = {  # They change the speed, the place, the sampling, the reports, or only the rounding.
    "VllmConfig": """aux_output_config compilation_config ec_events_config ec_manager_config
        ec_transfer_config instance_id kv_events_config kv_transfer_config logging_config
        observability_config offload_config optimization_level performance_mode profiler_config
        reasoning_config shutdown_timeout structured_outputs_config watchdog_config
        watermark_config weight_transfer_config""",
    "ModelConfig": """allow_deprecated_quantization allowed_local_media_path allowed_media_domains
        checkpoint_prepare_on_startup disable_cascade_attn enable_cumem_allocator
        enable_nccl_comm_suspend enable_prompt_embeds enable_sleep_mode enable_trace_replay
        enforce_eager hf_token io_processor_plugin is_submodel_config logits_processors
        logprobs_mode masked_token_ids max_logprobs pooler_config renderer_num_workers
        return_sampling_mask seed served_model_name skip_tokenizer_init sleep_mode_backend
        sleep_mode_offload_cudagraph sleep_preserve_parameter_names spec_target_max_model_len
        use_fp64_gumbel""",
    "MultiModalConfig": """allow_missing_mm_embeddings enable_mm_embeds limit_per_prompt
        mm_encoder_fp8_scale_save_every_wrap mm_encoder_fp8_scale_save_margin
        mm_encoder_fp8_scale_save_path mm_encoder_only mm_encoder_tp_mode mm_ipc_gpu_memory_gb
        mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_buffer_name
        mm_shm_cache_max_object_size_mb mm_tensor_ipc skip_mm_profiling""",
    "CacheConfig": """_block_size_resolved _extensible_kv_cache_resolved cache_hit_alignment_tokens
        enable_extensible_kv_cache enable_mamba_shared_prefix_checkpoint enable_prefix_caching
        gpu_memory_utilization kv_cache_max_concurrency kv_cache_memory_bytes kv_cache_size_tokens
        kv_offloading_backend kv_offloading_size num_cpu_blocks num_gpu_blocks
        num_gpu_blocks_override prefix_cache_retention_interval simple_cpu_offload_num_blocks
        user_specified_block_size""",
    "ParallelConfig": """_all2all_backend_auto_one_sided _allow_auto_resolve_cp_interleave_size
        _api_process_count _api_process_rank _coord_store_port _data_parallel_master_port_list
        _numa_bind_auto all2all_backend all2all_timeout_seconds assigned_physical_gpu_ids
        cpu_distributed_timeout_seconds data_parallel_backend
        data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb
        data_parallel_hybrid_lb data_parallel_index data_parallel_master_ip
        data_parallel_master_port data_parallel_rank data_parallel_rank_local
        data_parallel_rpc_port data_parallel_size data_parallel_size_local
        dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule dcp_comm_backend
        dcp_q_replicate disable_custom_all_reduce disable_nccl_for_dp_synchronization
        distributed_executor_backend distributed_timeout_seconds dp_sync_interval
        elastic_ep_max_dp_size enable_batch_sharded_sampling enable_dbo enable_elastic_ep
        enable_ep_weight_filter enable_eplb enable_expert_parallel enable_fault_tolerance
        enable_hc_sp enable_shm_tensor_arena eplb_config expert_placement_strategy
        fault_tolerance_config is_moe_model master_addr master_port max_parallel_loading_workers
        mori_ep_v2 nnodes node_rank numa_bind numa_bind_cpus numa_bind_nodes placement_group
        ray_runtime_env ray_workers_use_nsight ubatch_size worker_extension_cls""",
    "SchedulerConfig": """async_scheduling async_scheduling_depth cache_aware_admission_threshold
        cache_aware_admission_window disable_chunked_mm_input enable_chunked_prefill
        enable_prefill_hold encoder_cache_size is_multimodal_model long_prefill_token_threshold
        long_prefill_token_threshold_adaptive max_async_kv_loads_per_step max_num_active_seqs
        max_num_batched_tokens max_num_encoder_input_tokens max_num_inflight_kv_loads
        max_num_queued_reqs max_num_queued_tokens max_num_scheduled_tokens max_num_seqs policy
        pp_microbatch_min_tokens prefill_hold_max_wait prefill_hold_ttft_weight
        prefill_schedule_interval scheduler_cls scheduler_reserve_full_isl stream_interval
        watermark""",
    "LoadConfig": """device download_dir pt_load_map_location release_weight_page_cache
        safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads
        shuffle_safetensors_files use_tqdm_on_load""",
    "KernelConfig": """b12x_moe_uncompressed_scales deepep_v2_do_cpu_sync deepep_v2_do_expand
        enable_cutedsl_warmup enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune
        enable_jit_warmup enable_rocm_aiter_gemm_warmup enable_rocm_segmented_attn_autotune
        ir_op_priority rdna_hybrid_w4a16_prefill_dequant sparse_indexer_topk_backend""",
    "AmdKernelsConfig": "indexer_max_ctx prefill_warmup serving_transient_gib",
    "LoRAConfig": """fully_sharded_loras max_cpu_loras max_expert_lora_rank max_lora_cls_labels
        max_lora_rank max_loras specialize_active_lora split_k_reduction""",
    "SpeculativeConfig": """draft_enable_eplb draft_lm_head_quantization draft_sample_method
        draft_temperature_scale dspark_draft_topk enable_adaptive_verification enforce_eager
        fly_entropy_threshold fly_entropy_top_k fly_window_size prompt_lookup_max prompt_lookup_min
        rejection_sample_method resolved_draft_num_redundant_experts suffix_decoding_corpus_tokens
        suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
        suffix_decoding_max_tree_depth suffix_decoding_min_token_prob synthetic_acceptance_length
        synthetic_acceptance_rates tensor_parallel_size use_local_argmax_reduction xpress_topc""",
    "Request": """_block_hasher _prompt_embeds_per_block_hashes abort_immediately arrival_time
        aux_objects client_index drop_stale_output ec_transfer_params events has_failed_kv_load
        is_prefill_chunk kv_cache_report_mode kv_hints last_sched_seq max_tokens
        mrope_position_delta next_decode_eligible_step num_computed_tokens num_in_flight_tokens
        num_nans_in_logits num_output_placeholder_steps num_output_placeholders num_preemptions
        num_stale_output_tokens prefill_stats prefix_cache_hit_limit priority replay_start
        request_id resumable session_id shared_prefix_boundary spec_decode_metrics spec_token_ids
        status stop_reason streaming_queue structured_output_request trace_headers""",
    "EngineCoreRequest": """abort_immediately arrival_time client_index current_wave
        data_parallel_rank external_req_id kv_hints priority reasoning_ended
        reasoning_parser_kwargs request_id resumable session_id trace_headers""",
    "SamplingParams": """_all_stop_token_ids _bad_words_token_ids _detokenize_logprobs
        _eos_token_id _stop_token_ids_set _watermarking_skipped allowed_token_ids bad_words
        detokenize flat_logprobs frequency_penalty ignore_eos include_stop_str_in_output logit_bias
        logprob_token_ids logprobs max_tokens min_p min_tokens n output_kind
        output_text_buffer_length presence_penalty prompt_logprob_start prompt_logprob_token_ids
        prompt_logprobs repetition_detection repetition_penalty routed_experts_prompt_start seed
        skip_clone skip_reading_prefix_cache skip_special_tokens spaces_between_special_tokens stop
        stop_token_ids stream_interval structured_outputs temperature thinking_token_budget top_k
        top_p trace_decode_token_ids watermarking""",
    # The token types in `extra_kwargs` reach only encoders, which keep no KV.
    "PoolingParams": """dimensions extra_kwargs late_chunking_params late_interaction_params
        output_kind requires_token_ids returned_token_ids skip_reading_prefix_cache step_tag_id
        task use_activation""",
    "LoRARequest": "base_model_name",
    "MultiModalFeatureSpec": """encoder_input_is_fallback is_metadata_only mm_hash
        shm_encoder_input_source skip_mm_cache""",
}
ADDED = {  # Of the fields listed above.
    "0.35": """_all2all_backend_auto_one_sided _detokenize_logprobs _stop_token_ids_set
        async_scheduling_depth b12x_moe_uncompressed_scales
        data_parallel_coordinator_startup_timeout_seconds dbo_schedule draft_enable_eplb
        ec_events_config enable_flashinfer_mm_encoder_autotune is_metadata_only masked_token_ids
        max_async_kv_loads_per_step max_expert_lora_rank mm_shm_cache_buffer_name
        mrope_position_delta num_output_placeholder_steps pp_microbatch_min_tokens
        resolved_draft_num_redundant_experts skip_mm_cache split_k_reduction subfolder""",
    "0.36": """all2all_timeout_seconds aux_objects deepep_v2_do_cpu_sync deepep_v2_do_expand
        draft_temperature_scale enable_prefill_hold encoder_input_is_fallback has_failed_kv_load
        mm_encoder_fp8_scale_save_every_wrap model_share_config prefill_hold_max_wait
        prefill_hold_ttft_weight release_weight_page_cache shm_encoder_input_source""",
}
DROPPED = {
    "0.35": """disable_cascade_attn disable_eagle_block_drop disable_lookahead_block_hashes
        mamba_cache_mode simple_cpu_offload_num_blocks""",
}
TRAITS = traits()
ABSENT = {
    *TRAITS.lacks,
    *(name for release, names in ADDED.items() if not since(release) for name in names.split()),
    *(name for release, names in DROPPED.items() if since(release) for name in names.split()),
}
CACHES = SimpleNamespace(kv_cache_layout="LBHNC", hash_block_size=16)


def listed(kind):
    names = " ".join(table.get(kind.__name__, "") for table in (KEYED_OTHERWISE, HARMLESS))
    return [name for name in names.split() if name not in ABSENT]


def fields_of(kind):
    if issubclass(kind, msgspec.Struct):
        return {field.name: field.type for field in msgspec.structs.fields(kind)}
    return {field.name: field.type for field in dataclasses.fields(kind)}


def records_in(annotation):
    is_dataclass = isinstance(annotation, type) and dataclasses.is_dataclass(annotation)
    if is_dataclass or isinstance(annotation, msgspec.StructMeta):
        yield annotation
    for part in typing.get_args(annotation):
        yield from records_in(part)


def unclassed(kind, is_named):
    """Each field that is classed no way or twice, and each listed one that vLLM has dropped."""
    fields, names = fields_of(kind), listed(kind)
    found = {f"{kind.__name__}.{name}" for name in names if name not in fields}
    for name, annotation in fields.items():
        ways = names.count(name) + is_named(kind, name)
        if not ways and (nested := list(records_in(annotation))):
            found.update(*(unclassed(each, is_named) for each in nested))
        elif ways != 1:
            found.add(f"{kind.__name__}.{name}")
    return found


@pytest.fixture(scope="module")
def built():
    llava = configs.ModelConfig(str(model("llava")), dtype="bfloat16", enforce_eager=True)
    with patch.dict(os.environ):  # vLLM sets variables that later tests' servers would inherit.
        yield configs.VllmConfig(model_config=llava, device_config=configs.DeviceConfig("cpu"))


@pytest.fixture
def config(built):
    return copy.deepcopy(built)


def namespace(config):
    return digest_of(engine_inputs(config, CACHES, TRAITS))


def test_every_config_field_is_in_the_key_or_cannot_change_the_kv(config, tmp_path):
    config.speculative_config = configs.SpeculativeConfig(method="ngram", num_speculative_tokens=2)
    parts = [config, config.model_config.multimodal_config]
    parts += [config.kernel_config.amd_kernels] if since("0.36") else []
    owners = {type(part): part for part in [*parts, *vars(config).values()]}
    (other := tmp_path / "other").write_text("{}")  # Some fields name a file.
    before = namespace(config)

    def is_named(kind, name):
        with pytest.MonkeyPatch.context() as patch:
            try:
                patch.setattr(owners[kind], name, str(other))
                return namespace(config) != before
            except (KeyError, AttributeError):  # It isn't read, or only its own fields are.
                return False

    assert unclassed(configs.VllmConfig, is_named) == set()


def test_every_request_field_is_in_the_key_or_cannot_change_the_kv():
    assert unclassed(EngineCoreRequest, lambda *_: False) == set()
    nested = {name for name, kind in fields_of(EngineCoreRequest).items() if any(records_in(kind))}
    for params in ((SamplingParams(), None), (None, PoolingParams())):
        assert vars(Request("", [1], *params)).keys() - nested - {*listed(Request)} == set()


def test_a_default_config_has_no_facts_but_those_that_saved_copies_were_named_by(config):
    config.speculative_config = configs.SpeculativeConfig(method="ngram", num_speculative_tokens=2)
    facts = engine_inputs(config, CACHES, TRAITS)
    assert " ".join(facts) == "vllm model cache parallel kernels speculation draft other layout"
    assert " ".join(facts["model"]) == "config options multimodal max_model_len"


def test_a_variable_counts_only_away_from_its_default(monkeypatch):
    monkeypatch.setattr("os.environ", {"VLLM_USE_DEEP_GEMM": "1"})
    missing = VARIABLE_DEFAULTS.keys() - envs.environment_variables.keys()
    assert missing == VARIABLE_DEFAULTS.keys() & TRAITS.lacks
    assert variable_inputs(TRAITS) == {}
    monkeypatch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
    assert variable_inputs(TRAITS) == {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}


def test_llama4s_attention_tuning_is_in_the_namespace(config):
    def named(length, **generation):
        config.model_config.max_model_len = length
        config.model_config.override_generation_config = generation
        return namespace(config)

    assert named(32768) == named(65536)
    config.model_config.hf_text_config.model_type = "llama4_text"
    assert named(16384) == named(32768) != named(65536) == named(32769)
    assert named(32768, attn_temperature_tuning=True) == named(65536)
    assert named(65536, attn_temperature_tuning=False) == named(32768)


def test_which_code_shards_and_scales_are_loaded_is_in_the_namespace(config, tmp_path):
    config.model_config.hf_config.auto_map = {"AutoProcessor": "own.Processor"}
    config.model_config.multimodal_config.mm_encoder_fp8_scale_path = str(file := tmp_path / "s")
    file.write_text(json.dumps({"q": 1}))
    names = [namespace(config)]
    config.load_config.model_loader_extra_config = {"enable_multithread_load": True}
    assert namespace(config) == names[0]
    config.load_config.model_loader_extra_config = {"pattern": "tuned-{rank}-{part}.safetensors"}
    names.append(namespace(config))
    config.model_config.trust_remote_code = True
    names.append(namespace(config))
    file.write_text(json.dumps({"q": 2}))
    assert len({*names, namespace(config)}) == 4


def request_of(tokens, extra=None, **fields):
    kv_cache_utils.init_none_hash(sha256)
    hasher = kv_cache_utils.get_request_block_hasher(4, sha256)
    return Request(
        "", tokens, SamplingParams(extra_args=extra), None, block_hasher=hasher, **fields
    )


def test_prompts_that_vllm_hashes_alike_are_told_apart(config):
    config.kv_transfer_config = configs.KVTransferConfig(kv_connector="pendra", kv_role="kv_both")
    tokens, rows = [7, 0, 0, 7], torch.ones(4, 8, dtype=torch.bfloat16)
    masks = ([1, 1, 1, 1], [1, 0, 1, 1], [1, 1, 0, 1], [1, 0, 0, 1])
    usual = request_of(tokens, prompt_embeds=rows)
    shift = {"kv_transfer_params": {"mrope_position_delta": 3}}  # vLLM reads it from 0.35 on.
    others = [
        request_of(tokens, prompt_embeds=rows.view(torch.float16)),
        *[request_of(tokens, shift, prompt_embeds=rows)] * since("0.35"),
        *(request_of(tokens, prompt_embeds=rows, prompt_is_token_ids=mask) for mask in masks),
    ]
    assert all(other.block_hashes == usual.block_hashes for other in others)
    assert {unhashed_inputs(x, config, TRAITS) for x in (usual, request_of(tokens))} == {None}
    assert len({unhashed_inputs(x, config, TRAITS) for x in others} - {None}) == len(others)


def picture_hashes(config, value=0.0, length=6, is_embed=None, ready=True, encoder=""):
    pixels = media.MultiModalFieldElem(torch.full((2, 2), value), media.MultiModalBatchedField())
    given = {"mm_hash": "given/avatar" if ready else "avatar"}
    item = media.MultiModalFeatureSpec(
        media.MultiModalKwargsItem({"pixel_values": pixels}),
        "image",
        "avatar",
        media.PlaceholderRange(4, length, is_embed),
        **({"skip_mm_cache": ready} if since("0.35") else given),
    )
    request = request_of([1] * 12, mm_features=[item])
    text, vllms = request.block_hashes[:2]
    name_rendered_media(request, config, TRAITS, encoder)
    assert request.block_hashes[0] == text
    return request.block_hashes[1], vllms


def test_media_that_vllm_hashes_alike_are_told_apart(config):
    ours, vllms = picture_hashes(config, ready=False)
    assert ours == vllms != picture_hashes(config, ready=False, encoder="other weights")[0]
    changes = ({}, {"value": 1.0}, {"length": 8}, {"is_embed": torch.arange(6) > 0})
    named, hashed = zip(*(picture_hashes(config, **change) for change in changes), strict=True)
    assert (len(set(named)), set(hashed)) == (len(changes), {vllms})
    assert picture_hashes(config)[0] == named[0]

    config.model_config._architecture = "NemotronH_Nano_VL_V2"
    assert picture_hashes(config, ready=False) != picture_hashes(config, length=8, ready=False)
