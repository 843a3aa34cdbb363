"""Upgrading a store from engine format 2 to format 3.

Invariants:

- The upgrade is one batch, and does nothing if another process has already made it.
- A format 2 build rejects an upgraded store at open, because of the version in its identity.
- A format 2 process that already has the store open cannot commit. The upgrade raises the catalog version, so its
  next write transaction reloads the catalog, and fails on the catalog's `format` key.
- Everything that format 2 wrote is readable without the upgrade, because `Catalog.unpack` converts its catalog.
  The upgrade stores that conversion, and background maintenance then rebuilds the indexes on nested paths.
"""

from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import CatalogCache
from feltdb_async.core.schema.metadata import pack_identity, parse_identity
from feltdb_async.core.transaction.batch_state import Writes, begin_batch


def upgrade_format(catalogs: CatalogCache) -> ReadPlan[Writes]:
    """Return the batch that upgrades the store, which is empty if the store already has the current format."""
    state = yield from begin_batch(catalogs, [keys.IDENTITY])
    identity = parse_identity(state.cache[keys.IDENTITY] or b"", for_bulk_load=False)
    if identity.format_version < keys.FORMAT_VERSION:
        state.write(keys.IDENTITY, pack_identity(identity.store_id))
        state.write_catalog(state.catalog)
    return state.finish()
