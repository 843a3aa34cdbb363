"""`feltdb index`."""

import click

from feltdb_async.cli.fields import parse_sort_field
from feltdb_async.cli.output import Row, json_option, print_rows
from feltdb_async.cli.runtime import open_target, run_as_async_command, show_progress
from feltdb_async.core.encoding.field_paths import Descending
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.query.query import Index
from feltdb_async.errors import NotFoundError


def format_index_row(index: Index) -> Row:
    fields = [{"descending": field.field} if isinstance(field, Descending) else field for field in index.fields]
    return {"fields": fields, "unique": index.unique}


@click.group()
def index() -> None:
    """List, create and drop indexes.

    \b
        feltdb index create ./data users email --unique
    """


@index.command("list")
@click.argument("target")
@click.argument("collection")
@json_option
@run_as_async_command
async def list_indexes(target: str, collection: str, as_json: bool) -> None:
    """Print a collection's indexes.

    \b
        feltdb index list ./data users
    """
    async with open_target(target, read_only=True) as db:
        print_rows(map(format_index_row, await db.collection(collection).indexes()), as_json)


@index.command()
@click.argument("target")
@click.argument("collection")
@click.argument("fields", nargs=-1, required=True)
@click.option("--unique", is_flag=True, help="Reject two records with the same values in these fields.")
@json_option
@run_as_async_command
async def create(target: str, collection: str, fields: tuple[str, ...], unique: bool, as_json: bool) -> None:
    """Build an index, unless it exists.

    The prefix - makes a field descending. Put -- before such a field, so that it is not parsed as an option.

    \b
        feltdb index create ./data users email --unique
        feltdb index create ./data users -- country -age
    """
    async with open_target(target) as db:
        with show_progress("Indexing"):
            built = await db.collection(collection).create_index(*map(parse_sort_field, fields), unique=unique)
    print_rows([format_index_row(built)], as_json)


@index.command()
@click.argument("target")
@click.argument("collection")
@click.argument("fields", nargs=-1, required=True)
@json_option
@run_as_async_command
async def drop(target: str, collection: str, fields: tuple[str, ...], as_json: bool) -> None:
    """Drop the index over exactly these fields.

    \b
        feltdb index drop ./data users email
    """
    async with open_target(target) as db:
        if not await db.collection(collection).drop_index(*map(parse_sort_field, fields)):
            raise NotFoundError(
                f"{truncate_repr(collection)} has no index on exactly {truncate_repr(fields)}. See `feltdb index list`."
            )
    print_rows([{"fields": fields, "dropped": True}], as_json)
