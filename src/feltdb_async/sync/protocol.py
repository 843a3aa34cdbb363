"""The protocol's constants and message types, and the semantics of a mutation, shared by client and server."""

import re
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, Final, Literal, Protocol, get_args

from blake3 import blake3

from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.encoding.sort_keys import EPOCH, MICROSECOND, encode_sort_key
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.transaction.merge import Change, merge_changes
from feltdb_async.limits import MAX_VALUE_DEPTH

type Message = dict[str, Any]
type Mutation = dict[str, Any]
Reason = Literal["COLUMN_DENIED", "CONSTRAINT", "DELETE_WINS", "PRECONDITION", "RLS_DENIED", "SUPERSEDED"]

REASONS: Final = get_args(Reason)
OPS: Final = ("insert", "update", "delete")
MAX_MUTATIONS_PER_PUSH: Final = 500
MAX_BUCKETS: Final = 64
DEFAULT_VERDICT_TTL: Final = timedelta(days=90)

# The reasons of a CHECKPOINT_EXPIRED signal after which a client may hold data that the server lacks.
SERVER_RESTORED: Final = "SERVER_RESTORED"
HISTORY_EXPIRED: Final = "HISTORY_EXPIRED"

# The prefix of a mutation id is its first 64 bits, which take 18 characters.
ID_PREFIX_LENGTH: Final = 18
IDS_PER_PREFIX: Final = 100

# By wire name: the engine's verb for the transform, and the wire field that contains its operand.
_TRANSFORMS: Final[dict[str, tuple[str | None, str | None]]] = {
    "increment": ("increment", "by"),
    "arrayUnion": ("array_union", "values"),
    "arrayRemove": ("array_remove", "values"),
    "unset": ("unset", None),
    "set": (None, "value"),
    "patch": ("patch", "changes"),
}
_BY_VERB: Final = {verb: (op, field) for op, (verb, field) in _TRANSFORMS.items()}
_OPERAND_TYPES: Final = {"by": (int, float, Decimal), "values": (list,), "changes": (list,)}
_INTEGER: Final = re.compile(r"-?[0-9]{1,1000}")
_HYBRID_TIMESTAMP: Final = re.compile(
    r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z)\|([0-9]{1,15})\|([\x21-\x7e]{1,64})", re.ASCII
)


class Remote(Protocol):
    """One user's connection to a sync server."""

    async def push(self, request: Message) -> Message:
        """Send a push request, and return the server's reply."""

    async def pull(self, request: Message) -> Message:
        """Send a pull request, and return the server's reply."""


def serialize_transform(verb: str | None, operand: Any) -> Message:
    op, field = _BY_VERB[verb]
    return {"op": op} if field is None else {"op": op, field: operand}


def read_transform(transform: Message, is_nested: bool = False) -> tuple[str | None, Any]:
    """Return the store's verb and its operand. Raise a `LookupError`, `TypeError` or `ValueError` if malformed.

    The operand of a patch is a list of the path, verb and operand of each of its nested changes.
    """
    verb, field = _TRANSFORMS[transform["op"]]
    operand: Any = field and transform[field]
    if verb == "increment" and type(operand) is str and _INTEGER.fullmatch(operand):
        operand = int(operand)
    if field in _OPERAND_TYPES and type(operand) not in _OPERAND_TYPES[field]:
        raise ValueError(f"{transform['op']} does not accept an operand of type {type(operand).__name__}")
    if verb == ("patch" if is_nested else None):
        raise ValueError("a patch cannot be nested, and only a patch has the op set")
    if verb == "patch":
        operand = [[_check_path(change["path"]), *read_transform(change, is_nested=True)] for change in operand]
    return verb, operand


def _check_path(path: Any) -> Any:
    if type(path) is not list or not 0 < len(path) < MAX_VALUE_DEPTH or any(type(name) is not str for name in path):
        raise ValueError(f"path must be a list of 1 to {MAX_VALUE_DEPTH - 1} field names")
    return path


def apply_mutation(row: Value | None, mutation: Mutation) -> Value | None:
    """Return `row` after `mutation`. Raise `InvalidRequestError` if a transform's column has the wrong type."""
    if mutation["op"] == "delete":
        return None
    # The author of an insert has not seen an existing row, which may hold a field under an older name.
    has_defaults = "defaults" in mutation and (row is None or mutation["op"] == "update")
    row = {**row, **mutation["columns"]} if row else {**mutation["columns"]}
    if has_defaults:
        row |= {column: cell for column, cell in mutation["defaults"].items() if column not in row}
    if not mutation.get("transforms"):
        return row
    operands, verbs, nested = {}, {}, []
    for column, transform in mutation["transforms"].items():
        if column in row and row[column] is None:  # The protocol treats null as missing.
            del row[column]
        verb, operand = read_transform(transform)
        if verb == "patch":
            nested += [Change((column, *path), *change) for path, *change in operand]
        else:
            operands[column], verbs[column] = operand, verb
    return merge_changes(row, pack([operands, verbs, [*map(list, nested)]] if nested else [operands, verbs]), 0)[0]


def is_extended(mutation: Mutation) -> bool:
    """Return whether `mutation` has `conditions`, `defaults` or a patch, which a version 0.1 server cannot apply."""
    transforms = mutation.get("transforms") or {}
    return (
        "conditions" in mutation or "defaults" in mutation or any(item["op"] == "patch" for item in transforms.values())
    )


def compute_row_digest(row: Value) -> str:
    """Return the `digest` of a condition. Equal rows have equal digests, whatever the order of their columns."""
    return blake3(encode_sort_key(row)).hexdigest(16)


def get_condition_row(mutation: Mutation, condition: Message) -> tuple[str, str]:
    """Return the table and pk that `condition` tests, which default to those of its `mutation`."""
    return str(condition.get("table", mutation["table"])), str(condition.get("pk", mutation["pk"]))


def parse_timestamp_us(text: str) -> int:
    return (datetime.fromisoformat(text) - EPOCH) // MICROSECOND


type HybridTimestamp = tuple[str, int, str]
"""A hybrid logical clock value: a timestamp, a counter and a node id. Tuple order is clock order."""


def read_hybrid_timestamp(text: str) -> HybridTimestamp:
    if (match := _HYBRID_TIMESTAMP.fullmatch(text)) is None:
        raise ValueError("hlc must have the form timestamp|counter|node")
    return match[1], int(match[2]), match[3]


def format_hybrid_timestamp(timestamp: HybridTimestamp) -> str:
    return "|".join(map(str, timestamp))
