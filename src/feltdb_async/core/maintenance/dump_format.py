"""Converts between a store's entries and dump items, which are independent of the stored layout.

docs/formats/dump.md specifies the items. Derived entries, such as those of indexes, are omitted and rebuilt on restore.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any, Final, get_args

from feltdb_async.core.encoding.field_paths import parse_path
from feltdb_async.core.encoding.identifiers import encode_name
from feltdb_async.core.encoding.msgpack_codec import pack, unpack
from feltdb_async.core.encoding.sort_keys import EPOCH, MICROSECOND
from feltdb_async.core.encoding.times import to_datetime
from feltdb_async.core.encoding.values import decode, encode, encode_value, truncate_repr
from feltdb_async.core.maintenance.index_build import activate_contract, propose_contract
from feltdb_async.core.maintenance.verify import compute_derived_entries
from feltdb_async.core.query.point_reads import ReadContext
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import Catalog, Retention
from feltdb_async.core.schema.contracts import Contract
from feltdb_async.core.schema.metadata import StoreMetadata
from feltdb_async.core.schema.rows import is_in_history, pack_row, unpack_row
from feltdb_async.core.transaction.commit_log import pack_entry
from feltdb_async.core.transaction.history import StoredVersion, make_history_key, pack_version, unpack_version
from feltdb_async.core.transaction.idempotency import IdempotencyRecord
from feltdb_async.core.transaction.request import ChangeOp, Outcome, WrittenRecord
from feltdb_async.errors import InvalidRequestError, ServiceUnavailableError, UnsupportedDurableFormatError
from feltdb_async.limits import MAX_COLLECTION_NAME_BYTES

DUMP_VERSION: Final = 2
DUMPED_PREFIXES: Final = (keys.VERSION_HIGH_WATER_MARKS, keys.RECORDS, keys.HISTORY, keys.IDEMPOTENCY_RECORDS, keys.LOG)

_UNLIMITED_VALUE_PREFIX: Final = "_felt.sync."
_RETENTION_PARAMETERS: Final = {
    "commits": "commits",
    "transaction_ids": "transaction_ids",
    "commit_log_bytes": "commit_log_bytes",
}
"""The parameters of `Retention`, by their name in the header."""

type Item = dict[str, Any]
type Entry = tuple[bytes, bytes]


def build_header_item(metadata: StoreMetadata, catalog: Catalog) -> Item:
    if metadata.pending_shift_us:
        raise ServiceUnavailableError("Store time is being reset. Dump the store when the reset has finished.")
    indexes = [
        {
            "collection": index.collection,
            "fields": [
                {"path": list(path), "descending": is_descending} for path, is_descending in index.declared_terms
            ],
            "unique": catalog.describe(index).unique,
        }
        for index in catalog.created_indexes
    ]
    retention_us = catalog.idempotency_retention_us
    return {
        "type": "feltdb-dump",
        "version": DUMP_VERSION,
        "revision": metadata.revision,
        "time": to_datetime(metadata.time_us),
        "retention": {
            "commits": catalog.retained_commit_count,
            "transaction_ids": retention_us and retention_us / 1_000_000,
            "commit_log_bytes": catalog.commit_log_bytes,
        },
        "contract": catalog.contract and catalog.contract.as_dict(),
        "indexes": indexes,
        "tracked": {
            definition.collection: definition.declared_terms[0][0][0] if definition.declared_terms else None
            for definition in catalog.definitions
            if definition.kind == "track" and definition.ready
        },
        "reserved": catalog.protected_collections,
        "version_floor": catalog.version_floor,
        "exempt_collections": [name for name, constraints in catalog.constraints.items() if constraints.is_exempt],
    }


def read_header(item: Item) -> ReadContext:
    """Return the metadata and catalog of the store that the header `item` describes."""
    if item.get("type") != "feltdb-dump":
        raise InvalidRequestError('This is not a dump: its first line must have "type": "feltdb-dump".')
    if _parse_counter(item["version"]) > DUMP_VERSION:
        raise UnsupportedDurableFormatError(f"The dump has version {item['version']}. Upgrade feltdb-async to read it.")
    catalog = Catalog(version_floor=_parse_counter(item.get("version_floor", 0)))
    catalog = catalog.with_retention(_parse_retention(item.get("retention", {})))
    for index in item.get("indexes", ()):
        terms = tuple((parse_path(tuple(field["path"])), bool(field.get("descending"))) for field in index["fields"])
        name = _parse_collection(index)
        if index.get("unique"):
            catalog = catalog.with_definition("unique", name, terms)
        catalog = catalog.with_definition("index", name, terms)
    for name, partition in item.get("tracked", {}).items():
        catalog = catalog.with_definition(
            "track", name, () if partition is None else ((parse_path((partition,)), False),)
        )
    catalog = replace(
        catalog,
        protected_collections={name: str(write_method) for name, write_method in item.get("reserved", {}).items()},
    )
    if item.get("contract"):
        contract = Contract.from_dict(item["contract"])
        catalog = activate_contract(propose_contract(catalog, contract), contract)
    catalog = replace(
        catalog, definitions=tuple(replace(definition, ready=True) for definition in catalog.definitions), dropped=()
    )
    # A dump from engine format 2 lacks the key, and any of its collections may need the exemption.
    catalog = catalog.add_rechecks(item.get("exempt_collections", catalog.constraints))
    metadata = StoreMetadata(_parse_counter(item["revision"]), _parse_time_us(item.get("time")), catalog_version=1)
    metadata.unmeasured_revision = metadata.revision
    return ReadContext(metadata, catalog, metadata.time_us)


def _parse_retention(fields: Item) -> Retention:
    return Retention(**{_RETENTION_PARAMETERS[name]: value for name, value in dict(**fields).items()})


def build_initial_entries(context: ReadContext) -> list[Entry]:
    entries = [(keys.METADATA, context.metadata.pack()), (keys.CATALOG, context.catalog.pack())]
    if revision := context.metadata.revision:
        # An empty log entry marks the revision. It is overwritten if the dump contains a log.
        entries.append((keys.make_log_key(revision), pack_entry(revision, context.now_us, [])))
    return entries


def entry_to_item(key: bytes, stored: bytes) -> Item:
    match key[:1]:
        case keys.RECORDS:
            collection, id = keys.split_record_key(key)
            version, expires_us, body = unpack_row(stored)
            item = {"type": "record", "collection": collection, "id": id, "version": version, "value": decode(body)}
            return item | _omit_none(
                {"expires_at": _to_optional_datetime(expires_us), "in_history": is_in_history(stored) or None}
            )
        case keys.VERSION_HIGH_WATER_MARKS:
            return {"type": "floor", "collection": key[1:].decode(), "version": int.from_bytes(stored)}
        case keys.HISTORY:
            record_key, revision = keys.split_history_key(key)
            collection, id = keys.split_record_key(record_key)
            entry = unpack_version(stored)
            item = {"type": "history", "collection": collection, "id": id, "version": entry.version, "op": entry.op}
            revision_field = {"revision" if entry.revision else "before_revision": revision}
            return (
                item
                | revision_field
                | _omit_none(
                    {
                        "value": _decode_optional(entry.body),
                        "at": _to_optional_datetime(entry.at_us),
                        "principal": entry.principal,
                    }
                )
            )
        case keys.IDEMPOTENCY_RECORDS:
            return _build_idempotency_item(key, IdempotencyRecord.unpack(stored))
    revision, at_us, commits = unpack(stored)
    commit_items = [
        {"written": written, **_omit_none({"transaction_id": id, "principal": principal})}
        for id, principal, written in commits
    ]
    return {"type": "commits", "last_revision": revision, "at": to_datetime(at_us), "commits": commit_items}


def _build_idempotency_item(key: bytes, record: IdempotencyRecord) -> Item:
    transaction_id, principal = keys.split_idempotency_key(key)
    outcome = record.outcome
    item = {"type": "receipt", "transaction_id": transaction_id, "at": to_datetime(record.at_us)}
    item |= {"state_before": outcome.state_before, "state_after": outcome.state_after, "written": outcome.written}
    item |= _omit_none(
        {"principal": principal, "scheme": record.scheme, "digest": record.digest and record.digest.hex()}
    )
    item |= _omit_none(
        {"expires_at": _to_optional_datetime(outcome.expires_us), "value": _decode_optional(outcome.merged)}
    )
    item |= _omit_none({"changed_fields": _decode_optional(record.changed_fields)})
    return item if outcome.result is None else item | {"result": decode(outcome.result)}


def item_to_entries(item: Item, context: ReadContext) -> Iterator[Entry]:
    """Yield the entries that store `item`. A malformed item raises `LookupError`, `TypeError` or `ValueError`."""
    match item["type"]:
        case "record":
            key, version = _parse_record_key(item), _parse_counter(item["version"])
            in_history = item.get("in_history") is True
            row = pack_row(version, _parse_time_us(item.get("expires_at")), _encode_body(item), in_history)
            yield key, row
            # The unique keys of an expired record are not required, since another record may own them.
            yield from [
                (key, value) for _, key, value, required in compute_derived_entries(context, key, row) if required
            ]
        case "floor":
            yield keys.make_high_water_mark_key(_parse_collection(item)), _parse_counter(item["version"]).to_bytes(8)
        case "history":
            yield _parse_history_item(item)
        case "receipt":
            yield from _parse_idempotency_item(item, context.now_us)
        case "commits":
            commits = [
                (_parse_optional_name(commit, "transaction_id"), _parse_principal(commit), _parse_written(commit))
                for commit in item["commits"]
            ]
            revision = _parse_counter(item["last_revision"])
            yield keys.make_log_key(revision), pack_entry(revision, _parse_time_us(item["at"]), commits)
        case other:
            raise InvalidRequestError(f"The item has the unknown type {truncate_repr(other)}.")


def _parse_history_item(item: Item) -> Entry:
    body = _encode_body(item) if "value" in item else None
    entry = StoredVersion(_parse_counter(item["version"]), _parse_op(item["op"]), body)
    if "before_revision" in item:
        return make_history_key(
            _parse_record_key(item), _parse_counter(item["before_revision"]), "earlier"
        ), pack_version(entry)
    entry = entry._replace(
        revision=_parse_counter(item["revision"]), at_us=_parse_time_us(item["at"]), principal=_parse_principal(item)
    )
    return make_history_key(_parse_record_key(item), item["revision"], entry.op), pack_version(entry)


def _parse_idempotency_item(item: Item, now_us: int) -> Iterator[Entry]:
    id, principal = encode_name(item["transaction_id"], "transaction_id").decode(), _parse_principal(item)
    at_us = _parse_time_us(item.get("at")) or now_us
    outcome = Outcome(
        _parse_counter(item.get("state_before", 0)), _parse_counter(item.get("state_after", 0)), _parse_written(item)
    )
    outcome.expires_us = _parse_time_us(item.get("expires_at"))
    outcome.result = encode(item["result"], "result", is_stored=True) if "result" in item else None
    outcome.merged = _encode_body(item) if "value" in item else None
    changed_fields = pack([*map(_parse_changed_field, item["changed_fields"])]) if "changed_fields" in item else None
    digest = bytes.fromhex(item["digest"]) if item.get("digest") else None
    record = IdempotencyRecord(_parse_optional_name(item, "scheme"), digest, at_us, outcome, changed_fields)
    yield from record.pack_entries(keys.make_idempotency_key(id, principal)).items()


def _parse_changed_field(field: Any) -> list[Any]:
    match field:
        case [[*path]]:
            return [parse_path(tuple(path))]
        case [[*path], value]:
            return [parse_path(tuple(path)), decode(encode(value, "changed_fields", is_stored=True))]
    raise InvalidRequestError(
        f"An entry of changed_fields must be [path, value] or [path], not {truncate_repr(field)}."
    )


def _omit_none(fields: Item) -> Item:
    return {name: field for name, field in fields.items() if field is not None}


def _encode_body(item: Item) -> bytes:
    # These reserved records wrap whole records or transactions, so the limits of one value do not apply to them.
    if item.get("collection", "").startswith(_UNLIMITED_VALUE_PREFIX) and type(item["value"]) is dict:
        return pack(item["value"])
    return encode_value(item["value"], is_stored=True)


def _decode_optional(body: bytes | None) -> Any:
    return None if body is None else decode(body)


def _to_optional_datetime(time_us: int | None) -> datetime | None:
    return to_datetime(time_us) if time_us else None


def _parse_time_us(time: datetime | None) -> int:
    # 0 encodes None, so a time at or before the epoch becomes 1. Otherwise such an expiry would be lost.
    return 0 if time is None else max(1, (time - EPOCH) // MICROSECOND)


def _parse_counter(number: object) -> int:
    if type(number) is not int or not 0 <= number < 2**63:
        raise InvalidRequestError(
            f"A version or revision must be an integer from 0 to 2**63 - 1, not {truncate_repr(number)}."
        )
    return number


def _parse_op(op: Any) -> ChangeOp:
    ops: tuple[ChangeOp, ...] = get_args(ChangeOp)
    return ops[ops.index(op)]


def _parse_optional_name(item: Item, field: str) -> str | None:
    return None if item.get(field) is None else encode_name(item[field], field).decode()


def _parse_principal(item: Item) -> str | None:
    return None if item.get("principal") is None else encode_name(item["principal"], "principal", 255).decode()


def _parse_collection(item: Item) -> str:
    return encode_name(item["collection"], "collection", MAX_COLLECTION_NAME_BYTES).decode()


def _parse_record_key(item: Item) -> bytes:
    return keys.make_records_prefix(_parse_collection(item)) + encode_name(item["id"])


def _parse_written(item: Item) -> list[WrittenRecord]:
    return [
        (
            _parse_collection({"collection": collection}),
            encode_name(id).decode(),
            _parse_op(op),
            _parse_counter(version),
        )
        for collection, id, op, version in item.get("written", ())
    ]
