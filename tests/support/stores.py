"""The kinds of store that the tests run on."""

from dataclasses import dataclass

import feltdb_async

SHARED_KINDS = ["file-shared", "sqlite"]
DURABLE_KINDS = ["file", *SHARED_KINDS]
ALL_KINDS = ["memory", *DURABLE_KINDS]


@dataclass(frozen=True)
class Store:
    target: object
    access: str

    def open(self, **options):
        return feltdb_async.open_db(self.target, access=self.access, **options)


def make_store_spec(kind, directory):
    """Describe a store in `directory`. A durable store's target is a string, so another process can open it."""
    if kind == "memory":
        return Store(feltdb_async.Memory(), "exclusive")
    if kind == "sqlite":
        return Store(f"sqlite:///{directory / 'store.db'}", "shared")
    return Store(str(directory / "store"), {"file": "exclusive", "file-shared": "shared"}[kind])
