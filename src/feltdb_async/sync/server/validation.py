"""Validates a whole request before any part of it is executed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

from feltdb_async.core.encoding.identifiers import encode_name
from feltdb_async.core.encoding.values import encode_value, truncate_repr
from feltdb_async.errors import InvalidRequestError
from feltdb_async.sync.errors import BatchTooLargeError, PullOnlyTableError, RefusedRequestError, UnservedTableError
from feltdb_async.sync.protocol import (
    OPS,
    Message,
    Mutation,
    get_condition_row,
    parse_timestamp_us,
    read_hybrid_timestamp,
    read_transform,
)
from feltdb_async.sync.server.state import Settings
from feltdb_async.sync.tables import Table

_UUID: Final = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}")
_CONDITION_FIELDS: Final = {"table": str, "pk": str, "absent": bool, "digest": str, "fields": dict}
_TYPE_NAMES: Final = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "an integer"}


@contextmanager
def reject_malformed_request() -> Iterator[None]:
    """Convert validation errors to `RefusedRequestError`. The text of other exceptions never reaches a client."""
    try:
        yield
    except InvalidRequestError as error:
        raise RefusedRequestError(f"The request is malformed: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RefusedRequestError("The request is malformed. See the sync protocol for its fields.") from error


def require_fields(message: object, path: str, **field_types: type) -> None:
    """Raise `InvalidRequestError`, naming the field, unless `message` is an object with fields of these types."""
    if type(message) is not dict:
        raise InvalidRequestError(f"{path} must be an object, not {truncate_repr(message)}.")
    for name, field_type in field_types.items():
        if name not in message:
            raise InvalidRequestError(f"{path} lacks the field {name!r}.")
        if type(message[name]) is not field_type:
            raise InvalidRequestError(
                f"{path}.{name} must be {_TYPE_NAMES[field_type]}, not {truncate_repr(message[name])}."
            )


def get_pushed_tables(request: Message) -> list[str]:
    require_fields(request, "push", batch=dict)
    require_fields(request["batch"], "batch", mutations=list)
    return _get_table_names(request["batch"]["mutations"], "mutations")


def get_pulled_tables(request: Message) -> list[str]:
    require_fields(request, "pull", buckets=list, cursor=str)
    return _get_table_names(request["buckets"], "buckets")


def _get_table_names(items: list[Any], path: str) -> list[str]:
    for index, item in enumerate(items):
        require_fields(item, f"{path}[{index}]", table=str)
    return [item["table"] for item in items]


def is_outdated(settings: Settings, schema_version: Any, table_names: list[Any]) -> bool:
    tables = [settings.tables[name] for name in {*table_names} if name in settings.tables] or settings.tables.values()
    return type(schema_version) is not int or schema_version < max(table.min_schema_version for table in tables)


def get_served_table(settings: Settings, name: str) -> Table:
    if name not in settings.tables:
        raise UnservedTableError(f"The server does not sync the table {truncate_repr(name)}.")
    return settings.tables[name]


def check_push(settings: Settings, request: Message) -> None:
    batch = request["batch"]
    mutations = batch["mutations"]
    require_fields(batch, "batch", atomic=bool)
    check_last_mutation_id(request)
    if len(mutations) > settings.max_batch_size:
        raise BatchTooLargeError(
            f"The push has {len(mutations):,} mutations; max_batch_size is {settings.max_batch_size:,}."
        )
    condition_count = 0
    for mutation in mutations:
        table = get_served_table(settings, mutation["table"])
        if table.pull_only:
            raise PullOnlyTableError(f"The table {truncate_repr(table.name)} is pull-only.")
        check_mutation(table, mutation)
        if (condition_count := condition_count + len(mutation.get("conditions", ()))) > settings.max_batch_size:
            raise BatchTooLargeError(f"The push has more than {settings.max_batch_size:,} conditions (max_batch_size).")
        for condition in mutation.get("conditions", ()):
            get_served_table(settings, get_condition_row(mutation, condition)[0])
        # A mutation that was queued before its table became an hlc table has no timestamp.
        if table.conflict == "hlc" and "hlc" in mutation:
            _check_hlc(mutation)


def check_last_mutation_id(request: Message) -> None:
    if (mutation_id := request.get("last_mutation_id")) is not None:
        encode_name(mutation_id, "last_mutation_id")


def _check_hlc(mutation: Mutation) -> None:
    require_fields(mutation, "mutation", hlc=str)
    try:
        parse_timestamp_us(read_hybrid_timestamp(mutation["hlc"])[0])  # Other clients will set their clocks by it.
    except ValueError:
        raise InvalidRequestError(
            f"hlc must be timestamp|counter|node, not {truncate_repr(mutation['hlc'])}."
        ) from None


def check_mutation(table: Table, mutation: Mutation) -> None:
    require_fields(mutation, "mutation", mutation_id=str, pk=str, op=str, columns=dict)
    encode_name(mutation["pk"], "pk")
    if not _UUID.fullmatch(mutation["mutation_id"]):
        raise InvalidRequestError(
            f"mutation_id must be a lower-case UUID, not {truncate_repr(mutation['mutation_id'])}."
        )
    if mutation["op"] not in OPS:
        raise InvalidRequestError(f"op must be insert, update or delete, not {truncate_repr(mutation['op'])}.")
    if table.key_parts(mutation["pk"]) is None:
        raise InvalidRequestError(
            f"pk {truncate_repr(mutation['pk'])} is not the canonical form of the table's key columns."
        )
    # An integer that is too long rejects only its own mutation, later, so that it cannot block an outbox.
    encode_value(mutation["columns"], "columns", is_stored=True)
    for field in ("precondition", "defaults"):
        if field in mutation:
            encode_value(mutation[field], field, is_stored=True)
    if "conditions" in mutation:
        _check_conditions(mutation)
    if transforms := mutation.get("transforms"):
        require_fields(mutation, "mutation", transforms=dict)
        if mutation["op"] != "update" or not transforms.keys().isdisjoint(mutation["columns"]):
            raise InvalidRequestError(
                "transforms requires op=update, and must not contain a column that is in columns."
            )
        operands = {column: _read_operand(column, transform) for column, transform in transforms.items()}
        encode_value(operands, "transforms", is_stored=True)


def _check_conditions(mutation: Mutation) -> None:
    require_fields(mutation, "mutation", conditions=list)
    for condition in mutation["conditions"]:
        require_fields(condition, "condition")
        if unknown := condition.keys() - _CONDITION_FIELDS.keys():
            raise InvalidRequestError(f"A condition has the unknown field {truncate_repr(unknown.pop())}.")
        require_fields(condition, "condition", **{name: _CONDITION_FIELDS[name] for name in condition})
        if "pk" in condition:
            encode_name(condition["pk"], "condition.pk")
        if "fields" in condition:
            encode_value(condition["fields"], "condition.fields")


def _read_operand(column: str, transform: Message) -> Any:
    try:
        return read_transform(transform)[1]
    except LookupError, TypeError, ValueError:
        raise InvalidRequestError(
            f"transforms[{truncate_repr(column)}] is not a transform: {truncate_repr(transform)}."
        ) from None
