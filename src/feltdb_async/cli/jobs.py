"""`feltdb jobs`."""

import click

from feltdb_async.api.database import Database
from feltdb_async.cli.output import is_table_output, json_option, open_row_printer, print_rows, select_attributes
from feltdb_async.cli.runtime import open_target, run_as_async_command
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import NotFoundError
from feltdb_async.work.jobs import STATES, JobState
from feltdb_async.work.queue import Queue, queue_names

_JSON_KEYS = (
    "id",
    "state",
    "payload",
    "priority",
    "attempt",
    "max_attempts",
    "at",
    "checkpoint",
    "result",
    "error",
    "payload_error",
)
_TABLE_COLUMNS = "id", "state", "attempt", "at", "payload", "error"


@click.group()
def jobs() -> None:
    """Count, list and retry the jobs in queues.

    \b
        feltdb jobs list ./data mail --state dead
    """


@jobs.command()
@click.argument("target")
@json_option
@run_as_async_command
async def counts(target: str, as_json: bool) -> None:
    """Print how many jobs each queue has in each state.

    \b
        feltdb jobs counts ./data
    """
    async with open_target(target, read_only=True) as db:
        with open_row_printer(as_json) as printer:
            for name in await queue_names(db):
                by_state = await Queue(db, name).counts()
                printer.add({"queue": name} | {str(state): count for state, count in by_state.items()})


@jobs.command("list")
@click.argument("target")
@click.argument("queue")
@click.option("--state", "states", type=click.Choice(STATES), multiple=True, help="Only jobs in this state.")
@json_option
@run_as_async_command
async def list_jobs(target: str, queue: str, states: tuple[JobState, ...], as_json: bool) -> None:
    """Print a queue's jobs.

    \b
        feltdb jobs list ./data mail --state dead
    """
    async with open_target(target, read_only=True) as db:
        await _require_queue(db, queue)
        with open_row_printer(as_json) as printer:
            for state in dict.fromkeys(states or STATES):
                async for job in Queue(db, queue).iterate(state):
                    printer.add(select_attributes(job, _TABLE_COLUMNS if is_table_output(as_json) else _JSON_KEYS))


@jobs.command()
@click.argument("target")
@click.argument("queue")
@click.argument("id")
@json_option
@run_as_async_command
async def retry(target: str, queue: str, id: str, as_json: bool) -> None:
    """Requeue a dead or cancelled job, and reset its attempt count.

    \b
        feltdb jobs retry ./data mail JOB_ID
    """
    async with open_target(target) as db:
        if not await Queue(db, queue).retry(id):
            raise NotFoundError(
                f"{truncate_repr(queue)} has no dead or cancelled job {truncate_repr(id)}. See `feltdb jobs list`."
            )
    print_rows([{"id": id, "retried": True}], as_json)


async def _require_queue(db: Database, name: str) -> None:
    """Raise `NotFoundError` unless the queue has a job, so that a mistyped name is reported."""
    if name not in await queue_names(db):
        raise NotFoundError(f"No queue named {truncate_repr(name)} holds a job. See `feltdb jobs counts`.")
