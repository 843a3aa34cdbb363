"""Generates mutation ids.

They are version 8 UUIDs. Consecutive ids share a prefix, and therefore a record in the server's mutation log. The
suffix is random.
"""

import os
import uuid
from typing import Final

from feltdb_async.core.encoding.values import Value
from feltdb_async.core.transaction.procedure import RecordName
from feltdb_async.sync.protocol import ID_PREFIX_LENGTH, IDS_PER_PREFIX, Mutation

_VERSION_INDEX: Final = 14

# Threads and forks may exceed IDS_PER_PREFIX, which affects only performance.
_prefix, _use_count = "", IDS_PER_PREFIX


def generate_mutation_id() -> str:
    global _prefix, _use_count
    if _use_count >= IDS_PER_PREFIX:
        _prefix, _use_count = str(uuid.UUID(bytes=os.urandom(16), version=8))[:ID_PREFIX_LENGTH], 0
    _use_count += 1
    suffix = os.urandom(8).hex()
    return f"{_prefix}-8{suffix[:3]}-{suffix[4:]}"


def build_mutation(row: RecordName, op: str, columns: Value) -> Mutation:
    return {"mutation_id": generate_mutation_id(), "table": row[0], "pk": row[1], "op": op, "columns": columns}


def is_generated_id(mutation_id: str) -> bool:
    """Return whether `generate_mutation_id` made `mutation_id`, rather than a caller of `SyncClient.mutate`."""
    return mutation_id[_VERSION_INDEX] == "8"
