"""Decoding untrusted CBOR, and the wire format of errors."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, Final, NoReturn

import cbor2
import msgspec

from feltdb_async.core.encoding.interruptible_stream import LARGE_DOCUMENT_BYTES, InterruptibleStream
from feltdb_async.errors import (
    CommitOutcomeUnknownError,
    ConditionalConflictError,
    ConditionFailure,
    FeltDBError,
    InvalidRequestError,
    LeaseLostError,
    UniqueViolationError,
    set_conflicting_row,
)
from feltdb_async.http.protocol.results import parse_row
from feltdb_async.limits import MAX_DECIMAL_DIGITS, MAX_VALUE_DEPTH

CBOR: Final = "application/cbor"
USER_HEADER: Final = "Felt-User"
RESEND_HEADER: Final = "Felt-Resend"
"""Sent by a client that resends the transactions of a batch that were deferred."""
# As the value of `Prefer`, it lets the server reject a slow call of a batch, which the client then sends alone.
SPLIT_PREFERENCE: Final = "split-slow-calls"
# As a value of `Prefer`, it says that the client reads a job's external fields itself. Other clients get them inline.
EXTERNAL_FIELDS_PREFERENCE: Final = "external-fields"

_EXPOSED_ATTRIBUTE: Final = "_is_message_exposed"
_CONFLICTS_BY_PREDICATE: Final = {"unique": UniqueViolationError, "lease": LeaseLostError}
_FAILURE_FIELDS: Final = ("predicate", "collection", "id", "expected", "actual")
_ENVELOPE_DEPTH: Final = 12
# cbor2 decodes these tags before it calls a hook. Other tags stay undecoded, and value validation rejects them.
_REJECTED_TAGS: Final = (1, 5, 25, 28, 29, 30, 35, 36, 52, 54, 100, 256, 258, 260, 261, 43000, 55799)


def _reject_tag(*_: object) -> NoReturn:
    raise ValueError("this CBOR tag is not allowed")


def _decode_decimal(parts: Any, *_: object) -> Decimal:
    """Decode a decimal of bounded size. cbor2 accepts any mantissa, in time quadratic in its length."""
    exponent, mantissa = parts
    if any(type(part) is not int or part.bit_length() > 4 * MAX_DECIMAL_DIGITS for part in parts):
        raise ValueError(f"a decimal must be two integers of at most {4 * MAX_DECIMAL_DIGITS:,} bits")
    return Decimal(f"{mantissa}E{exponent}")


_DECODERS: Final[dict[int, Any]] = {**dict.fromkeys(_REJECTED_TAGS, _reject_tag), 4: _decode_decimal}


def read_cbor(data: bytes) -> Any:
    """Decode exactly one CBOR item, or raise `InvalidRequestError`."""
    stream = InterruptibleStream(data) if len(data) > LARGE_DOCUMENT_BYTES else io.BytesIO(data)
    try:
        item = cbor2.CBORDecoder(
            stream,
            semantic_decoders=_DECODERS,
            max_depth=MAX_VALUE_DEPTH + _ENVELOPE_DEPTH,
            allow_duplicate_keys=False,
            strict_hashable_types=True,
            value_sharing=False,
        ).decode()
    except cbor2.CBORError as error:
        raise InvalidRequestError(f"The body is not valid CBOR of the supported types: {error}.") from None
    if stream.tell() != len(data):
        raise InvalidRequestError(f"The body has {len(data) - stream.tell():,} trailing bytes after its CBOR item.")
    return item


@contextmanager
def reject_malformed(subject: str) -> Iterator[None]:
    """Convert a parsing error into an `InvalidRequestError` about `subject`. Wrap only parsing, never execution."""
    try:
        yield
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"{subject} is malformed: {error!s:.300}.") from None
    except KeyError as error:
        raise InvalidRequestError(f"{subject} lacks the field {error!s:.100}.") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InvalidRequestError(f"{subject} does not have the documented structure.") from error


def expose_message[E: FeltDBError](error: E) -> E:
    """Mark a 5xx error whose message was written for the client. The messages of all others are only logged."""
    vars(error)[_EXPOSED_ATTRIBUTE] = True
    return error


def is_message_exposed(error: FeltDBError) -> bool:
    return error.status < 500 or _EXPOSED_ATTRIBUTE in vars(error)


def serialize_error(error: FeltDBError, request_id: str) -> dict[str, Any]:
    if is_message_exposed(error):
        message = str(error).encode(errors="backslashreplace").decode()  # It may quote an unpaired surrogate.
    else:
        # The message may hold paths, a backend's exception, or data outside the key's scopes.
        message = f"The server failed with {error.code}. Its log has the cause, under the request id {request_id}."
    fields = {"code": error.code, "message": message, "request_id": request_id, "committed": error.committed}
    failure = error.failure if isinstance(error, ConditionalConflictError) else None
    return {**fields, "failure": failure and {name: getattr(failure, name) for name in (*_FAILURE_FIELDS, "key")}}


def _iterate_subclasses(error_class: type[FeltDBError]) -> Iterator[type[FeltDBError]]:
    for subclass in error_class.__subclasses__():
        yield from _iterate_subclasses(subclass)
        yield subclass


def parse_error(fields: dict[str, Any]) -> FeltDBError:
    """Return the exception for an error that `serialize_error` produced."""
    error: FeltDBError
    if failure_fields := fields.get("failure"):
        failure = ConditionFailure(**{name: failure_fields[name] for name in _FAILURE_FIELDS})
        error = _CONFLICTS_BY_PREDICATE.get(failure.predicate, ConditionalConflictError)(fields["message"], failure)
        set_conflicting_row(error, parse_row(fields.get("found")))
    else:
        classes_by_code = {error_class.code: error_class for error_class in _iterate_subclasses(FeltDBError)}
        error = classes_by_code.get(fields["code"], FeltDBError)(fields["message"])
    error.request_id = fields.get("request_id")
    return error


def make_outcome_unknown_error(transaction_id: str | None, cause: BaseException) -> CommitOutcomeUnknownError:
    advice = f"Retry it with transaction_id={transaction_id!r} to resolve the outcome" if transaction_id else "Retry it"
    error = CommitOutcomeUnknownError(
        f"The outcome of the write is unknown, and it may or may not be committed: {cause!r}. {advice}."
    )
    error.transaction_id, error.__cause__ = transaction_id, cause
    return error
