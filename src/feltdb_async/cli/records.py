"""Commands that read, write and watch records."""

import sys
from typing import Any, Literal

import click

from feltdb_async.api.collection_codec import OMITTED
from feltdb_async.api.database import FULL_SCAN_MAX_AGE_SECONDS
from feltdb_async.cli.fields import parse_field, parse_sort_field
from feltdb_async.cli.indexes import format_index_row
from feltdb_async.cli.output import (
    format_cell,
    format_json_line,
    is_table_output,
    json_option,
    open_row_printer,
    print_rows,
    select_attributes,
    write_line,
)
from feltdb_async.cli.runtime import open_target, run_as_async_command
from feltdb_async.core.encoding.json_codec import from_json
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.transaction.write_set import make_not_found_error
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_PAGE_RECORDS

_RECORD_KEYS = "id", "version", "value", "expires_at"
_COMMIT_KEYS = "revision", "at", "transaction_id", "principal"
_CHANGE_KEYS = "collection", "id", "op", "version", "before", "after"

_if_version_option = click.option("--if-version", type=int, help="Fail unless the record is at this version.")


@click.command()
@click.argument("target")
@click.argument("collection")
@click.argument("id")
@json_option
@run_as_async_command
async def get(target: str, collection: str, id: str, as_json: bool) -> None:
    """Print one record.

    \b
        feltdb get ./data users ada
    """
    async with open_target(target, read_only=True) as db:
        record = await db.collection(collection).get(id)
    if record is None:
        raise make_not_found_error(collection, id)
    print_rows([select_attributes(record, _RECORD_KEYS)], as_json)


@click.command()
@click.argument("target")
@click.argument("collection")
@click.argument("id")
@click.argument("value")
@_if_version_option
@click.option("--ttl", type=float, metavar="SECONDS", help="Expire the record after this many seconds.")
@json_option
@run_as_async_command
async def put(
    target: str, collection: str, id: str, value: str, if_version: int | None, ttl: float | None, as_json: bool
) -> None:
    """Create or replace a record.

    VALUE is a JSON object, or - to read one from standard input. A missing store is created.

    \b
        feltdb put ./data users ada '{"age": 36}'
        feltdb put ./data users ada - --if-version 1 < ada.json
    """
    fields = from_json(_read_standard_input() if value == "-" else value)
    if not isinstance(fields, dict):
        raise InvalidRequestError(f'VALUE must be a JSON object, such as {{"age": 36}}, not {truncate_repr(fields)}.')
    async with open_target(target, create=if_version is None) as db:
        record = await db.collection(collection).put(
            id, fields, expected_version=_omit_if_none(if_version), ttl=_omit_if_none(ttl)
        )
    print_rows([select_attributes(record, _RECORD_KEYS)], as_json)


@click.command()
@click.argument("target")
@click.argument("collection")
@click.argument("id")
@_if_version_option
@click.option("--missing-ok", is_flag=True, help="Succeed also if there is no such record.")
@json_option
@run_as_async_command
async def delete(
    target: str, collection: str, id: str, if_version: int | None, missing_ok: bool, as_json: bool
) -> None:
    """Delete a record.

    \b
        feltdb delete ./data users ada --if-version 2
    """
    async with open_target(target) as db:
        deleted = await db.collection(collection).delete(id, missing_ok, expected_version=_omit_if_none(if_version))
    print_rows([{"id": id, "deleted": deleted}], as_json)


@click.command()
@click.argument("target")
@click.argument("collection")
@click.option(
    "-w",
    "--where",
    nargs=3,
    multiple=True,
    metavar="FIELD OP VALUE",
    help="A condition; repeat it for more. VALUE is JSON, or else plain text.",
)
@click.option("--order-by", multiple=True, metavar="FIELD", help="Sort by this field; -FIELD is descending.")
@click.option("--limit", type=click.IntRange(1, MAX_PAGE_RECORDS), help="Print at most this many records.")
@click.option("--count", is_flag=True, help="Print only how many records match.")
@click.option("--plan", is_flag=True, help="Print only the plan of the first page: index and entries examined.")
@json_option
@run_as_async_command
async def query(
    target: str,
    collection: str,
    where: tuple[tuple[str, str, str], ...],
    order_by: tuple[str, ...],
    limit: int | None,
    count: bool,
    plan: bool,
    as_json: bool,
) -> None:
    """Print the matching records, from one snapshot.

    \b
        feltdb query ./data users -w country == DE -w age '>=' 18
        feltdb query ./data users --order-by -age --limit 10 --plan
    """
    if count and (plan or limit):
        raise InvalidRequestError("--count counts every match, so it takes neither --plan nor --limit.")
    conditions: list[Any] = [(parse_field(field), operator, _parse_operand(text)) for field, operator, text in where]
    order = [*map(parse_sort_field, order_by)] or None
    async with open_target(target, read_only=True) as db, db.snapshot(max_age=FULL_SCAN_MAX_AGE_SECONDS) as snapshot:
        records = snapshot.collection(collection)
        with open_row_printer(as_json) as printer:
            if count:
                printer.add({"count": await records.count(conditions)})
            elif plan:
                page = await records.query(conditions, order_by=order, limit=limit or MAX_PAGE_RECORDS)
                index = page.plan.index and format_index_row(page.plan.index)
                printer.add({"index": index, "examined": page.plan.examined, "returned": len(page.records)})
            else:
                row_count = 0
                async for record in records.iterate(conditions, order_by=order):
                    printer.add(select_attributes(record, _RECORD_KEYS))
                    row_count += 1
                    if row_count == limit:
                        break


@click.command()
@click.argument("target")
@click.argument("collections", nargs=-1)
@click.option("--since", type=click.IntRange(0), metavar="REVISION", help="Start after this revision. Default: now.")
@json_option
@run_as_async_command
async def watch(target: str, collections: tuple[str, ...], since: int | None, as_json: bool) -> None:
    """Print each commit as it happens, until Ctrl-C.

    \b
        feltdb watch ./data
        feltdb watch ./data users orders --since 120
    """
    start: int | Literal["now"] = "now" if since is None else since
    async with open_target(target, read_only=True) as db, db.watch(start, collections or None) as feed:
        async for commit in feed:
            if is_table_output(as_json):
                for change in commit.changes:
                    record = f"{format_cell(change.collection)}  {format_cell(change.id)}  v{change.version}"
                    write_line(f"{commit.revision:>8}  {format_cell(commit.at)}  {change.op:<6}  {record}")
            else:
                changes = [select_attributes(change, _CHANGE_KEYS) for change in commit.changes]
                write_line(format_json_line(select_attributes(commit, _COMMIT_KEYS) | {"changes": changes}))
            sys.stdout.flush()


def _omit_if_none(option: float | None) -> Any:
    return OMITTED if option is None else option


def _read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidRequestError("Standard input is not UTF-8. Convert it first.") from None


def _parse_operand(text: str) -> Any:
    try:
        return from_json(text)
    except InvalidRequestError:
        # Mistyped JSON must be an error, not a string that matches nothing.
        if text.lstrip().startswith(("[", "{", '"')):
            raise
        return text
