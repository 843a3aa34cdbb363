"""A stream that lets other threads take the GIL while a large document is encoded or decoded."""

import io
from typing import Any, Final

LARGE_DOCUMENT_BYTES: Final = 128 * 1024
"""Decoding a document of this size holds the GIL for a few milliseconds."""


class InterruptibleStream(io.BytesIO):
    """The interpreter switches threads only in Python code, so these overrides add switch points to a C codec."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size)

    def write(self, data: Any) -> int:
        return super().write(data)
