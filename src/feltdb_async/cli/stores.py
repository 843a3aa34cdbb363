"""The commands that move a whole store: dump, restore, copy and salvage."""

import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing
from typing import Any, Final

import aiofiles
import anyio
import click

from feltdb_async.api.dump import dump, restore
from feltdb_async.api.salvage import Loss, salvage
from feltdb_async.api.targets import resolve_backend
from feltdb_async.cli.runtime import (
    escape_control_characters,
    escape_json_controls,
    open_target,
    run_as_async_command,
    show_progress,
)
from feltdb_async.errors import InvalidRequestError

_READ_BYTES: Final = 256 * 1024


@click.command("dump")
@click.argument("target")
@click.argument("file", default="-")
@run_as_async_command
async def dump_command(target: str, file: str) -> None:
    """Write a whole store to a new FILE, or to standard output.

    \b
    Examples:
      feltdb dump ./shop shop.dump
      feltdb dump ./shop | gzip > shop.dump.gz
    """
    async with open_target(target, read_only=True) as db, aclosing(dump(db)) as chunks:
        if file == "-" and sys.stdout.isatty():
            async for chunk in chunks:
                sys.stdout.write(escape_json_controls(chunk))
        elif file == "-":
            await _write_chunks(chunks, aiofiles.stdout_bytes)
        else:
            await _write_new_file(chunks, file)


async def _write_new_file(chunks: AsyncIterator[str], file: str) -> None:
    try:
        output = await aiofiles.open(file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600))
    except FileExistsError:
        raise InvalidRequestError(f"{file} exists. Name a new file; nothing was changed.") from None
    try:
        async with AsyncExitStack() as exit_stack:
            exit_stack.push_async_callback(output.close)
            await _write_chunks(chunks, output)
            await anyio.to_thread.run_sync(os.fsync, output.fileno())
    except BaseException:
        os.unlink(file)
        raise


async def _write_chunks(chunks: AsyncIterator[str], output: Any) -> None:
    with show_progress("Dumping", in_bytes=True) as advance:
        async for chunk in chunks:
            data = chunk.encode()
            await output.write(data)
            advance(len(data))
    await output.flush()


@click.command("restore")
@click.argument("target")
@click.argument("file", default="-")
@click.option("--allow-edits", is_flag=True, help="Accept a dump that was edited, whose checksum no longer matches.")
@run_as_async_command
async def restore_command(target: str, file: str, allow_edits: bool) -> None:
    """Create a store from the dump in FILE, or on standard input.

    \b
    Examples:
      feltdb restore sqlite:///shop.db shop.dump
      gunzip < shop.dump.gz | feltdb restore ./shop
    """
    async with AsyncExitStack() as exit_stack:
        source = (
            aiofiles.stdin_bytes if file == "-" else await exit_stack.enter_async_context(aiofiles.open(file, "rb"))
        )
        with show_progress("Restoring", os.fstat(source.fileno()).st_size or None, in_bytes=True) as advance:
            verified = await restore(target, _read_lines(source, advance), allow_edits=allow_edits)
    click.echo(f"Restored {verified.records:,} records at revision {verified.revision}.")


async def _read_lines(source: Any, advance: Callable[[int], None]) -> AsyncIterator[str]:
    line_number = 0
    while lines := await source.readlines(_READ_BYTES):
        advance(sum(map(len, lines)))
        for line in lines:
            line_number += 1
            try:
                yield line.decode("utf-8-sig")
            except UnicodeDecodeError:
                raise InvalidRequestError(
                    f"Line {line_number:,} of the dump is not UTF-8. The dump is corrupt, truncated or compressed."
                ) from None


@click.command("copy")
@click.argument("source")
@click.argument("target")
@run_as_async_command
async def copy_command(source: str, target: str) -> None:
    """Copy a whole store into a new one, on any backend.

    \b
    Example:
      feltdb copy ./shop sqlite:///shop.db
    """
    backend = resolve_backend(target)
    async with open_target(source, read_only=True) as db:
        with show_progress("Copying"):
            revision = await db.backup(backend)
    click.echo(escape_control_characters(f"Copied revision {revision} to {backend.location}."))


@click.command("salvage")
@click.argument("source")
@click.argument("target")
@run_as_async_command
async def salvage_command(source: str, target: str) -> None:
    """Copy the readable data of a corrupt File store into a new store.

    It reports what was lost. SOURCE is never modified.

    \b
    Example:
      feltdb salvage ./shop ./shop-salvaged
    """
    with show_progress("Salvaging"):
        report = await salvage(source, target)
    lines = [f"Salvaged {report.verified.records:,} records from {report.journal}."]
    lines += [f"Lost {_format_byte_range(loss)}: {_describe_lost_data(loss)}." for loss in report.losses] or [
        "No frame was found to be lost."
    ]
    if report.rules_lost:
        lines.append("Indexes, the contract or the retention may be missing or out of date. Set them again.")
    lines += [
        f"Moved {entry.collection}/{entry.id} to {'/'.join(entry.moved_to)}, because {entry.reason}."
        for entry in report.set_aside
    ]
    lines.append(f"The revision and every version are now {report.verified.revision}, and the feed starts there.")
    click.echo("\n".join(map(escape_control_characters, lines)))


def _format_byte_range(loss: Loss) -> str:
    return f"bytes {loss.start} to {loss.stop}" if loss.start < loss.stop else f"the data at byte {loss.start}"


def _describe_lost_data(loss: Loss) -> str:
    if loss.first_revision is None:
        return "compacted data of any age"
    if loss.last_revision is None:
        return f"any revisions from {loss.first_revision} on"
    if loss.last_revision < loss.first_revision:
        return f"no commit, but constraints, idempotency records or maintenance after revision {loss.last_revision}"
    return f"revisions {loss.first_revision} to {loss.last_revision}"
