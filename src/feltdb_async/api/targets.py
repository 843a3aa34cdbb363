"""Resolves a target to a backend: a path directly, and a URL through the entry point of its scheme.

A target can contain a password, so error messages do not repeat it.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Final

from feltdb_async.backends.base import AsyncBackend, Backend, BlockingBackend
from feltdb_async.backends.declarations import check_declarations
from feltdb_async.backends.file import File
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import ContractUnsupportedError, FeltDBError, InvalidRequestError

type Target = str | os.PathLike[str] | Backend

ENTRY_POINT_GROUP: Final = "feltdb_async.backends"

# A scheme has at least two characters, so that a Windows drive letter does not match.
_SCHEME: Final = re.compile(r"\s*([A-Za-z][A-Za-z0-9+._-]+):(/{0,2})")
_HOST_AND_PORT: Final = re.compile(r"\s*(?:[\w.-]{2,}|\[[0-9a-fA-F:]+\]):\d{2,5}(?:/|\s*$)")
_EXPLICIT_PATH: Final = re.compile(r"\.{0,2}[/\\]|~|[A-Za-z]:[/\\]")
_CONNECTION_STRING: Final = re.compile(
    r"""
      .*(?:://|\b(?:password|pwd)\s*=)                  # DATABASE_URL=postgresql://..., or a password anywhere
    | \s*jdbc:
    | \s*["'].*["']\s*$                                 # quotes that a shell or an env file did not remove
    | \s*(?:host|hostaddr|dbname|service)\s*=(?![^/]+/) # libpq, but not a relative path such as host=a/store
    | \s*[a-z_ ]+=[^/]*[\s;][a-z_ ]+=                   # several keywords, as in libpq, ODBC and ADO.NET
    | \s*[^\s/:@]+:[^\s/@]+@                            # user:password@host
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
# SQLAlchemy names its driver in the scheme. Drivers that change what is stored, such as SQLCipher, are not accepted.
_SQLALCHEMY_SCHEME: Final = re.compile(
    r"\A\s*(?:(sqlite)\+(?:aiosqlite|pysqlite)|(postgresql|postgres)\+(?:psycopg\w*|asyncpg|pg8000))(?=://)",
    re.IGNORECASE,
)
_EXAMPLES: Final = 'a directory such as "./data", "sqlite:///app.db" or "memory://"'


class Connector[D = Any](ABC):
    """Connects to a remote store and returns a database handle `D`. An entry point may return one as its backend."""

    @abstractmethod
    async def connect(self) -> D: ...

    async def connect_read_only(self) -> D:
        """Connect as `connect` does, and return a handle that rejects every write."""
        raise ContractUnsupportedError("This scheme does not support read_only=True.")

    def sync_remote(self) -> Any:
        """Return the remote through which a `SyncClient` exchanges changes. This call does no network I/O."""
        raise ContractUnsupportedError("A sync client cannot use this scheme. Pass an http(s):// URL.")


_ResolvedTarget = BlockingBackend | AsyncBackend | Connector


def resolve_backend(
    target: object, path_backend: Callable[..., Backend] = File, **options: Any
) -> BlockingBackend | AsyncBackend:
    """Resolve `target` for an operation that needs direct access to storage, and reject a remote store."""
    if isinstance(target, str) and _parse_scheme(target) in ("http", "https"):
        raise InvalidRequestError(
            "The target must be a directory or a database, not a server. Run this on the server's host."
        )
    backend = resolve_target(target, options, path_backend)
    if isinstance(backend, Connector):
        raise InvalidRequestError("The target must be a directory or a database, not a remote store.")
    return backend


def resolve_target(
    target: object, options: dict[str, Any], path_backend: Callable[..., Backend] = File
) -> _ResolvedTarget:
    """Return the backend or connector for `target`. A path is opened with `path_backend`."""
    if isinstance(target, str | os.PathLike):
        text = _SQLALCHEMY_SCHEME.sub(r"\1\2", os.fsdecode(target))
        if "\x00" in text:
            raise InvalidRequestError(f"The target contains a NUL character, and so names no store. Pass {_EXAMPLES}.")
        if not text.strip() or text == ":memory:":
            raise InvalidRequestError(f"{truncate_repr(text)} names no store. Pass {_EXAMPLES}.")
        if scheme := _parse_scheme(text):
            return _load_backend(scheme, text.strip(), options)
        if _HOST_AND_PORT.match(text):
            raise InvalidRequestError(
                'The target looks like a host and a port. Put a scheme such as "http://" or "postgresql://" '
                'before it, or "./" if it is a directory.'
            )
        if not _EXPLICIT_PATH.match(text) and _CONNECTION_STRING.match(text):
            raise InvalidRequestError(
                "The target looks like a connection string, or has quotes or a prefix around a URL. Pass a plain URL "
                'such as "postgresql://user@host/database", or put "./" before it if it is a directory.'
            )
        if "lock_timeout" in options:
            options = dict(options)
            target = path_backend(text, lock_timeout=options.pop("lock_timeout"))
        else:
            target = path_backend(text)
    if not isinstance(target, BlockingBackend | AsyncBackend):
        # Bytes could hold a password.
        description = "bytes" if isinstance(target, bytes) else truncate_repr(target)
        raise InvalidRequestError(f"open_db needs a backend object or {_EXAMPLES}, not {description}.")
    if options:
        raise InvalidRequestError(f"open_db takes no option {truncate_repr(min(options))} for this target.")
    check_declarations(target)
    return target


def _parse_scheme(text: str) -> str | None:
    match = _SCHEME.match(text)
    if match is None:
        return None
    scheme, slashes = match[1].lower(), match[2]
    if slashes == "//":
        return scheme
    # A mistyped URL, or one that `Path` has normalized, must not silently create a directory.
    if slashes or scheme in _list_entry_points():
        raise InvalidRequestError(
            f'The target starts like a URL, but not with "{scheme}://". If it is a directory, put "./" before it.'
        )
    return None


def _list_entry_points() -> dict[str, Any]:
    # Imported lazily, because the import is slow and a path does not need it.
    from importlib.metadata import entry_points

    return {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def _load_backend(scheme: str, url: str, options: dict[str, Any]) -> _ResolvedTarget:
    """Create the backend for `url` with the entry point of `scheme`."""
    installed = _list_entry_points()
    if scheme not in installed:
        known = ", ".join(sorted(installed))
        raise InvalidRequestError(
            f"No backend is installed for the scheme {scheme!r}. The installed schemes are: {known}."
        )
    try:
        factory = installed[scheme].load()
    except FeltDBError:
        raise
    except Exception as error:
        raise ContractUnsupportedError(f"The backend for {scheme!r} could not be loaded: {error!r}.") from error
    try:
        backend = factory(url, **options)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"The backend for {scheme!r} rejected its URL or options: {error}.") from error
    if not isinstance(backend, _ResolvedTarget):
        raise ContractUnsupportedError(
            f"The entry point for {scheme!r} returned a {type(backend).__name__}, not a backend."
        )
    if isinstance(backend, Backend):
        check_declarations(backend)
    return backend
