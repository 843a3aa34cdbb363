"""Storage backends, and the interface that a plugin implements."""

from anyio import WouldBlock

from feltdb_async.backends.base import Access, AsyncBackend, AsyncView, Backend, Batch, BlockingBackend, View
from feltdb_async.backends.memtable import MemTable

__all__ = [
    "Access",
    "AsyncBackend",
    "AsyncView",
    "Backend",
    "Batch",
    "BlockingBackend",
    "MemTable",
    "View",
    "WouldBlock",
]
