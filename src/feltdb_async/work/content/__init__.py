"""Content-addressed blobs, identified by their BLAKE3 hash."""

from feltdb_async.work.content.blobs import Blob, Content

__all__ = ["Blob", "Content"]
