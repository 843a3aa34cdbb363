"""The `feltdb` command: a thin layer over the library. Its modules need the `cli` extra."""

import sys

from feltdb_async.errors import FeltDBError
from feltdb_async.extras import require_extra


def main() -> None:
    try:
        with require_extra("cli", "The feltdb command"):
            import rich  # noqa: F401  Fail now: the commands import it lazily, possibly after a write.

            from feltdb_async.cli.commands import feltdb
    except FeltDBError as error:
        sys.exit(f"{error.code}: {error}")
    feltdb()
