"""Rebuilds a new store from the readable entries of a corrupt File store."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import anyio

from feltdb_async.api.targets import Target, resolve_backend
from feltdb_async.backends.base import Backend, Batch
from feltdb_async.backends.file import File
from feltdb_async.backends.file.errors import make_unavailable_error
from feltdb_async.backends.file.salvage_reader import CorruptRange, SalvageReader
from feltdb_async.core.encoding.msgpack_codec import unpack
from feltdb_async.core.maintenance.salvage import QuarantinedRecord, rebuild_store
from feltdb_async.core.maintenance.verify import Verification
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.metadata import StoreMetadata, parse_identity, unpack_metadata
from feltdb_async.engine.bulk_loader import open_bulk_loader
from feltdb_async.errors import InvalidRequestError, JournalCorruptionError


@dataclass(frozen=True, slots=True)
class Loss:
    """An unreadable byte range of the journal, from `start` to before `stop`."""

    start: int
    stop: int
    first_revision: int | None
    """The first lost revision, or None if the range held compacted data, which may be of any age."""
    last_revision: int | None = None
    """None if unknown. Less than `first_revision` if the range held only catalog changes or maintenance."""


@dataclass(frozen=True, slots=True)
class Salvage:
    """The report of `salvage`: what was recovered, and what was lost or quarantined."""

    journal: str
    losses: tuple[Loss, ...]
    set_aside: tuple[QuarantinedRecord, ...]
    rules_lost: bool
    """Whether a change of the indexes, the contract or the retention is known or likely to be lost."""
    verified: Verification


async def salvage(source: Target, target: Target) -> Salvage:
    """Copy the readable data of a corrupt File store into a new store.

    The revision and all versions skip ahead, so that none that a lost commit used is reused.

    Args:
        source: The corrupt File store, which is not modified.
        target: A path, a URL or a backend. It must be new or empty, and outside `source`.

    Returns:
        The lost ranges, the quarantined records and the result of verifying the new store.

    Raises:
        InvalidRequestError: `source` is not a File store, or `target` is not empty or is inside `source`.
        JournalCorruptionError: Nothing in the journal is readable.
    """
    source_backend, backend = resolve_backend(source), resolve_backend(target)
    if not isinstance(source_backend, File):
        raise InvalidRequestError(
            f"salvage reads File stores, and {source_backend.location} is not one. Restore a backup."
        )
    replay = await anyio.to_thread.run_sync(_replay_journal, source_backend.path, backend)
    entries, quarantined = await anyio.to_thread.run_sync(rebuild_store, replay.entries)
    async with open_bulk_loader(backend) as store:
        for entry in entries:
            await store.add([entry])
        verified = await store.check()
    return Salvage(replay.journal, tuple(replay.losses), tuple(quarantined), replay.rules_lost, verified)


class _Replay:
    def __init__(self, reader: SalvageReader) -> None:
        self.journal = str(reader.journal)
        self.entries: dict[bytes, bytes] = {}
        self.losses: list[Loss] = []
        self._metadata = StoreMetadata()
        self._catalog_version = 0
        self._in_gap = False
        for item in reader:
            if isinstance(item, CorruptRange):
                self.losses.append(Loss(item.start, item.stop, None if item.sealed else self._metadata.revision + 1))
                self._in_gap = not item.sealed
            else:
                self._apply(item)

    @property
    def rules_lost(self) -> bool:
        return bool(self.losses) and (
            keys.METADATA not in self.entries or self._catalog_version < self._metadata.catalog_version
        )

    def _apply(self, batch: Batch) -> None:
        for key, value in batch.items():
            self.entries.pop(key, None)
            if value is not None:
                self.entries[key] = value
        if packed_metadata := batch.get(keys.METADATA):
            self._metadata = unpack_metadata(packed_metadata)
            if self._in_gap:
                logged = batch.get(keys.make_log_key(self._metadata.revision))
                last_revision = self._metadata.revision - (len(unpack(logged)[2]) if logged else 0)
                self.losses[-1], self._in_gap = replace(self.losses[-1], last_revision=last_revision), False
        if keys.CATALOG in batch:
            self._catalog_version = self._metadata.catalog_version


def _replay_journal(path: Path, target: Backend) -> _Replay:
    if os.path.isabs(target.location) and Path(target.location).resolve().is_relative_to(path.resolve()):
        raise InvalidRequestError(f"The new store must be outside {path}, which salvage never changes.")
    try:
        replay = _Replay(SalvageReader(path))
    except OSError as error:
        raise make_unavailable_error(path, "read", error) from error
    if not replay.entries:
        raise JournalCorruptionError(f"Nothing in {replay.journal} is readable. Restore a backup.")
    if keys.IDENTITY in replay.entries:
        parse_identity(replay.entries[keys.IDENTITY], for_bulk_load=False)
    return replay
