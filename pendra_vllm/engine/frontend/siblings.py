"""Finds our part of a `--kv-transfer-config`, alone or under `MultiConnector`. For any thread."""

from typing import Any

NAMES = ("pendra", "PendraConnector")  # Under MultiConnector, vLLM looks up the class's name.
MULTI = "MultiConnector"
# These only carry a request's KV from its prefill to its decode, and keep none of it.
_CARRIERS = "Nixl NixlPull NixlPush Mooncake MooncakePull MoRIIO"
CARRIERS = [f"{name}Connector" for name in _CARRIERS.split()]


def fields_of(transfer: Any) -> dict[str, Any]:
    """Of a `KVTransferConfig`, or of the plain object that a child is. Changes reach it."""
    return transfer if isinstance(transfer, dict) else vars(transfer) if transfer else {}


def children_of(transfer: Any) -> list[dict[str, Any]]:
    extra = fields_of(transfer).get("kv_connector_extra_config") or {}
    children: list[dict[str, Any]] = extra.get("connectors") or []
    return children


def is_ours(transfer: Any) -> bool:
    return fields_of(transfer).get("kv_connector") in NAMES


def asked_for(transfer: Any) -> bool:
    return is_ours(transfer) or any(map(asked_for, children_of(transfer)))


def own_fields(transfer: Any) -> dict[str, Any]:
    """Our part of it. Refuses a sibling that might keep what a private request computed."""
    if is_ours(transfer):
        return fields_of(transfer)
    children = children_of(transfer)
    ours = list(filter(is_ours, children))
    others = [child.get("kv_connector") for child in children if not ours or child is not ours[0]]
    for name in [transfer.kv_connector] if transfer.kv_connector != MULTI else others:
        if name not in CARRIERS:
            raise ValueError(
                f"--kv-transfer-config: pendra can't run beside {name}, which sees every request "
                "and may store a private one. It runs beside those that only carry KV from "
                f"prefill to decode: {', '.join(CARRIERS)}."
            )
    transfer.kv_load_failure_policy = "recompute"  # vLLM reads only the outer one.
    ours[0].pop("engine_id", None)  # It goes by the outer one, which each engine has its own of.
    ours[0].setdefault("kv_role", "kv_both")
    return ours[0]


def without_us(transfer: Any) -> Any:
    if is_ours(transfer):
        return None
    children = children_of(transfer)
    children[:] = [child for child in children if not is_ours(child)]
    return transfer if children else None
