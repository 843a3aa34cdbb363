"""`feltdb serve` and `feltdb keys`."""

import gc
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable

import click

from feltdb_async.api.database import Database
from feltdb_async.cli.output import json_option, print_rows, select_attributes, write_line
from feltdb_async.cli.runtime import escape_control_characters, is_http_url, open_target, run_as_async_command
from feltdb_async.errors import InvalidRequestError, NotFoundError
from feltdb_async.extras import require_extra
from feltdb_async.http.server.keys import Keys
from feltdb_async.http.server.scopes import Scopes
from feltdb_async.sync import SyncServer

_KEY_COLUMNS = "id", "principal", "scopes", "created_at"
_EXISTING_FILE = click.Path(exists=True, dir_okay=False)


@click.command()
@click.argument("target")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=7700, show_default=True, help="0 picks a free port.")
@click.option("--tls-cert", type=_EXISTING_FILE, help="A PEM certificate chain, to serve HTTPS.")
@click.option("--tls-key", type=_EXISTING_FILE, help="Its private key, if that is in another file.")
@click.option("--access-log", is_flag=True, help="Log each request. Paths hold record ids.")
@click.option("--sync", metavar="MODULE:FACTORY", help="An async function from the database to a SyncServer.")
@run_as_async_command
async def serve(
    target: str, host: str, port: int, tls_cert: str | None, tls_key: str | None, access_log: bool, sync: str | None
) -> None:
    """Serve a store over HTTP until SIGTERM or Ctrl-C.

    \b
        feltdb keys create ./data --principal me --scope admin
        feltdb serve ./data
    """
    with require_extra("server", "The server"):
        from feltdb_async.http.server.runner import HttpServer
    if is_http_url(target):
        raise InvalidRequestError(
            "TARGET must be the store to serve, not an HTTP URL. Set the address with --host and --port."
        )
    if tls_key and not tls_cert:
        raise InvalidRequestError("--tls-key needs --tls-cert.")
    factory = None if sync is None else _load_sync_factory(sync)
    async with open_target(target) as db:
        server = HttpServer(
            db, tls_cert, tls_key, access_log, await _create_sync_server(factory, db) if factory else None
        )
        has_keys = bool(await Keys(db).list())
        with server.listen(host, port) as url:
            click.echo(escape_control_characters(f"Serving at {url}"), err=True)
            if not has_keys:
                click.echo(
                    "This store has no key, so every request is rejected. "
                    "Create one: feltdb keys create TARGET --principal NAME --scope admin",
                    err=True,
                )
            # Otherwise each full garbage collection traverses all imported modules, a pause of 20 ms.
            gc.freeze()
            await server.run_until_stopped()


def _load_sync_factory(name: str) -> Callable[[Database], object]:
    sys.path.insert(0, os.getcwd())  # As `python -m` does.
    try:
        factory: object = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidRequestError(f"--sync takes MODULE:FACTORY, and could not load {name!r}: {error}.") from error
    if not callable(factory):
        raise InvalidRequestError(f"--sync takes MODULE:FACTORY, an async function, but {name!r} is not callable.")
    return factory


async def _create_sync_server(factory: Callable[[Database], object], db: Database) -> SyncServer:
    result = factory(db)
    if not isinstance(server := await result if inspect.isawaitable(result) else result, SyncServer):
        raise InvalidRequestError("The factory of --sync must return `await SyncServer.open(db, ...)`.")
    return server


@click.group()
def keys() -> None:
    """Create, list and revoke a served store's keys.

    TARGET is the store, or its running server's URL with an admin key's token.

    \b
        feltdb keys list ./data
    """


@keys.command()
@click.argument("target")
@click.option("--principal", required=True, help="The key's owner, which each of its commits records.")
@click.option("--scope", "scopes", multiple=True, required=True, help="Such as admin or write:orders. Repeat for more.")
@run_as_async_command
async def create(target: str, principal: str, scopes: tuple[str, ...]) -> None:
    """Create a key, and the store if it is missing. The token is printed only this once.

    \b
        feltdb keys create ./data --principal shop --scope write:orders --scope read:prices
    """
    Scopes(scopes)  # A mistyped scope must not create a store.
    async with open_target(target, create=True) as db:
        write_line(await Keys(db).create(principal, scopes))


@keys.command("list")
@click.argument("target")
@json_option
@run_as_async_command
async def list_keys(target: str, as_json: bool) -> None:
    """Print the active keys, without their tokens.

    \b
        feltdb keys list ./data
    """
    async with open_target(target, read_only=True) as db:
        print_rows([select_attributes(key, _KEY_COLUMNS) for key in await Keys(db).list()], as_json)


@keys.command()
@click.argument("target")
@click.argument("id")
@json_option
@run_as_async_command
async def revoke(target: str, id: str, as_json: bool) -> None:
    """Revoke a key immediately, by the id that `keys list` shows.

    \b
        feltdb keys revoke ./data KEY_ID
    """
    async with open_target(target) as db:
        if not await Keys(db).revoke(id):
            # The id is left out, since it may be a token given by mistake.
            raise NotFoundError("No key has that id. See `feltdb keys list`.")
    print_rows([{"id": id, "revoked": True}], as_json)
