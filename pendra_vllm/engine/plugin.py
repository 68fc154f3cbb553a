"""vLLM's entry point. Until the connector is asked for, all that it adds is a flag."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import sys
from typing import Any

from .setup import check_version, is_supported, prepare_engine, withdraw_unless_prefixes_hold
from .siblings import CARRIERS, MULTI, NAMES, asked_for
from .wraps import has_hook, wrap

_HELP = "Keep KV cache in host RAM and on NVMe. `pendra-vllm config` lists its settings."


def _apply_flag(args: argparse.Namespace) -> None:
    """Onto `args` itself, since API servers are spawned with it before their plugins load."""
    from vllm.config import KVTransferConfig

    check_version()
    transfer = getattr(args, "kv_transfer_config", None) or KVTransferConfig()
    if transfer.kv_connector in CARRIERS:
        carrier = dataclasses.asdict(transfer)
        del carrier["engine_id"]  # It inherits this, so that each engine's stays its own.
        both = {"connectors": [carrier, {"kv_connector": "pendra"}]}
        transfer = dataclasses.replace(transfer, kv_connector=MULTI, kv_connector_extra_config=both)
    elif transfer.kv_connector is None:
        transfer.kv_connector, transfer.kv_role = "pendra", transfer.kv_role or "kv_both"
    elif not asked_for(transfer):
        raise ValueError(
            f"--kv-connector pendra conflicts with --kv-transfer-config, which asks for "
            f"{transfer.kv_connector}. Give one of them."
        )
    args.kv_transfer_config = transfer


class _Flag(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values)
        try:
            _apply_flag(namespace)
        except ValueError as error:
            parser.error(str(error))


def _add_flag() -> None:
    from vllm.engine.arg_utils import EngineArgs

    if hasattr(EngineArgs, "kv_connector"):  # vLLM has the flag itself.
        return

    @wrap(EngineArgs, "add_cli_args")
    def add_flag(original: Any, parser: Any) -> Any:
        parser = original(parser)
        with contextlib.suppress(argparse.ArgumentError):  # Another plugin has taken it.
            parser.add_argument_group("Pendra").add_argument(
                "--kv-connector", type=str.lower, choices=["pendra"], action=_Flag, help=_HELP
            )
        return parser

    @wrap(EngineArgs, "from_cli_args")
    def read_flag(original: Any, cls: Any, args: argparse.Namespace) -> Any:
        if getattr(args, "kv_connector", None) == "pendra":
            _apply_flag(args)  # Again: a later --kv-transfer-config has replaced ours.
        return original(cls, args)


def _prepare_configs() -> None:
    from vllm.engine.arg_utils import EngineArgs

    # On another version, a hook of the same name must not stand in for our refusal.
    hooks = ("prepare_engine_args", "reuses_prefixes") if is_supported() else ("", "")

    @wrap(EngineArgs, "create_model_config", unless=hooks[0])
    def prepare(original: Any, args: Any) -> Any:
        if not asked_for(args.kv_transfer_config):
            return original(args)
        check_version()
        prepare_engine(args, model := original(args))
        return model

    @wrap(EngineArgs, "create_engine_config", unless=hooks[1])
    def finish(original: Any, args: Any, *rest: Any, **options: Any) -> Any:
        if not asked_for(args.kv_transfer_config):
            return original(args, *rest, **options)
        by_default = None
        if args.enable_prefix_caching is False:
            plain = copy.deepcopy(args)
            plain.enable_prefix_caching = plain.kv_transfer_config = None
            by_default = functools.partial(original, plain, *rest, **options)
        withdraw_unless_prefixes_hold(config := original(args, *rest, **options), by_default)
        return config


def _register_connector() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.v1.kv_offload.factory import OffloadingSpecFactory
    from vllm.v1.worker.worker_base import WorkerBase

    for name in NAMES:
        KVConnectorFactory.register_connector(name, f"{__package__}.connector", "PendraConnector")
    OffloadingSpecFactory.register_spec("PendraSpec", f"{__package__}.spec", "PendraSpec")

    if has_hook("on_weight_files") and has_hook("before_memory_snapshot"):
        return

    @wrap(WorkerBase, "__init__")
    def start_worker(original: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
        original(worker, *args, **kwargs)
        if asked_for(worker.vllm_config.kv_transfer_config):
            from .room import make_room_at_start
            from .weights import watch_loading

            make_room_at_start(worker)
            watch_loading(worker)


_registered = False


def register() -> None:
    global _registered
    if _registered or sys.platform != "linux":
        return
    _registered = True
    with contextlib.suppress(ImportError, AttributeError):  # On a vLLM that we don't know.
        _add_flag()
        _prepare_configs()
    if is_supported():  # Otherwise the wraps above refuse, if the connector is ever asked for.
        _register_connector()
