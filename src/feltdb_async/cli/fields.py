"""Parsing of field paths and sort fields in command-line arguments."""

from typing import Any

from feltdb_async.core.encoding.field_paths import Descending, Field, SortField
from feltdb_async.core.encoding.json_codec import from_json


def parse_field(text: str) -> Field:
    """Return `text` as it is, or as a literal path if it is a JSON list of names, such as `["example.com"]`."""
    if not text.startswith('["'):
        return text
    names: Any = from_json(text)
    return tuple(names)


def parse_sort_field(text: str) -> SortField:
    return Descending(parse_field(text[1:])) if text.startswith("-") else parse_field(text)
