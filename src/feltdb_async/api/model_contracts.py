"""Derives field contracts from a model, for `CollectionContract.from_model`."""

from dataclasses import replace

from feltdb_async.core.encoding.field_paths import Field, parse_path, serialize_path
from feltdb_async.core.schema.contracts import FieldContract


def derive_field_contracts(model: type, unique: list[Field]) -> dict[Field, FieldContract]:
    """Return a contract for each stored field of `model`, in which the fields in `unique` are unique."""
    # These modules import pydantic, which is an optional dependency.
    from feltdb_async.models.codec import get_record_codec
    from feltdb_async.models.operands import find_nodes
    from feltdb_async.models.stored_types import iter_stored_fields

    codec = get_record_codec(model)
    by_path = {
        path: FieldContract(types[0] if len(types) == 1 else types, required=required, nullable=nullable)
        for path, types, required, nullable in iter_stored_fields(codec.root)
    }
    for path in map(parse_path, unique):
        find_nodes(codec, path)  # Raises if the model has no such field.
        by_path[path] = replace(by_path.get(path, FieldContract(required=False, nullable=True)), unique=True)
    return {serialize_path(path): rule for path, rule in by_path.items()}
