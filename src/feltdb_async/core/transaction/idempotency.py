"""Idempotency records: what the store retains for a transaction id, and the outcome that it returns for a duplicate.

Invariants:

- The size of an idempotency record is proportional to the size of its request. For a merge into one record it holds the
  whole merged value only if that is small, and otherwise the fields that changed.
- An idempotency record that holds record data has a back-reference from that record, which `purge` follows. The two are
  written and deleted together.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final

from feltdb_async.core.encoding.identifiers import parse_generation_time
from feltdb_async.core.encoding.msgpack_codec import pack, pack_native, unpack
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import Catalog
from feltdb_async.core.schema.rows import Row, unpack_live_row
from feltdb_async.core.transaction.changed_fields import apply_changed_fields, pack_changed_fields
from feltdb_async.core.transaction.digest import DIGEST_SCHEME
from feltdb_async.core.transaction.request import MERGE_KINDS, Outcome, Request
from feltdb_async.core.transaction.write_set import PendingWrite
from feltdb_async.errors import IdempotencyConflictError, IdempotencyUnverifiableError

GENERATED_ID_RETENTION_US: Final = 86_400_000_000
_WHOLE_VALUE_BYTES: Final = 1024


@dataclass(slots=True)
class IdempotencyRecord:
    scheme: str | None
    digest: bytes | None
    """None if it was imported from a system without digests."""
    at_us: int
    outcome: Outcome
    changed_fields: bytes | None = None
    """Replaces `outcome.merged` if that is large."""

    def pack(self) -> bytes:
        outcome = self.outcome
        fields = (
            self.scheme,
            self.digest,
            self.at_us,
            outcome.state_before,
            outcome.state_after,
            outcome.written,
            outcome.expires_us,
            outcome.merged,
            outcome.result,
        )
        return pack_native(fields if self.changed_fields is None else (*fields, self.changed_fields))

    @classmethod
    def unpack(cls, stored: bytes) -> IdempotencyRecord:
        scheme, digest, at_us, before, after, written, expires_us, merged, result, *optional = unpack(stored)
        outcome = Outcome(
            state_before=before, state_after=after, written=written, expires_us=expires_us, merged=merged, result=result
        )
        changed_fields = optional[0] if optional else None
        return cls(scheme=scheme, digest=digest, at_us=at_us, outcome=outcome, changed_fields=changed_fields)

    def pack_entries(self, idempotency_key: bytes) -> dict[bytes, bytes]:
        """Return the entries that store this idempotency record and its back-reference."""
        entries = {idempotency_key: self.pack()}
        if back_reference_key := self.get_back_reference_key():
            entries[back_reference_key] = pack_native((self.at_us, self.outcome.state_after, idempotency_key))
        return entries

    def get_record_key(self) -> bytes:
        collection, id, _, _ = self.outcome.written[-1]
        return keys.make_records_prefix(collection) + id.encode()

    def get_back_reference_key(self) -> bytes | None:
        """Return the key of its back-reference, or None if it holds no record data."""
        if self.outcome.merged is None and self.changed_fields is None:
            return None
        return keys.make_back_reference_prefix(self.get_record_key()) + self.outcome.state_after.to_bytes(8)

    def has_expired(self, catalog: Catalog, now_us: int) -> bool:
        """Apply the retention for transaction ids that callers chose. Generated ids have their own."""
        return catalog.idempotency_retention_us is not None and self.at_us + catalog.idempotency_retention_us <= now_us

    def get_duplicate_outcome(self, transaction_id: str, digest: bytes) -> Outcome:
        """Return the original outcome for a request with the same id, or raise if `digest` does not match."""
        if self.digest is None:
            return replace(self.outcome, binding="legacy-unverified")
        if self.scheme != DIGEST_SCHEME:
            raise IdempotencyUnverifiableError(
                f"The transaction id {truncate_repr(transaction_id)} was recorded under the unknown scheme "
                f"{truncate_repr(self.scheme)}. Nothing was applied now; read the data to see what it did."
            )
        if self.digest != digest:
            raise IdempotencyConflictError(
                f"The transaction id {truncate_repr(transaction_id)} already names a different request. "
                "Nothing was applied; use a new id for a new request."
            )
        return replace(self.outcome, binding="verified")


def create_idempotency_record(
    request: Request, outcome: Outcome, writes: Sequence[PendingWrite], now_us: int
) -> IdempotencyRecord:
    """Return the idempotency record for `request`, which committed `writes`."""
    if outcome.merged is not None:
        op, write = request.operations[0], writes[0]
        if op.kind in MERGE_KINDS and len(outcome.merged) > _WHOLE_VALUE_BYTES + len(op.body):
            before = write.get_stored_value() if write.before else {}
            changed_fields = pack_changed_fields(before, write.fields or unpack(outcome.merged), op.body)
            return IdempotencyRecord(
                DIGEST_SCHEME, request.digest, now_us, replace(outcome, merged=None), changed_fields
            )
    return IdempotencyRecord(DIGEST_SCHEME, request.digest, now_us, outcome)


def resolve_duplicate(
    stored: bytes | None,
    transaction_id: str,
    digest: bytes,
    catalog: Catalog,
    now_us: int,
    uncommitted: Mapping[bytes, bytes | None] | None = None,
) -> ReadPlan[Outcome | None]:
    """Return the original request's outcome, or None if the id is new or has expired.

    `stored` is the id's idempotency record. If that is in the current batch, pass the batch as `uncommitted`.
    """
    generated_us = parse_generation_time(transaction_id)
    if generated_us is not None and abs(now_us - generated_us) >= GENERATED_ID_RETENTION_US:
        raise IdempotencyUnverifiableError(
            f"The generated transaction id {truncate_repr(transaction_id)} is more than a day from store time, and "
            "generated ids are retained for a day. Nothing was applied now; read the data to see what it did."
        )
    if stored is None:
        return None
    record = IdempotencyRecord.unpack(stored)
    if generated_us is None and record.has_expired(catalog, now_us):
        return None
    outcome = record.get_duplicate_outcome(transaction_id, digest)
    if record.changed_fields is not None:
        record_key = record.get_record_key()
        (stored_row,) = [uncommitted[record_key]] if uncommitted else (yield [record_key])
        _, _, _, version = outcome.written[-1]
        outcome.merged = _rebuild_value(record.changed_fields, version, unpack_live_row(stored_row, now_us))
    return outcome


def _rebuild_value(changed_fields: bytes, version: int, row: Row | None) -> bytes:
    """Return the current value of the record, with the fields that changed in `version` as they were then."""
    if row is not None and row[0] == version:
        return row[2]
    value = {} if row is None else unpack(row[2])
    apply_changed_fields(value, changed_fields)
    return pack(value)


def get_deletions(idempotency_key: bytes, stored: bytes) -> dict[bytes, bytes | None]:
    """Return the writes that delete a stored idempotency record and its back-reference."""
    back_reference_key = IdempotencyRecord.unpack(stored).get_back_reference_key()
    return {idempotency_key: None} if back_reference_key is None else {idempotency_key: None, back_reference_key: None}


def unpack_back_reference(stored: bytes) -> tuple[int, bytes]:
    """Return the revision of the commit, and the key of its idempotency record."""
    _, revision, idempotency_key = unpack(stored)
    return revision, idempotency_key


def erase_value(stored: bytes | None, revision: int) -> bytes | None:
    """Return the idempotency record with an empty value, or None if it holds no record data from `revision`."""
    if stored is None:
        return None
    record = IdempotencyRecord.unpack(stored)
    if record.get_back_reference_key() is None or record.outcome.state_after != revision:
        return None
    record.outcome.merged, record.changed_fields = pack_native({}), None
    return record.pack()
