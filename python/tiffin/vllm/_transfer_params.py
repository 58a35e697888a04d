"""Reads the `kv_transfer_params` of requests, and builds those of responses."""

from typing import Any


def transfer_params_of(request: Any) -> dict[str, Any]:
    """The value is untrusted, and may have any type."""
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}


def is_handed_off(request: Any) -> bool:
    """Whether this engine only prefills the request, for another one to decode."""
    return bool(transfer_params_of(request).get("do_remote_decode"))


def is_pulled(request: Any) -> bool:
    """Whether a connector such as NIXL's has yet to fetch the request's KV from its prefill."""
    params = transfer_params_of(request)
    return bool(params.get("do_remote_prefill") and params.get("remote_engine_id"))


def handoff_params(saved_tokens: int, is_only_connector: bool) -> dict[str, Any]:
    """The parameters that a prefill engine's response passes to the decoding engine."""
    # `MultiConnector` raises if two children return the same key, and NIXL's returns this one.
    shared = {"do_remote_prefill": True} if is_only_connector else {}
    return {**shared, "tiffin_tokens": saved_tokens}
