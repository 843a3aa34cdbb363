"""Output as tables or as JSON Lines. Both escape control characters, so stored text cannot control a terminal."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Final

import click

from feltdb_async.cli.runtime import escape_control_characters, escape_json_controls
from feltdb_async.core.encoding.json_codec import to_json

type Row = dict[str, Any]

# A table is buffered to compute its column widths, so a large result is printed as several tables.
_MAX_TABLE_ROWS: Final = 500

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON Lines, also on a terminal.")


def is_table_output(as_json: bool) -> bool:
    return not as_json and sys.stdout.isatty()


def format_json_line(item: Any) -> str:
    return escape_json_controls(to_json(item))


def select_attributes(item: object, names: Iterable[str]) -> Row:
    """Return the attributes `names` of `item`. Programs parse the output, so each command lists its keys explicitly."""
    return {name: getattr(item, name) for name in names}


def format_cell(item: Any) -> str:
    if item is None:
        return ""
    if isinstance(item, datetime):
        return item.isoformat(" ", "seconds")
    return escape_control_characters(item) if isinstance(item, str) else format_json_line(item)


def write_line(line: str) -> None:
    encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
    sys.stdout.buffer.write(f"{line}\n".encode(encoding, "backslashreplace"))


class RowPrinter:
    """Prints rows that all have the same keys."""

    def __init__(self, as_json: bool) -> None:
        self._as_table = is_table_output(as_json)
        self._buffered_rows: list[Row] = []
        self._row_count = 0

    def add(self, row: Row) -> None:
        self._row_count += 1
        if not self._as_table:
            write_line(format_json_line(row))
            return
        self._buffered_rows.append(row)
        if len(self._buffered_rows) == _MAX_TABLE_ROWS:
            self._print_table()

    def finish(self) -> None:
        if self._buffered_rows:
            self._print_table()
        elif self._as_table and not self._row_count:
            write_line("(none)")

    def _print_table(self) -> None:
        # Imported lazily, so that --help and piped output start faster.
        from rich import box
        from rich.console import Console
        from rich.table import Column, Table
        from rich.text import Text

        rows, self._buffered_rows = self._buffered_rows, []
        keys = [key for key in rows[0] if any(row[key] is not None for row in rows)]
        table = Table(*(Column(key, overflow="fold") for key in keys), box=box.SIMPLE_HEAD, show_edge=False)
        for row in rows:
            table.add_row(*(Text(format_cell(row[key])) for key in keys))
        console = Console()
        with console.capture() as capture:
            console.print(table)
        write_line(capture.get())


@contextmanager
def open_row_printer(as_json: bool) -> Iterator[RowPrinter]:
    rows = RowPrinter(as_json)
    yield rows
    rows.finish()


def print_rows(rows: Iterable[Row], as_json: bool) -> None:
    with open_row_printer(as_json) as printer:
        for row in rows:
            printer.add(row)
