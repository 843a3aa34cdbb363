"""Validates a caller's arguments, and converts them to the keys, queries and operations of a request."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from operator import itemgetter
from typing import Any, Final

from feltdb_async.api.results import Record
from feltdb_async.core.encoding.field_paths import ID_PATH, Path, serialize_path
from feltdb_async.core.encoding.identifiers import check_collection_name, encode_name
from feltdb_async.core.encoding.msgpack_codec import unpack_all
from feltdb_async.core.encoding.times import Duration, to_datetime, to_duration_us
from feltdb_async.core.encoding.values import decode, encode, encode_value, truncate_repr
from feltdb_async.core.query.predicates import StoredForm, Where, parse_equalities, parse_where
from feltdb_async.core.query.query import Match, Query, build_ordered_query, parse_order
from feltdb_async.core.schema.keys import make_records_prefix
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.transaction.digest import compute_request_digest
from feltdb_async.core.transaction.merge import encode_changes, merge_changes
from feltdb_async.core.transaction.request import MERGE_KINDS, NO_EXPIRY, Condition, Operation, OperationKind, Request
from feltdb_async.errors import InvalidRequestError


class Omitted(Enum):
    """The default of a parameter for which None has another meaning or is invalid."""

    OMITTED = "..."

    def __repr__(self) -> str:
        return self.value


OMITTED: Final = Omitted.OMITTED
type Version = int | Omitted
type Ttl = Duration | Omitted | None

_parse_order_cached = lru_cache(maxsize=256)(parse_order)


class CollectionCodec[T]:
    """Encodes the keys, values and queries of one collection, and decodes its records."""

    # The codec of a model overrides these two, `check_path` and the decoding methods.
    encode_value: Callable[[Any], bytes] = staticmethod(encode_value)
    stored_form: StoredForm | None = None

    def __init__(self, name: str) -> None:
        self.name = check_collection_name(name)
        self.prefix = make_records_prefix(self.name)

    def encode_key(self, id: str) -> bytes:
        return self.prefix + encode_name(id)

    def decode_record(self, id: str, row: Row) -> Record[T]:
        version, expires_us, body = row
        return Record(id, version, decode(body), to_datetime(expires_us) if expires_us else None)

    def decode_records(self, matches: Sequence[Match]) -> list[Record[T]]:
        if not matches:
            return []
        _, ids, rows = zip(*matches, strict=True)
        versions, expiries, bodies = zip(*rows, strict=True)
        records = [*map(Record, map(bytes.decode, ids), versions, unpack_all(bodies), strict=False)]
        if any(expiries):
            for record, expires_us in zip(records, expiries, strict=True):
                record.expires_at = to_datetime(expires_us) if expires_us else None
        return records

    def check_path(self, path: Path) -> None:
        """Raise `InvalidRequestError` if the collection's model has no field at `path`."""

    def build_query(self, where: Where | None, order_by: object = None) -> Query:
        is_cacheable = order_by is None or (type(order_by) is str and len(order_by) < 100)
        order = _parse_order_cached(order_by) if is_cacheable else parse_order(order_by)
        for path in order.named:
            self.check_path(path)
        return build_ordered_query(self.name, parse_where(where, self.stored_form), order)

    def build_operation(
        self, kind: OperationKind, id: str, content: Any, expected_version: Version = OMITTED, ttl: Ttl = OMITTED
    ) -> Operation:
        key = self.prefix + encode_name(id)
        fields = None
        if kind == "put" or kind == "insert":
            body = self.encode_value(content)
            if self.stored_form is None:
                fields = {**content}
        elif kind in MERGE_KINDS:
            body = encode_changes(content)
        else:
            body = b""
        op = Operation(kind, self.name, id, key, body, None, None, (), merge_changes, fields)
        if expected_version is not OMITTED:
            op.expected_version = _validate_version(expected_version, "expected_version")
        if ttl is not OMITTED:
            op.ttl_us = NO_EXPIRY if ttl is None else to_duration_us(ttl, "ttl")
        return op

    def build_deletion(self, id: str, missing_ok: bool, expected_version: Version) -> Operation:
        return self.build_operation("delete_if_present" if missing_ok else "delete", id, None, expected_version)

    def build_condition(self, id: str, version: Version, absent: bool, fields: dict[Any, Any] | None) -> Condition:
        condition = Condition(self.name, id, self.encode_key(id), bool(absent))
        if absent and (version is not OMITTED or fields is not None):
            raise InvalidRequestError("absent=True cannot be combined with version= or fields=.")
        if version is not OMITTED:
            condition.version = _validate_version(version, "version")
        if fields is not None:
            condition.fields, condition.nested_fields = self._encode_required_fields(fields)
        return condition

    def _encode_required_fields(self, fields: object) -> tuple[bytes, bytes | None]:
        if not isinstance(fields, Mapping):
            raise InvalidRequestError(f"fields must be a dict, not {truncate_repr(fields)}.")
        top_level, nested = {}, []
        for path, operand in parse_equalities(fields, self.stored_form):
            if path == ID_PATH or (len(path) == 1 and path[0] in top_level):
                raise InvalidRequestError(
                    f"fields repeats {truncate_repr(serialize_path(path))}, which is already required."
                )
            if len(path) == 1:
                top_level[path[0]] = operand
            else:
                nested.append((path, operand))
        encoded_top_level = encode_value(top_level, "fields")
        return encoded_top_level, encode(sorted(nested, key=itemgetter(0)), "fields") if nested else None


def _validate_version(version: object, name: str) -> int:
    if type(version) is not int or not 0 < version < 2**63:
        raise InvalidRequestError(
            f"{name} must be a record version, an integer of at least 1, not {truncate_repr(version)}."
        )
    return version


def validate_transaction_id(transaction_id: str | None) -> str | None:
    return None if transaction_id is None else encode_name(transaction_id, "transaction_id").decode()


def bind_transaction_id(request: Request, transaction_id: str) -> None:
    """Make `request` idempotent by setting its transaction id and digest."""
    request.transaction_id = validate_transaction_id(transaction_id)
    request.digest = compute_request_digest(request)
