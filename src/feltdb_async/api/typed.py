"""Collections and transaction results whose values are models. Importing this module requires pydantic."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from feltdb_async.api.collection_codec import OMITTED, CollectionCodec, Ttl, Version
from feltdb_async.api.results import Record
from feltdb_async.core.encoding.field_paths import Path, parse_path, serialize_path
from feltdb_async.core.encoding.identifiers import format_record_name
from feltdb_async.core.encoding.msgpack_codec import DICT_TYPES
from feltdb_async.core.encoding.times import to_datetime
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.query.query import Match
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.transaction.merge import encode_changes
from feltdb_async.core.transaction.request import MERGE_KINDS, Operation, OperationKind
from feltdb_async.errors import InvalidRequestError, ModelMismatchError
from feltdb_async.models.changes import ModelMerge, convert_change
from feltdb_async.models.codec import (
    ModelCodec,
    ModelConversionError,
    describe_validation_error,
    get_codec,
    get_record_codec,
)
from feltdb_async.models.conversion import to_stored_form
from feltdb_async.models.operands import convert_operand, find_nodes


class _ModelCollectionCodec[T](CollectionCodec[T]):
    def __init__(self, name: str, codec: ModelCodec) -> None:
        super().__init__(name)
        self._codec = codec
        self._empty_merge = ModelMerge(codec, name, encode_changes({}))

    def encode_value(self, content: Any) -> bytes:
        return _encode_as(self._codec, content, "value")

    def build_operation(
        self, kind: OperationKind, id: str, content: Any, expected_version: Version = OMITTED, ttl: Ttl = OMITTED
    ) -> Operation:
        if kind not in MERGE_KINDS or not isinstance(content, DICT_TYPES):
            op = super().build_operation(kind, id, content, expected_version, ttl)
            op.merge = self._empty_merge  # A sync client needs the model to tell which fields a put changes.
            return op
        requested, applied = {}, {}
        for key, change in content.items():
            path = parse_path(key)
            with self._report_conversion_errors(path):
                requested[key], applied[key] = convert_change(self._codec, path, change)
        op = super().build_operation(kind, id, requested, expected_version, ttl)
        is_same = all(applied[key] is change for key, change in requested.items())
        op.merge = ModelMerge(self._codec, self.name, op.body if is_same else encode_changes(applied))
        return op

    def decode_record(self, id: str, row: Row) -> Record[T]:
        version, expires_us, body = row
        try:
            value = self._codec.read(body)
        except ModelConversionError as reason:
            raise ModelMismatchError(
                f"The record {format_record_name(self.name, id)} does not fit the model {self._codec.title}: {reason}. "
                "Read it without the model to repair it."
            ) from None
        return Record(id, version, value, to_datetime(expires_us) if expires_us else None)

    def decode_records(self, matches: Sequence[Match]) -> list[Record[T]]:
        return [self.decode_record(id.decode(), row) for _, id, row in matches]

    def check_path(self, path: Path) -> None:
        find_nodes(self._codec, path)

    def stored_form(self, path: Path, operator: str, operand: Any) -> Any:
        with self._report_conversion_errors(path):
            return convert_operand(find_nodes(self._codec, path), operator, operand)

    @contextmanager
    def _report_conversion_errors(self, path: Path) -> Iterator[None]:
        """Raise `InvalidRequestError` for any failure to convert the value for the field at `path`."""
        try:
            yield
        except InvalidRequestError:
            raise
        except Exception as error:  # A user's validator or serializer may raise anything.
            raise InvalidRequestError(
                f"The value for {truncate_repr(serialize_path(path))} does not fit {self._codec.title}: "
                f"{describe_validation_error(error)}."
            ) from None


def create_model_codec[T](name: str, model: type[T]) -> CollectionCodec[T]:
    return _ModelCollectionCodec(name, get_record_codec(model))


def encode_result(value: object, returns: Any, name: str = "function's result") -> bytes:
    return _encode_as(get_codec(returns), value, name)


def decode_result(body: bytes, returns: Any) -> Any:
    return read_as(returns, body, "The transaction is committed, but its stored result")


def read_as(annotation: Any, body: bytes, subject: str) -> Any:
    """Decode `body` as `annotation`. The message of a `ModelMismatchError` starts with `subject`."""
    codec = get_codec(annotation)
    try:
        return codec.read(body)
    except ModelConversionError as reason:
        raise ModelMismatchError(
            f"{subject} does not fit {codec.title}: {reason}. Read it without the type to see the stored value."
        ) from None


def serialize_payload(payload: object) -> Any:
    """Convert `payload` to storable types, with the same result in every process."""
    try:
        return to_stored_form(payload)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The payload cannot be stored: {describe_validation_error(error)}.") from None


def _encode_as(codec: ModelCodec, value: object, name: str) -> bytes:
    try:
        return codec.write(value, name)
    except ModelConversionError as reason:
        message = f"The {name} would not read back as {codec.title}: {reason}."
        if isinstance(value, Record):
            message += " Pass the record's .value."
        elif isinstance(value, dict) and codec.root.kinds <= {"model", "dataclass"}:
            message += f" Pass an instance of {codec.title}, not a dict."
        raise InvalidRequestError(message) from None
