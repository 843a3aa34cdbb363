"""The File backend: a journal in a directory, with the current state in RAM. See docs/formats/file.md.

Reading order: journal_format, recovery, disk, store_directory, journal_reader, journal_follower, journal_writer,
compaction, backend, read_only.
"""

from feltdb_async.backends.file.backend import File, from_url
from feltdb_async.backends.file.disk import Disk

__all__ = ["Disk", "File", "from_url"]
