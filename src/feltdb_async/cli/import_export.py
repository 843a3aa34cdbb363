"""The commands that import and export one collection as JSON."""

import os
import secrets
import shutil
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext
from pathlib import Path
from typing import Final

import aiofiles
import click
from aiofiles.threadpool.text import AsyncTextIOWrapper

from feltdb_async.api.import_export import export_records, import_records
from feltdb_async.cli.runtime import escape_json_controls, open_target, run_as_async_command, show_progress
from feltdb_async.core.encoding.identifiers import check_collection_name
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import InvalidRequestError, NotFoundError

_CHUNK_CHARACTERS: Final = 64 * 1024


@click.command("import")
@click.argument("target")
@click.argument("collection")
@click.argument("file")
@click.option("--id", "id_field", metavar="FIELD", help="The field that holds each record's id.")
@click.option("--encoding", default="utf-8", show_default=True, help="The encoding of FILE.")
@run_as_async_command
async def import_command(target: str, collection: str, file: str, id_field: str | None, encoding: str) -> None:
    """Put the objects of FILE into a collection.

    FILE is JSON Lines or a JSON array, and - is standard input. A record with the same id is replaced.
    Without --id, an exported record keeps its id, and any other gets a digest of its content.

    \b
    Examples:
      feltdb import ./data cities cities.jsonl --id geonameid
      feltdb export ./old cities | feltdb import ./new cities -
    """
    check_collection_name(collection)
    try:
        "".encode(encoding)
    except LookupError, UnicodeError:
        raise InvalidRequestError(
            f"--encoding {truncate_repr(encoding)} is not a text encoding. Try utf-8, utf-16 or cp1252."
        ) from None
    is_piped = file == "-"
    # Bytes that do not decode pass as surrogates, so that the error can name their line.
    open_source = aiofiles.open(
        0 if is_piped else file, encoding=encoding, errors="surrogateescape", closefd=not is_piped
    )
    async with open_source as source, open_target(target, create=True) as db:
        with show_progress("Importing", os.fstat(source.fileno()).st_size or None, in_bytes=True) as advance:
            result = await import_records(db, collection, _read_chunks(source, encoding, advance), id_field=id_field)
    click.echo(f"Imported: {result}.")


async def _read_chunks(source: AsyncTextIOWrapper, encoding: str, advance: Callable[[int], None]) -> AsyncIterator[str]:
    while chunk := await source.read(_CHUNK_CHARACTERS):
        advance(len(chunk.encode(encoding, "replace")))
        yield chunk


@click.command("export")
@click.argument("target")
@click.argument("collection")
@click.argument("file", default="-")
@click.option("--array", is_flag=True, help="Write one JSON array instead of JSON Lines.")
@run_as_async_command
async def export_command(target: str, collection: str, file: str, array: bool) -> None:
    """Write a collection's records, with their ids, as JSON.

    They go to standard output, or to FILE, which is replaced only once all are written.

    \b
    Examples:
      feltdb export ./data cities cities.jsonl
      feltdb export sqlite:///app.db cities --array > cities.json
    """
    async with open_target(target, read_only=True) as db:
        if not (await db.collection(collection).query(limit=1)).records:
            raise NotFoundError(
                f"The collection {truncate_repr(collection)} has no records. "
                f"The non-empty collections are: {truncate_repr(await db.collections())}."
            )
        async with _open_output(file) as output, aclosing(export_records(db, collection, array=array)) as chunks:
            on_terminal = await output.isatty()
            with (
                nullcontext(lambda amount: None)
                if on_terminal
                else show_progress("Exporting", in_bytes=True) as advance
            ):
                async for chunk in chunks:
                    await output.write(escape_json_controls(chunk) if on_terminal else chunk)
                    advance(len(chunk.encode()))


@asynccontextmanager
async def _open_output(file: str) -> AsyncIterator[AsyncTextIOWrapper]:
    is_piped = file == "-"
    if is_piped or (os.path.exists(file) and not os.path.isfile(file)):
        destination = sys.stdout.fileno() if is_piped else file
        async with aiofiles.open(destination, "w", encoding="utf-8", newline="\n", closefd=not is_piped) as output:
            yield output
        return
    path = Path(file).resolve()
    temporary_path = path.with_name(f"feltdb-{secrets.token_hex(8)}.partial")
    try:
        async with aiofiles.open(temporary_path, "x", encoding="utf-8", newline="\n") as output:
            if path.exists():
                shutil.copymode(path, temporary_path)
            yield output
            await output.flush()
            os.fsync(output.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
