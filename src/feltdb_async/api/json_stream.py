"""An incremental parser for the objects of JSON Lines or of one JSON array.

If decoding fails at the end of the buffer, the parser doubles the buffered text and retries, so the work is linear in
the length of an object.
"""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterable
from typing import Any, Final

from feltdb_async.core.encoding.json_codec import DECODER
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_VALUE_BYTES

# Enough for the largest value, with every character escaped.
_MAX_OBJECT_CHARACTERS: Final = 8 * MAX_VALUE_BYTES

# The decoder reports a truncated literal or escape at its start, at most this far from the end.
_LONGEST_TOKEN: Final = 16
_NOT_SPACE: Final = re.compile(r"[^ \t\r\n\ufeff]")
_UNDECODED: Final = re.compile(r"[\x00\ud800-\udfff]")
_WRONG_ENCODING: Final = "The text does not fit its encoding. Save the file as UTF-8, or name its encoding."


class JsonStream:
    def __init__(self, text: AsyncIterable[str]) -> None:
        self._chunks = aiter(text)
        self._text = ""
        self._offset = 0
        self.line_number = 1
        """The current line. After an error, the line on which the invalid object starts."""
        self.character_count = 0
        """The total length of the objects that have been parsed."""

    async def iter_objects(self) -> AsyncGenerator[tuple[int, dict[str, Any]]]:
        """Yield each object with the number of the line on which it starts."""
        if await self._peek() != "[":
            while await self._peek():
                yield self.line_number, await self._read_object()
            return
        self._offset += 1
        has_more = await self._peek() != "]"
        while has_more:
            yield self.line_number, await self._read_object()
            if has_more := await self._peek() == ",":
                self._offset += 1
                await self._peek()
        if await self._peek() != "]":
            raise self._make_syntax_error('"," or "]"')
        self._offset += 1
        if await self._peek():
            raise self._make_syntax_error("nothing after the array")

    async def _peek(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end of the input."""
        while True:
            found = _NOT_SPACE.search(self._text, self._offset)
            self._move_to(found.start() if found else len(self._text))
            if found:
                return found[0]
            if not await self._read_more():
                return ""

    def _move_to(self, offset: int) -> None:
        self.line_number += self._text.count("\n", self._offset, offset)
        self._offset = offset

    async def _read_object(self) -> dict[str, Any]:
        if not self._text.startswith("{", self._offset):
            raise self._make_syntax_error("a JSON object")
        while True:
            try:
                found: tuple[dict[str, Any], int] = DECODER.raw_decode(self._text, self._offset)
                break
            except json.JSONDecodeError as error:
                is_truncated = error.msg.startswith("Unterminated") or len(self._text) - error.pos <= _LONGEST_TOKEN
                if not (is_truncated and await self._read_more()):
                    raise self._make_decode_error(error) from None
            except RecursionError, ValueError:
                raise InvalidRequestError("The JSON is nested too deeply, or an integer has too many digits.") from None
        fields, end = found
        if _UNDECODED.search(self._text, self._offset, end):
            raise InvalidRequestError(_WRONG_ENCODING)
        self.character_count += end - self._offset
        self._move_to(end)
        return fields

    async def _read_more(self) -> bool:
        buffered_size = size = len(self._text) - self._offset
        if buffered_size >= _MAX_OBJECT_CHARACTERS:
            raise InvalidRequestError(f"An object may take at most {_MAX_OBJECT_CHARACTERS:,} characters. Split it.")
        chunks = [self._text[self._offset :]]
        try:
            async for chunk in self._chunks:
                chunks.append(chunk)
                size += len(chunk)
                if size > 2 * buffered_size or size >= _MAX_OBJECT_CHARACTERS:
                    break
        except UnicodeError:
            raise InvalidRequestError(_WRONG_ENCODING) from None
        if size > buffered_size:
            self._text, self._offset = "".join(chunks), 0
        return size > buffered_size

    def _make_syntax_error(self, expected: str) -> InvalidRequestError:
        found = self._text[self._offset : self._offset + _LONGEST_TOKEN]
        if _UNDECODED.search(found):
            return InvalidRequestError(_WRONG_ENCODING)
        return InvalidRequestError(
            f"Expected {expected}, but found {truncate_repr(found) if found else 'the end of the text'}."
        )

    def _make_decode_error(self, error: json.JSONDecodeError) -> InvalidRequestError:
        if _UNDECODED.search(self._text, self._offset, error.pos + 1):
            return InvalidRequestError(_WRONG_ENCODING)
        line = self.line_number + self._text.count("\n", self._offset, error.pos)
        near = truncate_repr(self._text[max(self._offset, error.pos - _LONGEST_TOKEN) : error.pos + _LONGEST_TOKEN])
        return InvalidRequestError(f"This is not JSON: {error.msg.removesuffix(' at')}, near {near} on line {line:,}.")
