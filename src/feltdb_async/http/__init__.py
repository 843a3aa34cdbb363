"""The HTTP server for one store, and the remote client that gives it the API of a local store.

The server requires the `server` extra, and the client requires `remote`. `Keys` requires neither.
"""

from typing import TYPE_CHECKING

from feltdb_async.extras import require_extra
from feltdb_async.http.server.keys import Key, Keys

__all__ = ["Key", "Keys", "create_app"]

if TYPE_CHECKING:
    from feltdb_async.http.server.app import create_app
else:

    def __getattr__(name):
        if name != "create_app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with require_extra("server", "The server"):
            from feltdb_async.http.server.app import create_app
        return create_app
