"""Reports of a store's features and location, in the same form for every backend."""

from dataclasses import dataclass, field
from typing import Any, Final, Literal

from feltdb_async.backends.base import Access
from feltdb_async.limits import Limits

# Each table maps a key of the HTTP protocol and of `as_dict` to its attribute. The keys must never change.
_CAPABILITIES_ATTRIBUTES: Final = {
    "durable": "durable",
    "shared": "shared",
    "transactions": "transactions",
    "snapshots": "snapshots",
    "queries": "queries",
    "change_feed": "change_feed",
    "state_contracts": "state_contracts",
    "content": "content",
    "durable_work": "durable_work",
    "agent_state": "agent_state",
    "history": "history",
    "authorization": "authorization",
    "transaction_id_retention": "transaction_id_retention",
}
_LIMITS_ATTRIBUTES: Final = {
    "id_bytes": "id_bytes",
    "collection_name_bytes": "collection_name_bytes",
    "value_bytes": "value_bytes",
    "value_depth": "value_depth",
    "decimal_digits": "decimal_digits",
    "transaction_operations": "transaction_operations",
    "transaction_bytes": "transaction_bytes",
    "page_records": "page_records",
    "where_conditions": "where_conditions",
    "in_values": "in_values",
    "sort_fields": "sort_fields",
}
_DEPLOYMENT_ATTRIBUTES: Final = {
    "mode": "mode",
    "backend": "backend",
    "location": "location",
    "access": "access",
    "store_id": "store_id",
    "format_version": "format_version",
}


@dataclass(frozen=True, slots=True)
class Capabilities:
    """The features and limits of a store. A flag is True only if the feature is supported."""

    durable: bool
    shared: bool
    transactions: bool = True
    snapshots: bool = True
    queries: bool = True
    change_feed: bool = True
    state_contracts: bool = True
    content: bool = True
    durable_work: bool = True
    agent_state: bool = True
    history: bool = True
    authorization: bool = False
    transaction_id_retention: float | None = None
    """The number of seconds for which a transaction id is retained, or None for no limit."""
    limits: Limits = field(default_factory=Limits)

    def as_dict(self) -> dict[str, Any]:
        return _to_dict(self, _CAPABILITIES_ATTRIBUTES) | {"limits": _to_dict(self.limits, _LIMITS_ATTRIBUTES)}


@dataclass(frozen=True, slots=True)
class Deployment:
    """The location, access mode and identity of an open store."""

    mode: Literal["memory", "local", "remote"]
    backend: str
    location: str
    """Never contains a password or a token."""
    access: Access
    store_id: str
    format_version: int

    def as_dict(self) -> dict[str, Any]:
        return _to_dict(self, _DEPLOYMENT_ATTRIBUTES)


def parse_capabilities(serialized: dict[str, Any]) -> Capabilities:
    """Invert `Capabilities.as_dict`."""
    limits = Limits(**_to_arguments(serialized["limits"], _LIMITS_ATTRIBUTES))
    return Capabilities(**_to_arguments(serialized, _CAPABILITIES_ATTRIBUTES), limits=limits)


def _to_dict(report: object, attributes: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(report, attribute) for key, attribute in attributes.items()}


def _to_arguments(serialized: dict[str, Any], attributes: dict[str, str]) -> dict[str, Any]:
    return {attribute: serialized[key] for key, attribute in attributes.items() if key in serialized}
