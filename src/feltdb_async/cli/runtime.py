"""What all commands share: the event loop, error reporting, output escaping, opening a target and progress bars."""

import asyncio
import functools
import json
import os
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Final

import click

from feltdb_async.api.awaitable_context import AwaitableContext
from feltdb_async.api.database import Database
from feltdb_async.api.open import open_db
from feltdb_async.api.targets import resolve_backend
from feltdb_async.backends.base import Access
from feltdb_async.errors import FeltDBError

TOKEN_META_KEY: Final = "feltdb.token"

_EXIT_CLOSED_PIPE: Final = 141
_EXIT_INTERRUPTED: Final = 130


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, which include terminal control sequences and bidirectional overrides."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escape_json_controls(text: str) -> str:
    """Return equivalent JSON or JSON Lines without non-printable characters. JSON allows C1 and bidi controls."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)


def is_http_url(target: str) -> bool:
    return target.strip().lower().startswith(("http://", "https://"))


def run_as_async_command(command: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            asyncio.run(command(**arguments))
            sys.stdout.flush()
        except FeltDBError as error:
            sys.exit(escape_control_characters(f"{error.code}: {error}"))
        except BrokenPipeError:
            # Python flushes stdout at exit, which would raise again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(_EXIT_CLOSED_PIPE)
        except OSError as error:
            sys.exit(escape_control_characters(f"FILE_ERROR: {error}"))
        except KeyboardInterrupt:
            sys.exit(_EXIT_INTERRUPTED)

    return run


def open_target(target: str, *, create: bool = False, read_only: bool = False) -> AwaitableContext[Database]:
    """Open `target`. Only a command that adds data passes `create`, and one that only reads passes `read_only`."""
    return AwaitableContext(_open_database(target, {"create": create, "read_only": read_only}), "open_target")


async def _open_database(target: str, options: dict[str, Any]) -> Database:
    if is_http_url(target):
        context = click.get_current_context(silent=True)
        token = context and context.meta.get(TOKEN_META_KEY)
        return await (open_db(target, token=token, **options) if token else open_db(target, **options))
    backend = resolve_backend(target)
    # Prefer shared access, so that an application with shared access can run or start concurrently.
    access: Access | None = "shared" if "shared" in backend.access_modes else None
    return await open_db(backend, access=access, **options)


@contextmanager
def show_progress(
    description: str, total: int | None = None, *, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar. The bar is shown only if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich import progress as rich_progress
    from rich.console import Console

    count_column = rich_progress.DownloadColumn() if in_bytes else rich_progress.MofNCompleteColumn()
    columns = (
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        count_column,
        rich_progress.TimeElapsedColumn(),
    )
    with rich_progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield functools.partial(bar.advance, bar.add_task(escape_control_characters(description), total=total))
