"""Exports and imports one collection as JSON.

An import commits in batches, in input order, and stops immediately before the first invalid record. An id depends only
on the content of its record, never on its line number, so a repeated import creates no duplicates.
"""

import json
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing, closing
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final
from uuid import UUID

import anyio.to_thread
from anyio.lowlevel import checkpoint
from blake3 import blake3

from feltdb_async.api.database import FULL_SCAN_MAX_AGE_SECONDS, Database
from feltdb_async.api.json_stream import JsonStream
from feltdb_async.api.results import Record
from feltdb_async.api.seen_ids import SeenIds
from feltdb_async.core.encoding.identifiers import encode_name
from feltdb_async.core.encoding.json_codec import to_json, to_json_compatible
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.errors import ConditionalConflictError, ContractViolationError, FeltDBError, InvalidRequestError

_BATCH_RECORDS: Final = 1000
_BATCH_CHARACTERS: Final = 1024 * 1024
_RECORDS_PER_YIELD: Final = 100
_EXPORTED_KEYS: Final = ({"$id", "$value"}, {"$id", "$value", "$expires_at"})
# From this magnitude, a float may be the rounded form of another integer.
_MAX_EXACT_FLOAT: Final = 2**53
_REJECTION_ERRORS: Final = (InvalidRequestError, ContractViolationError, ConditionalConflictError)


@dataclass(slots=True)
class ImportResult:
    """The number of imported records with each outcome."""

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    expired: int = 0

    def __str__(self) -> str:
        counts = f"{self.added:,} added, {self.replaced:,} replaced, {self.unchanged:,} already there"
        return f"{counts}, {self.expired:,} left out as expired" if self.expired else counts


async def export_records(db: Database, collection: str, *, array: bool = False) -> AsyncGenerator[str]:
    """Yield the records of a collection at one revision, in id order, as chunks of text.

    Other commits continue meanwhile.

    Args:
        db: The database to read.
        collection: The collection's name.
        array: Write one JSON array instead of JSON Lines.
    """
    async with db.snapshot(max_age=FULL_SCAN_MAX_AGE_SECONDS) as snapshot:
        chunks, size, separator = ["["] if array else [], 0, "\n"
        async for record in snapshot.collection(collection).iterate():
            expiry = {"$expires_at": record.expires_at} if record.expires_at else {}
            line = to_json({"$id": record.id, "$value": record.value, **expiry})
            chunks.append(separator + line if array else line + "\n")
            size, separator = size + len(line), ",\n"
            if size >= _BATCH_CHARACTERS:
                yield "".join(chunks)
                chunks, size = [], 0
            elif len(chunks) % _RECORDS_PER_YIELD == 0:
                await checkpoint()
    yield "".join(chunks) + ("\n]\n" if array else "")


async def import_records(
    db: Database, collection: str, text: AsyncIterable[str], *, id_field: str | None = None
) -> ImportResult:
    """Write the objects of JSON Lines or of a JSON array to a collection.

    An error reports the line and how many records were imported. Correct the input and repeat the call, which creates
    no duplicates.

    Args:
        db: The database to write to.
        collection: The collection's name.
        text: The input, in chunks of any size.
        id_field: The field that holds each record's id. By default, an exported record keeps its id, and any other id
            is derived from the record's content.

    Returns:
        The number of records with each outcome.

    Raises:
        InvalidRequestError: The input is not valid JSON, or has an invalid record or a repeated id.
        ContractViolationError: A record violates the contract.
        UniqueViolationError: A record violates a unique index.
    """
    with closing(SeenIds()) as seen:
        importer = _Importer(db, collection, seen)
        try:
            async with aclosing(_read_batches(JsonStream(text), id_field)) as batches:
                async for batch in batches:
                    await importer.import_batch(batch)
        except FeltDBError as error:
            error.args = (f"{error} Imported up to there: {importer.result}. It is safe to run the import again.",)
            raise
        return importer.result


@dataclass(slots=True)
class _Entry:
    line: int
    id: str
    value: Value
    expires_at: datetime | None
    is_id_generated: bool


async def _read_batches(stream: JsonStream, id_field: str | None) -> AsyncGenerator[list[_Entry]]:
    """Yield the entries in batches. The entries before an invalid one are yielded before its error is raised."""
    batch: list[_Entry] = []
    start = 0
    async with aclosing(stream.iter_objects()) as objects:
        while True:
            line = None
            try:
                if (next_object := await anext(objects, None)) is None:
                    break
                line, fields = next_object
                batch.append(_parse_entry(line, fields, id_field))
            except (InvalidRequestError, RecursionError) as error:
                yield batch
                cause = error if isinstance(error, InvalidRequestError) else "The JSON is nested too deeply."
                raise InvalidRequestError(f"Line {line or stream.line_number:,}: {cause}") from None
            if len(batch) >= _BATCH_RECORDS or stream.character_count - start >= _BATCH_CHARACTERS:
                yield batch
                batch, start = [], stream.character_count
            elif len(batch) % _RECORDS_PER_YIELD == 0:
                await checkpoint()
    yield batch


def _parse_entry(line: int, fields: Value, id_field: str | None) -> _Entry:
    is_exported = fields.keys() in _EXPORTED_KEYS
    value, expires_at = (fields["$value"], fields.get("$expires_at")) if is_exported else (fields, None)
    if not isinstance(value, dict):
        raise InvalidRequestError(f'"$value" must be an object, not {truncate_repr(value)}.')
    if expires_at is not None and not (isinstance(expires_at, datetime) and expires_at.tzinfo):
        raise InvalidRequestError(
            f'"$expires_at" must be a $felt.datetime with an offset, not {truncate_repr(expires_at)}.'
        )
    if id_field is None and not is_exported:
        return _Entry(line, blake3(_to_canonical_json(value)).hexdigest(16), value, None, True)
    if id_field is not None and id_field not in value:
        raise InvalidRequestError(
            f"There is no field {truncate_repr(id_field)} for the id, only {truncate_repr(list(value))}."
        )
    return _Entry(line, _to_id(fields["$id"] if id_field is None else value[id_field]), value, expires_at, False)


def _to_id(value: Any) -> str:
    if type(value) is float and value.is_integer() and abs(value) < _MAX_EXACT_FLOAT:
        value = int(value)
    if type(value) not in (str, int, UUID) or (type(value) is int and type(to_json_compatible(value)) is not int):
        raise InvalidRequestError(f"An id must be text, a whole number or a UUID, not {truncate_repr(value)}.")
    return encode_name(str(value)).decode()


def _to_canonical_json(value: Value) -> bytes:
    """Serialize `value` so that 1, 1.0 and True differ. Generated ids depend on this form, so it must never change."""
    return json.dumps(to_json_compatible(value), sort_keys=True).encode()


def _is_up_to_date(record: Record[Value], entry: _Entry) -> bool:
    # Under a generated id, any difference is an edit since the last import, which is preserved.
    return entry.is_id_generated or (
        record.expires_at == entry.expires_at and _to_canonical_json(record.value) == _to_canonical_json(entry.value)
    )


class _Importer:
    def __init__(self, db: Database, collection: str, seen: SeenIds) -> None:
        self._db = db
        self._collection = db.collection(collection)
        self._seen = seen
        self.result = ImportResult()

    async def import_batch(self, batch: list[_Entry]) -> None:
        occurrences = await anyio.to_thread.run_sync(self._seen.add_ids, [(entry.id, entry.line) for entry in batch])
        for position, (entry, (first_line, occurrence_count)) in enumerate(zip(batch, occurrences, strict=True)):
            if occurrence_count > 1 and entry.is_id_generated:
                entry.id += f"-{occurrence_count}"
            elif occurrence_count > 1:
                await self._write(batch[:position])
                raise InvalidRequestError(
                    f"Line {entry.line:,}: The id {truncate_repr(entry.id)} is already on line {first_line:,}."
                )
        await self._write(batch)

    async def _write(self, batch: list[_Entry]) -> None:
        """Commit `batch`. If it is rejected, bisect it to find the invalid record and commit those before it."""
        if not batch:
            return
        try:
            await self._commit(batch)
            return
        except _REJECTION_ERRORS as error:
            if len(batch) == 1:
                error.args = (f"Line {batch[0].line:,}: {error}",)
                raise
        await self._write(batch[: len(batch) // 2])
        await self._write(batch[len(batch) // 2 :])

    async def _commit(self, batch: list[_Entry]) -> None:
        records = await self._collection.get_many(entry.id for entry in batch)
        now = await self._db.now()
        added = replaced = expired = 0
        writes: list[_Entry] = []
        for entry, record in zip(batch, records, strict=True):
            if entry.expires_at and entry.expires_at <= now:
                expired += 1
            elif record is None or not _is_up_to_date(record, entry):
                writes.append(entry)
                added += record is None
                replaced += record is not None
        if writes:
            async with self._db.transaction() as transaction:
                for number, entry in enumerate(writes, 1):
                    ttl = entry.expires_at - now if entry.expires_at else None
                    transaction.put(self._collection, entry.id, entry.value, ttl=ttl)
                    if number % _RECORDS_PER_YIELD == 0:
                        await checkpoint()
        self.result.added += added
        self.result.replaced += replaced
        self.result.expired += expired
        self.result.unchanged += len(batch) - added - replaced - expired
