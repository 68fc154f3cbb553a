"""Completes an engine's arguments and refuses conflicts, in the thread that starts it."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import vllm
from vllm.logger import init_logger

from ... import versions
from ...ipc.home import Home, own_variables
from ...rules.settings import SettingsError
from .siblings import asked_for, children_of, own_fields, without_us

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = init_logger("vllm.pendra")

DENSITY = "pendra_density"  # Carries the choice made here to the engine core.
SPLITS = "pendra_splits"  # Likewise, that a sibling carries requests between engines.
PORT = "pendra_port"  # And the port of its server, to show.
SAVE_SPLIT = "save_split_requests"
_STAYS_OUT = "Pendra has nothing to offload, and stays out of the way: %s."
_OURS = {"spec_name": "PendraSpec", "offload_prompt_only": False}
_ALLOWED = {*_OURS, "access_mode", DENSITY, SPLITS, PORT, SAVE_SPLIT}


def version_problem() -> str | None:
    if versions.is_supported(vllm.__version__):
        return None
    return (
        f"{versions.describe_support()}, and this is vLLM {vllm.__version__}. "
        f"{versions.what_to_install(vllm.__version__)} "
        "Until then, vLLM serves as usual if you leave the pendra connector out."
    )


def check_version() -> None:
    if problem := version_problem():
        raise ValueError(problem)


def complete_transfer_config(fields: dict[str, Any]) -> None:
    extra = fields.setdefault("kv_connector_extra_config", {})
    if (role := fields["kv_role"]) != "kv_both":
        raise ValueError(f"--kv-transfer-config: pendra needs kv_role kv_both, not {role}.")
    if not isinstance(extra.get(SAVE_SPLIT, False), bool):
        raise ValueError(f"--kv-transfer-config: {SAVE_SPLIT} takes true or false, unquoted.")
    for name, value in _OURS.items():
        extra.setdefault(name, value)
    unknown = sorted(extra.keys() - _ALLOWED) + ["spec_name"] * (extra["spec_name"] != "PendraSpec")
    if unknown:
        raise ValueError(
            f"--kv-transfer-config: pendra takes no {', '.join(unknown)} in "
            "kv_connector_extra_config. `pendra-vllm config` lists its settings."
        )
    fields["kv_load_failure_policy"] = "recompute"


def note_port(args: Any) -> None:
    """`args` are a command line's. Only `vllm serve` has a port, and not on a Unix socket."""
    port, transfer = (given := vars(args)).get("port"), given.get("kv_transfer_config")
    if port and asked_for(transfer) and not (given.get("uds") or given.get("headless")):
        own_fields(transfer).setdefault("kv_connector_extra_config", {})[PORT] = port


def _nothing_to_offload(model: "ModelConfig") -> str | None:
    if model.is_encoder_decoder:
        return "vLLM allows no KV connector on an encoder-decoder model"
    if model.attn_type in ("encoder", "encoder_only"):
        return "an encoder keeps no KV cache"
    if "ForSlotDecision" in model.architecture:
        return "vLLM allows no KV connector on this architecture"
    if model.architecture == "HrmTextForCausalLM":
        return "this model attends to its whole prompt, so no prefix's KV can be reused"
    return None


def prepare_engine(args: Any, model: "ModelConfig") -> None:
    """`args` are vLLM's `EngineArgs`, before they become its config."""
    from vllm.config import KVTransferConfig

    from .density import Choice, choose_density

    if args.kv_offloading_size is not None:
        raise ValueError(
            "--kv-offloading-size would replace the pendra connector with vLLM's own. "
            "Leave it out: Pendra sizes itself, or takes PENDRA_KV_RAM."
        )
    if getattr(args.attention_config.hisparse_config, "auto_total_host_mem_gib", None):
        raise ValueError(
            "HiSparse's auto_total_host_mem_gib would add connectors that store private requests "
            "beside the pendra connector. Leave one of them out."
        )
    if isinstance(args.kv_transfer_config, dict):
        args.kv_transfer_config = KVTransferConfig(**args.kv_transfer_config)
    own = own_fields(transfer := args.kv_transfer_config)
    sharded = args.tensor_parallel_size * args.pipeline_parallel_size > 1
    if sharded and args.distributed_executor_backend == "external_launcher":
        raise ValueError(
            "--distributed-executor-backend external_launcher gives each rank a scheduler of its "
            "own, and their hits could differ. Use another backend with the pendra connector."
        )
    complete_transfer_config(own)
    settings = Home.from_environ().settings(own_variables())
    if problem := settings.shared_problem:
        raise SettingsError(f"{problem}.")
    if why := _nothing_to_offload(model):
        logger.info(_STAYS_OUT, why)
        args.kv_transfer_config = without_us(transfer)
        return
    # Otherwise vLLM kills its engine as soon as it has asked it to stop, with the pool unsaved.
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", "20")
    extra = own["kv_connector_extra_config"]
    extra[SPLITS] = len(children_of(transfer)) > 1
    if DENSITY not in extra:  # vLLM may come here twice, and would then find our own fp8.
        extra[DENSITY] = list(choose_density(settings.density, args, model))
    if (choice := Choice(*extra[DENSITY])).use_fp8:
        args.kv_cache_dtype = "fp8"
    elif choice.asked == "compact":
        logger.warning("Pendra density: %s.", choice.note)


def withdraw_unless_prefixes_hold(
    config: "VllmConfig", by_default: Callable[[], "VllmConfig"] | None
) -> None:
    """vLLM turns its prefix cache off where reuse is wrong, yet still takes a connector's hits.

    `by_default` is given if the user turned it off, and builds the config as if they hadn't.
    """
    if not asked_for(config.kv_transfer_config) or config.cache_config.enable_prefix_caching:
        return
    if config.model_config.is_hybrid or config.model_config.is_attention_free:
        why = "a model with recurrent state can be cached only with --enable-prefix-caching"
    elif by_default is None or not by_default().cache_config.enable_prefix_caching:
        why = "vLLM reuses no prefixes for this model"
    else:
        return
    logger.info(_STAYS_OUT, why)
    config.kv_transfer_config = without_us(config.kv_transfer_config)
