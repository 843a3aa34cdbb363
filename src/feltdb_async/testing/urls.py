"""Backend lookup by URL."""

from typing import Any

from feltdb_async.api.targets import resolve_backend
from feltdb_async.backends import AsyncBackend, BlockingBackend


def backend_at(url: str, **options: Any) -> BlockingBackend | AsyncBackend:
    """Return the unopened backend that `open_db(url, **options)` would use.

    Args:
        url: A URL whose scheme is built in or registered as an entry point.
        **options: Keyword arguments for the backend's factory.

    Raises:
        InvalidRequestError: `url` or `options` is invalid.
    """
    return resolve_backend(url, **options)
