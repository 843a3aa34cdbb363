"""The records that every engine stores: one shape, 230 bytes as MessagePack, each naming its own id."""

from typing import Any

from msgspec import msgpack

Value = dict[str, Any]


def make_record_id(number: int) -> str:
    return f"order-{number:09}"


def make_record(id: str) -> Value:
    return {
        "order": id,
        "customer": "customer-004217",
        "email": "orders@example.com",
        "status": "confirmed",
        "quantity": 3,
        "total": 149.85,
        "paid": True,
        "tags": ["lighting", "gift", "express"],
        "note": "Leave the parcel at the side door if nobody is at home, and ring the bell.",
    }


def increment_encoded(data: bytes) -> bytes:
    """Return the encoded record `data` with its quantity incremented."""
    value = msgpack.decode(data)
    value["quantity"] += 1
    return msgpack.encode(value)
