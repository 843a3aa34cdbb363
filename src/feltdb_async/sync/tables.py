"""The settings of a synced table, which the client and the server share."""

import json
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from feltdb_async.core.arguments import collect_items
from feltdb_async.core.encoding.identifiers import check_collection_name, encode_name
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_ARGUMENT_ITEMS


@dataclass(frozen=True, slots=True)
class Table:
    """A collection that syncs. A record is a row, its id the primary key, and its top-level fields the columns."""

    name: str
    _: KW_ONLY
    bucket: str | None = None
    """The column by whose value a client selects its rows. It does not grant access."""
    key: tuple[str, ...] = ("id",)
    """The columns that make up the id. A row may omit them. If present, they must match the id."""
    pull_only: bool = False
    """Whether clients are forbidden to write."""
    soft_delete: str | None = None
    """The column that marks a row as deleted. Clients hide such rows, and cannot delete rows."""
    conflict: Literal["arrival", "hlc"] = "arrival"
    """Which write to a column wins: the last to arrive, or the last to be made, by a hybrid logical clock."""
    journal: bool = False
    """Whether to report overwritten values to clients."""
    attachments: tuple[str, ...] = ()
    """The columns that hold the hash of a `Content` blob."""
    min_schema_version: int = 1
    """The lowest `schema_version` of a client that the server accepts."""

    def __post_init__(self) -> None:
        check_collection_name(self.name)
        for name in ("key", "attachments"):
            columns = getattr(self, name)
            object.__setattr__(self, name, (columns,) if isinstance(columns, str) else tuple(columns))
        for column in (*self.key, *self.attachments, *filter(None, (self.bucket, self.soft_delete))):
            encode_name(column, "column name")
        if self.conflict not in ("arrival", "hlc"):
            raise InvalidRequestError(f'conflict must be "arrival" or "hlc", not {truncate_repr(self.conflict)}.')
        if not self.key:
            raise InvalidRequestError(f"key must have at least one column in the table {truncate_repr(self.name)}.")

    def id_of(self, *parts: Any) -> str:
        """Return the id of the row whose key columns have the values `parts`."""
        texts = [str(part) for part in parts]
        return texts[0] if len(texts) == 1 else json.dumps(texts, ensure_ascii=False)

    def key_parts(self, id: str) -> list[str] | None:
        """Return the key column values in `id` as strings, or None if `id` is not a canonical id of this table."""
        if len(self.key) == 1:
            return [id]
        try:
            parts = json.loads(id)
        except ValueError, RecursionError:
            return None
        return parts if type(parts) is list and len(parts) == len(self.key) and self.id_of(*parts) == id else None


def contradicts_key(table: Table, id: str, columns: Value) -> bool:
    """Return whether `id` is invalid for `table`, or differs from a key column in `columns`."""
    if table.key == ("id",) and "id" not in columns:
        return False
    parts = table.key_parts(id)
    return parts is None or any(
        column in columns and str(columns[column]) != part for column, part in zip(table.key, parts, strict=True)
    )


def index_by_name(tables: Iterable[Table]) -> dict[str, Table]:
    table_list = collect_items(tables, "tables", MAX_ARGUMENT_ITEMS)
    by_name = {table.name: table for table in table_list if isinstance(table, Table)}
    if not by_name or len(by_name) != len(table_list):
        raise InvalidRequestError(
            f"tables must be a list of Table objects with different names, not {truncate_repr(tables)}."
        )
    return by_name
