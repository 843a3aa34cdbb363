"""Commands that describe and maintain a store."""

import click

from feltdb_async.api.database import FULL_SCAN_MAX_AGE_SECONDS
from feltdb_async.cli.indexes import format_index_row
from feltdb_async.cli.output import is_table_output, json_option, print_rows, select_attributes
from feltdb_async.cli.runtime import open_target, run_as_async_command, show_progress

_VERIFICATION_KEYS = "revision", "records", "index_entries", "logged_commits", "receipts"


@click.command()
@click.argument("target")
@json_option
@run_as_async_command
async def info(target: str, as_json: bool) -> None:
    """Describe a store and its collections.

    \b
        feltdb info ./data
        feltdb info sqlite:///app.db --json
    """
    async with open_target(target, read_only=True) as db, db.snapshot(max_age=FULL_SCAN_MAX_AGE_SECONDS) as snapshot:
        collections = []
        for name in await db.collections():
            records = snapshot.collection(name)
            indexes = [format_index_row(index) for index in await records.indexes()]
            collections.append({"name": name, "records": await records.count(), "indexes": indexes})
        deployment, capabilities = db.deployment.as_dict(), db.capabilities().as_dict()
        state = {"revision": snapshot.revision, "bytes": await db.size()}
    if is_table_output(as_json):
        enabled = ", ".join(name for name, flag in capabilities.items() if flag is True)
        properties = deployment | state | {"capabilities": enabled}
        print_rows(({"store": name, "": value} for name, value in properties.items()), as_json)
        print_rows(collections, as_json)
    else:
        print_rows(
            [{"deployment": deployment, "capabilities": capabilities, **state, "collections": collections}], as_json
        )


@click.command()
@click.argument("target")
@json_option
@run_as_async_command
async def verify(target: str, as_json: bool) -> None:
    """Check the checksums, the indexes and the log.

    \b
        feltdb verify ./data
    """
    with show_progress("Verifying"):
        async with open_target(target, read_only=True) as db:
            verification = await db.verify()
    print_rows([{"sound": True, **select_attributes(verification, _VERIFICATION_KEYS)}], as_json)


@click.command()
@click.argument("target")
@json_option
@run_as_async_command
async def compact(target: str, as_json: bool) -> None:
    """Delete expired data, and release unused disk space.

    \b
        feltdb compact ./data
    """
    with show_progress("Compacting"):
        async with open_target(target) as db:
            before = await db.size()
            await db.compact()
            after = await db.size()
    print_rows([{"bytes_before": before, "bytes_after": after}], as_json)


@click.command("reset-time")
@click.argument("target")
@json_option
@run_as_async_command
async def reset_time(target: str, as_json: bool) -> None:
    """Set store time back to the clock, if it is ahead.

    Correct the clock first. Every ttl, lease and job delay keeps its remaining duration.

    \b
        feltdb reset-time ./data
    """
    with show_progress("Resetting store time"):
        async with open_target(target) as db:
            shift = await db.reset_time()
            now = await db.now()
    print_rows([{"seconds_set_back": shift.total_seconds(), "now": now}], as_json)


@click.command()
@click.argument("target")
@click.argument("destination")
@json_option
@run_as_async_command
async def backup(target: str, destination: str, as_json: bool) -> None:
    """Copy a store into a new one, without blocking commits.

    A path as DESTINATION gives a SQLiteWAL file if the store is one, and otherwise a File directory.

    \b
        feltdb backup ./data ./backups/monday
    """
    with show_progress("Backing up"):
        async with open_target(target, read_only=True) as db:
            revision = await db.backup(destination)
    print_rows([{"revision": revision}], as_json)
