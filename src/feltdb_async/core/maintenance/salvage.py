"""Rebuilds a consistent store from the readable entries of a corrupt journal.

Invariant: no revision or version that a lost commit used is issued again. A commit raises the revision and the highest
version by at most one, but the number of lost commits may be unknown. Both therefore advance by `_REVISION_GAP` or
more, which exceeds the number of commits in any journal.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Final

from feltdb_async.core.encoding.identifiers import format_record_name
from feltdb_async.core.encoding.values import decode
from feltdb_async.core.maintenance import dump_format
from feltdb_async.core.maintenance.dump_format import Entry
from feltdb_async.core.maintenance.verify import compute_derived_entries
from feltdb_async.core.query.point_reads import ReadContext
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import Catalog
from feltdb_async.core.schema.metadata import StoreMetadata, unpack_metadata
from feltdb_async.core.schema.rows import pack_row, unpack_row
from feltdb_async.core.transaction.unique import get_owner_id

_REVISION_GAP: Final = 10**12
_COPIED_PREFIXES: Final = (keys.HISTORY, keys.BACK_REFERENCES, keys.IDEMPOTENCY_RECORDS)
_MAX_QUARANTINE_ID_BYTES: Final = 200


@dataclass(frozen=True, slots=True)
class QuarantinedRecord:
    """A record that violated a constraint after salvage. It was moved, unchanged, to another collection."""

    collection: str
    id: str
    reason: str
    moved_to: tuple[str, str]
    """The collection and id that it has in the new store."""


def rebuild_store(readable_entries: dict[bytes, bytes]) -> tuple[list[Entry], list[QuarantinedRecord]]:
    """Return the entries of the new store, and the records that were quarantined.

    `readable_entries` is in the order of writing. Of two records with the same unique value, the earlier is
    quarantined.
    """
    context = _build_context(readable_entries)
    entries = dict(dump_format.build_initial_entries(context))
    quarantined: list[QuarantinedRecord] = []
    for key, stored in reversed(readable_entries.items()):
        if key.startswith(_COPIED_PREFIXES):
            entries[key] = stored
        elif key.startswith(keys.RECORDS):
            entries.update(_rebuild_record(context, key, stored, entries, quarantined))
    return list(entries.items()), quarantined


def _build_context(readable_entries: dict[bytes, bytes]) -> ReadContext:
    metadata = (
        unpack_metadata(readable_entries[keys.METADATA]) if keys.METADATA in readable_entries else StoreMetadata()
    )
    catalog = Catalog.unpack(readable_entries[keys.CATALOG]) if keys.CATALOG in readable_entries else Catalog()
    highest = max(metadata.revision, catalog.version_floor, max(_iterate_versions(readable_entries), default=0))
    revision = (highest // _REVISION_GAP + 2) * _REVISION_GAP
    header = dump_format.build_header_item(
        replace(metadata, revision=revision), replace(catalog, version_floor=revision)
    )
    return dump_format.read_header(header)


def _iterate_versions(readable_entries: dict[bytes, bytes]) -> Iterator[int]:
    for key, stored in readable_entries.items():
        if key.startswith(keys.RECORDS):
            yield unpack_row(stored)[0]
        elif key.startswith(keys.VERSION_HIGH_WATER_MARKS):
            yield int.from_bytes(stored)


def _rebuild_record(
    context: ReadContext, key: bytes, stored: bytes, entries: dict[bytes, bytes], quarantined: list[QuarantinedRecord]
) -> list[Entry]:
    collection, id = keys.split_record_key(key)
    _, expires_us, body = unpack_row(stored)
    row = pack_row(context.catalog.version_floor, expires_us, body)
    is_live = not 0 < expires_us <= context.now_us
    if is_live and (violation := context.catalog.check_stored_record(collection, decode(body), expires_us)):
        reason = f"it violates the contract: {violation}"
    else:
        derived = [
            (entry, value) for _, entry, value, required in compute_derived_entries(context, key, row) if required
        ]
        # A unique key is the only derived key that two records can share.
        conflicting_id = next((get_owner_id(entries[entry]) for entry, _ in derived if entry in entries), None)
        if conflicting_id is None:
            return [(key, row), *derived]
        reason = f"{format_record_name(collection, conflicting_id.decode())} took one of its unique values later"
    new_id = f"{len(quarantined) + 1}:{collection}:{id}".encode()[:_MAX_QUARANTINE_ID_BYTES].decode(errors="ignore")
    new_collection = f"set_aside_{context.metadata.revision // _REVISION_GAP}"
    quarantined.append(QuarantinedRecord(collection, id, reason, (new_collection, new_id)))
    return [
        (keys.make_records_prefix(new_collection) + new_id.encode(), pack_row(context.catalog.version_floor, 0, body))
    ]
