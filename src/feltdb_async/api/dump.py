"""Dumps a whole store as JSON Lines, and restores a store from a dump."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterable
from typing import Final

from anyio.lowlevel import checkpoint

from feltdb_async.api.database import FULL_SCAN_MAX_AGE_SECONDS, Database
from feltdb_async.api.internal import get_snapshot_reader
from feltdb_async.api.targets import Target, resolve_backend
from feltdb_async.core.encoding.json_codec import from_json, to_json
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.maintenance import dump_format
from feltdb_async.core.maintenance.verify import Verification
from feltdb_async.core.read_plan import RangeCursor
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import Catalog
from feltdb_async.core.schema.metadata import unpack_metadata
from feltdb_async.engine.bulk_loader import open_bulk_loader
from feltdb_async.errors import InvalidRequestError, JournalCorruptionError

_BYTES_PER_YIELD: Final = 8 * 1024
_FIRST_VERSION_WITH_CHECKSUM: Final = 2


async def dump(db: Database) -> AsyncGenerator[str]:
    """Yield the content of `db` at one revision, as chunks of complete lines. Other commits continue meanwhile."""
    async with db.snapshot(max_age=FULL_SCAN_MAX_AGE_SECONDS) as snapshot:
        read_entries, item_count = get_snapshot_reader(snapshot).read_entries, 0
        ((_, metadata),) = await read_entries(RangeCursor(keys.METADATA, keys.LOG))
        catalogs = [Catalog.unpack(stored) for _, stored in await read_entries(RangeCursor(keys.CATALOG, keys.BUILDS))]
        header = (
            to_json(dump_format.build_header_item(unpack_metadata(metadata), catalogs[0] if catalogs else Catalog()))
            + "\n"
        )
        checksum = hashlib.sha256(header.encode())
        yield header
        for prefix in dump_format.DUMPED_PREFIXES:
            cursor = RangeCursor(prefix, keys.compute_prefix_end(prefix), reverse=prefix == keys.LOG)
            while pairs := await read_entries(cursor):
                item_count += len(pairs)
                lines, size = [], 0
                for key, stored in pairs:
                    lines.append(to_json(dump_format.entry_to_item(key, stored)) + "\n")
                    if (size := size + len(stored)) > _BYTES_PER_YIELD:
                        size = 0
                        await checkpoint()
                checksum.update((text := "".join(lines)).encode())
                yield text
        yield to_json({"type": "end", "items": item_count, "sha256": checksum.hexdigest()}) + "\n"


async def restore(target: Target, lines: AsyncIterable[str], *, allow_edits: bool = False) -> Verification:
    """Create a store with a new store id from a dump.

    The store cannot be opened until it is complete and verified. After a failure, run the call again with an intact
    dump.

    Args:
        target: A path, a URL or a backend, which must be new or empty.
        lines: The dump, as chunks of complete lines.
        allow_edits: Accept a dump that was edited on purpose. Its checksum and item count are not checked.

    Returns:
        The result of verifying the new store.

    Raises:
        InvalidRequestError: The dump is malformed, truncated or inconsistent, or `target` is not empty.
    """
    reader = _ItemReader(lines)
    header = await reader.read_item()
    with reader:
        metadata = dump_format.read_header(header)
    async with open_bulk_loader(resolve_backend(target)) as store:
        await store.add(dump_format.build_initial_entries(metadata))
        item_count = bytes_since_yield = 0
        while (item := await reader.read_item()).get("type") != "end":
            item_count += 1
            with reader:
                entries = list(dump_format.item_to_entries(item, metadata))
            await store.add_unsorted(entries)
            if (bytes_since_yield := bytes_since_yield + sum([len(value) for _, value in entries])) > _BYTES_PER_YIELD:
                bytes_since_yield = 0
                await checkpoint()
        if not allow_edits:
            _check_end_item(item, header["version"], item_count, reader.get_checksum())
        await reader.require_end()
        try:
            return await store.check()
        except JournalCorruptionError as error:
            raise InvalidRequestError(f"The dump is inconsistent, and was not restored. {error}") from None


def _check_end_item(end: dump_format.Item, version: int, item_count: int, checksum: str) -> None:
    if end.get("items") != item_count:
        problem = f"last line counts {truncate_repr(end.get('items'))} items, but it has {item_count}"
    # A checksum is checked in every version, since the version number itself may be corrupt.
    elif (version >= _FIRST_VERSION_WITH_CHECKSUM or "sha256" in end) and end.get("sha256") != checksum:
        problem = "content does not match its checksum"
    else:
        return
    raise InvalidRequestError(
        f"The dump's {problem}, so it is corrupt or was edited, and was not restored. "
        "If you edited it on purpose, pass allow_edits=True, or --allow-edits to feltdb restore."
    )


class _ItemReader:
    """Parses the lines of a dump. As a context manager, it adds the current line number to an error."""

    def __init__(self, lines: AsyncIterable[str]) -> None:
        self._lines = aiter(lines)
        self._buffered_lines: list[str] = []
        self._line_number = 0
        self._checksum = hashlib.sha256()

    async def read_item(self) -> dump_format.Item:
        line = await self._read_line()
        if line is None:
            raise InvalidRequestError(
                f"The dump is cut short: it ends at line {self._line_number:,}, with no end item."
            )
        with self:
            item = dict(**from_json(line))
            if item.get("type") != "end":
                # A transfer between platforms may have added a carriage return, which changes no data.
                self._checksum.update(line.removesuffix("\r").encode() + b"\n")
            return item

    def get_checksum(self) -> str:
        """Return the checksum of the lines so far, without the end item."""
        return self._checksum.hexdigest()

    async def require_end(self) -> None:
        if await self._read_line() is not None:
            raise InvalidRequestError(f"Line {self._line_number:,} of the dump comes after its end item.")

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, InvalidRequestError | JournalCorruptionError):
            raise InvalidRequestError(f"Line {self._line_number:,} of the dump: {error}") from None
        if isinstance(error, LookupError | TypeError | ValueError | AttributeError | OverflowError):
            raise InvalidRequestError(f"Line {self._line_number:,} of the dump is malformed: {error!r}.") from None

    async def _read_line(self) -> str | None:
        while True:
            if not self._buffered_lines:
                chunk = await anext(self._lines, None)
                if chunk is None:
                    return None
                self._buffered_lines = chunk.removesuffix("\n").split("\n")[::-1]
            self._line_number += 1
            if (line := self._buffered_lines.pop()).strip():
                return line
