"""vLLM's entry point, run as each process starts. Until we are asked for, it adds only a flag."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import logging
import sys
from typing import Any

from ..frontend import arguments
from ..frontend.siblings import CARRIERS, MULTI, NAMES, asked_for
from .release import since
from .wraps import Mismatch, wrap

_HELP = "Keep KV cache in host RAM and on NVMe. `pendra-vllm config` lists its settings."


def _apply_flag(args: argparse.Namespace) -> None:
    """Onto `args` itself, since API servers are spawned with it before their plugins load."""
    from vllm.config import KVTransferConfig

    arguments.check_version()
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
        arguments.note_port(args)
        return original(cls, args)


def _prepare_configs() -> None:
    from vllm.engine.arg_utils import EngineArgs

    @wrap(EngineArgs, "create_model_config")
    def prepare(original: Any, self: Any) -> Any:
        if not asked_for(self.kv_transfer_config):
            return original(self)
        arguments.check_version()
        arguments.prepare_engine(self, model := original(self))
        if asked_for(self.kv_transfer_config):  # Unless there is nothing to offload.
            from .frontend import install_front_end_wraps

            install_front_end_wraps()  # The privacy guard too, before the HTTP app is built.
        return model

    @wrap(EngineArgs, "create_engine_config")
    def finish(original: Any, self: Any, *rest: Any, **options: Any) -> Any:
        if not asked_for(self.kv_transfer_config):
            return original(self, *rest, **options)
        by_default = None
        if self.enable_prefix_caching is False:
            plain = copy.deepcopy(self)
            plain.enable_prefix_caching = plain.kv_transfer_config = None
            by_default = functools.partial(original, plain, *rest, **options)
        config = original(self, *rest, **options)
        arguments.withdraw_unless_prefixes_hold(config, by_default)
        return config


def _refuse_snapshots() -> None:
    """From 0.36 on, vLLM refuses them with any connector. It is loaded by now if it is running."""
    if since("0.36") or (module := sys.modules.get("vllm.entrypoints.cli.snapshot")) is None:
        return

    @wrap(module, "validate_create_args")
    def refuse(original: Any, args: argparse.Namespace) -> None:
        if asked_for(args.kv_transfer_config) or vars(args).get("kv_connector"):
            raise ValueError(
                "snapshot create can't take the pendra connector: the snapshot could hold "
                "the RAM tier, with its private copies. Leave the connector out."
            )
        original(args)


def _register_connector() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.v1.kv_offload.factory import OffloadingSpecFactory
    from vllm.v1.worker.worker_base import WorkerBase

    @wrap(WorkerBase, "__init__")
    def start_worker(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if asked_for(self.vllm_config.kv_transfer_config):
            from .worker import watch_start

            watch_start(self)

    for name in NAMES:
        KVConnectorFactory.register_connector(name, f"{__package__}.connector", "PendraConnector")
    spec = "pendra_vllm.engine.connector.spec"
    OffloadingSpecFactory.register_spec("PendraSpec", spec, "PendraSpec")


@functools.cache  # vLLM refuses a connector's name twice.
def register() -> None:
    if sys.platform != "linux":
        return
    try:
        _add_flag()
        _prepare_configs()
        if not arguments.version_problem():  # Or the wraps above refuse, if it is ever asked for.
            _register_connector()
            _refuse_snapshots()
    except (ImportError, Mismatch) as error:  # vLLM must still start for those who don't ask.
        problem = arguments.version_problem() or error
        logging.getLogger("vllm.pendra").warning("The pendra connector is unavailable: %s", problem)
