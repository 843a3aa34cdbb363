"""Applies the conditions and operations of a request in memory, record by record, before anything is written."""

from collections.abc import Iterable

from feltdb_async.core.encoding.identifiers import format_record_name
from feltdb_async.core.encoding.msgpack_codec import SCALAR_TYPES
from feltdb_async.core.encoding.values import Value, decode
from feltdb_async.core.query.predicates import matches_all
from feltdb_async.core.schema.rows import unpack_live_row, unpack_row
from feltdb_async.core.transaction.conditions import check_condition, require_absent, require_version
from feltdb_async.core.transaction.request import FINGERPRINT_FIELD, MERGE_KINDS, Operation, Request
from feltdb_async.errors import IdempotencyConflictError, NotFoundError


class PendingWrite:
    """The state of one record during a commit: its stored row, and the value that will replace it."""

    __slots__ = (
        "_stored_value",
        "before",
        "body",
        "collection",
        "expires_us",
        "fields",
        "id",
        "is_written",
        "key",
        "stored",
    )

    def __init__(self, collection: str, id: str, key: bytes, stored: bytes | None, now_us: int) -> None:
        self.collection = collection
        self.id = id
        self.key = key
        self.stored = stored
        """The row before the commit, even if it has expired."""
        self.before = before = None if stored is None else unpack_live_row(stored, now_us)
        """The row before the commit, or None if there is none or it has expired."""
        self.body: bytes | None = None if before is None else before[2]
        """The current encoded value, or None if there is no record."""
        self.expires_us = 0 if before is None else before[1]
        self.fields: Value | None = None
        self.is_written = False
        self._stored_value: Value | None = None

    def get_stored_value(self) -> Value:
        """Return the value of `stored`, which is decoded once. The caller must not modify it."""
        if self._stored_value is None:
            assert self.stored is not None
            self._stored_value = decode((self.before or unpack_row(self.stored))[2])
        return self._stored_value

    def get_current_value(self) -> Value | None:
        """Return the current value. The caller must not modify it."""
        if self.body is None:
            return None
        return decode(self.body) if self.is_written else self.get_stored_value()

    def get_partial_value(self, field_names: Iterable[str]) -> Value | None:
        """Return the current value. Only its top-level fields in `field_names` are valid, and may be read."""
        fields = self.fields
        if fields is not None:
            for name in field_names:
                # The caller may since have modified a container, and a subclass is stored as its base type.
                if type(fields.get(name)) not in SCALAR_TYPES:
                    break
            else:
                return fields
        return None if self.body is None else decode(self.body)

    def apply(self, op: Operation, now_us: int) -> None:
        kind, self.fields = op.kind, op.fields
        if op.expected_version is not None:
            require_version(op, self.before, op.expected_version)
        if kind == "put":
            self.body = op.body
        elif kind == "insert":
            require_absent(op, self.before)
            self.body = op.body
        elif self.body is None and kind in ("update", "delete"):
            raise make_not_found_error(op.collection, op.id)
        elif kind == "ensure" and self.body is not None:
            if decode(self.body).get(FINGERPRINT_FIELD) != decode(op.body)[0].get(FINGERPRINT_FIELD):
                raise IdempotencyConflictError(
                    f"{format_record_name(op.collection, op.id)} was created with another payload. Nothing was "
                    "written; use a new key for a new payload."
                )
            return
        elif kind in MERGE_KINDS:
            self.fields, self.body = op.merge(self.get_current_value() or {}, op.body, now_us)
        else:
            self.body, self.expires_us = None, 0
        self.is_written = True
        if op.ttl_us is not None:
            self.expires_us = op.ttl_us and now_us + op.ttl_us


def prepare_writes(request: Request, cache: dict[bytes, bytes | None], now_us: int) -> list[PendingWrite]:
    """Check the conditions and apply the operations. Return the pending writes that store or remove a row."""
    checked: dict[bytes, PendingWrite] = {}
    for condition in request.conditions:
        key = condition.key
        checked[key] = subject = PendingWrite(condition.collection, condition.id, key, cache[key], now_us)
        check_condition(condition, subject.before, subject.get_stored_value, now_us)
    writes: dict[bytes, PendingWrite] = {}
    for op in request.operations:
        key = op.key
        write = writes.get(key)
        if write is None:
            write = writes[key] = checked.get(key) or PendingWrite(op.collection, op.id, key, cache[key], now_us)
        if not op.where or (write.body and matches_all(op.where, op.id, decode(write.body))):
            write.apply(op, now_us)
    return [write for write in writes.values() if write.is_written and (write.body or write.before)]


def make_not_found_error(collection: str, id: str) -> NotFoundError:
    return NotFoundError(f"There is no record {format_record_name(collection, id)}. Nothing was written.")
