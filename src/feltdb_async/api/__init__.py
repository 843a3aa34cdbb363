"""The objects that applications use: the database, its collections, transactions and snapshots."""

from feltdb_async.api.model_contracts import derive_field_contracts
from feltdb_async.core.schema.contracts import register_model_inspector

register_model_inspector(derive_field_contracts)
