"""Encoding and decoding of whole instances of a model. A write verifies that its bytes round-trip."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Final, cast

from pydantic import TypeAdapter, ValidationError

from feltdb_async.core.encoding.values import decode, encode, truncate_repr
from feltdb_async.errors import InvalidRequestError
from feltdb_async.models.comparison import find_difference
from feltdb_async.models.core_schemas import CLASS_SCHEMA_TYPES, Schema
from feltdb_async.models.fields import SchemaNode
from feltdb_async.models.inputs import FieldPredicate, omit_defaults, resolve_aliases, restore_init_aliases

_MAX_REPORTED_ERRORS: Final = 5


class ModelConversionError(Exception):
    """A value is invalid for its type. The message gives the reason, and the caller adds which value it is."""


class ModelCodec:
    """Converts instances of one type to and from bytes. Use `get_codec`, which caches instances."""

    def __init__(self, annotation: Any) -> None:
        self.title: str = annotation.__name__ if isinstance(annotation, type) else truncate_repr(annotation)
        try:
            adapter = _create_adapter(annotation)
        except Exception as error:
            raise InvalidRequestError(f"pydantic cannot use {self.title} as a model: {error}") from error
        self.root = SchemaNode.root(cast("Schema", adapter.core_schema))
        self._validate = adapter.validator.validate_python
        self._has_aliases = self.root.contains(lambda node: any(children.aliases for _, children in node.children))
        self.skips_defaults = self.root.contains(lambda node: node.default and node.default.skips_validation)
        self.has_contextual_defaults = self.root.contains(lambda node: node.default and node.default.is_contextual)

    def read(self, body: bytes) -> Any:
        return self.validate(decode(body))

    def validate(self, stored: Any, must_validate: FieldPredicate | None = None) -> Any:
        """Return the instance for a decoded value, which this method modifies.

        `must_validate` selects the fields that are validated even if they equal a default that skips validation.
        """
        try:
            if self._has_aliases:
                resolve_aliases(self.root, stored, removes_forbidden=True)
            if self.skips_defaults:
                omit_defaults(self.root, stored, must_validate)
            stored = self.root.restore_types(stored)
            if self.root.has_custom_init:
                restore_init_aliases(self.root, stored)
            # Lax even for a strict model: a stored enum is its value, and a stored set is a list.
            return self._validate(stored, strict=False, by_alias=False, by_name=True)
        except Exception as error:  # A user's validator may raise anything.
            raise describe_validation_error(error) from None

    def write(self, value: Any, name: str) -> bytes:
        """Return bytes that read back as `value`. Error messages call the value `name`."""
        return self._verify(value, self._encode(value, name, is_stored=False), name)

    def normalize(self, body: bytes, name: str, stored: Any, must_validate: FieldPredicate | None = None) -> bytes:
        """Return the bytes of the instance that `body` reads as. `stored` is `body` decoded, and is modified."""
        value = self.validate(stored, must_validate)
        normalized = self._encode(value, name)
        return body if normalized == body else self._verify(value, normalized, name)

    def _verify(self, value: Any, body: bytes, name: str) -> bytes:
        read = self.read(body)
        if find_difference(value, read, outermost=True):
            require_round_trip(value, read, outermost=True, converts_defaults=True)
            # Only defaults changed type. Queries convert their operands likewise, so the converted form is stored.
            body = self._encode(read, name)
            require_round_trip(read, self.read(body))
        return body

    def _encode(self, value: Any, name: str, *, is_stored: bool = True) -> bytes:
        try:
            stored = self.root.dump(value)
        except Exception as error:
            raise describe_validation_error(error) from None
        return encode(stored, name, is_stored=is_stored)


def _create_adapter(annotation: Any) -> TypeAdapter[Any]:
    adapter: TypeAdapter[Any] = TypeAdapter(annotation)
    # Completes a model whose build was deferred, and raises for a name that is still undefined.
    if hasattr(annotation, "model_rebuild"):
        annotation.model_rebuild()
    adapter.rebuild()
    return adapter


def get_record_codec(model: Any) -> ModelCodec:
    """Return the codec of a collection's model. Raise `InvalidRequestError` unless it is stored as a dict."""
    codec = get_codec(model)
    if not codec.root.kinds <= {*CLASS_SCHEMA_TYPES, "dict"}:
        raise InvalidRequestError(f"model must be a pydantic model, a dataclass or a TypedDict, not {codec.title}.")
    return codec


def get_codec(annotation: Any) -> ModelCodec:
    try:
        hash(annotation)
    except TypeError:
        return ModelCodec(annotation)
    return _get_cached_codec(annotation)


_get_cached_codec = lru_cache(maxsize=1024)(ModelCodec)


def require_round_trip(written: Any, read: Any, outermost: bool = False, converts_defaults: bool = False) -> None:
    if difference := find_difference(written, read, outermost=outermost, converts_defaults=converts_defaults):
        raise ModelConversionError(f"{_format_path(difference.path) or 'it'} {difference.problem}")


def describe_validation_error(error: Exception) -> ModelConversionError:
    """Convert `error`, omitting the input that pydantic's own message shows, since it may be a secret."""
    if isinstance(error, ModelConversionError):
        return error
    if isinstance(error, RecursionError):
        return ModelConversionError("it is nested too deeply, or contains itself")
    if not isinstance(error, ValidationError):
        return ModelConversionError(f"{type(error).__name__}: {error}")
    reasons = [
        f"{_format_path(reason['loc'])}: {reason['msg']}" if reason["loc"] else reason["msg"]
        for reason in error.errors(include_url=False, include_input=False)[:_MAX_REPORTED_ERRORS]
    ]
    omitted_count = error.error_count() - len(reasons)
    return ModelConversionError("; ".join(reasons) + (f"; and {omitted_count:,} more" if omitted_count else ""))


def _format_path(path: Iterable[Any]) -> str:
    dotted = ".".join(map(str, path))
    return dotted and truncate_repr(dotted)
