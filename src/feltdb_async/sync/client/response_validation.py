"""Validates a whole reply before any part of it is stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from feltdb_async.core.encoding.identifiers import encode_name
from feltdb_async.core.encoding.values import encode, encode_value, truncate_repr
from feltdb_async.errors import InvalidRequestError
from feltdb_async.sync.errors import (
    MalformedPushResponseError,
    SyncProtocolError,
    UnknownBatchOffenderError,
    UnknownSignalError,
    UnknownVerdictReasonError,
    VerdictBijectionError,
)
from feltdb_async.sync.protocol import REASONS, Message, Mutation, read_hybrid_timestamp
from feltdb_async.sync.tables import Table


@contextmanager
def _convert_errors(kind: type[SyncProtocolError]) -> Iterator[None]:
    try:
        yield
    except (InvalidRequestError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise kind(f"The server's reply is malformed: {truncate_repr(error)}. Nothing was changed.") from None


def _get_signal_type(reply: Message, allowed_types: Sequence[str]) -> str | None:
    signal = reply.get("signal")
    kind = signal.get("type") if isinstance(signal, dict) else None
    if signal is not None and kind not in allowed_types:
        raise UnknownSignalError(f"The server sent the unknown signal {truncate_repr(signal)}. Nothing was changed.")
    return kind


def check_push_reply(reply: Any, sent: Sequence[Mutation], atomic: bool) -> str | None:
    """Validate the reply to a push of the mutations `sent`. Return its signal type, or None."""
    ids = [mutation["mutation_id"] for mutation in sent]
    with _convert_errors(MalformedPushResponseError):
        if sum(reply.get(field) is not None for field in ("verdicts", "batch", "signal")) != 1:
            raise ValueError("the reply must have exactly one of verdicts, batch and signal")
        if signal := _get_signal_type(reply, ["RESET_REQUIRED"]):
            return signal
        if (abort := reply.get("batch")) is not None:
            if not atomic or abort["outcome"] != "aborted":
                raise ValueError("batch requires an atomic push and outcome=aborted")
            if abort["offender_mutation_id"] not in ids:
                raise UnknownBatchOffenderError("The reply's offender_mutation_id is not in the batch.")
            verdicts = [{**abort, "verdict": "rejected"}]
        else:
            verdicts = reply["verdicts"]
            if [verdict.get("mutation_id") for verdict in verdicts] != ids:
                raise VerdictBijectionError("The server did not return one verdict for each mutation, in order.")
        for verdict in verdicts:
            kind, reason = verdict.get("verdict"), verdict.get("reason")
            if kind != "applied" and (kind != "rejected" or reason not in REASONS):
                raise UnknownVerdictReasonError(
                    f"The server returned the unknown verdict {truncate_repr((kind, reason))}."
                )
            if verdict.get("server_row") is not None:
                encode_value(verdict["server_row"], "server_row", is_stored=True)
    return None


def check_pull_reply(reply: Any, tables: dict[str, Table]) -> tuple[str | None, list[bytes]]:
    """Validate the reply to a pull. Return its signal type or None, and its encoded rows."""
    with _convert_errors(SyncProtocolError):
        if signal := _get_signal_type(reply, ["RESET_REQUIRED", "CHECKPOINT_EXPIRED"]):
            if "reason" in reply["signal"]:
                encode_name(reply["signal"]["reason"], "reason")
            return signal, []
        encode_name(reply["cursor"], "cursor")
        if type(reply["has_more"]) is not bool:
            raise TypeError("has_more must be true or false")
        for item in [*reply["rows"], *reply["tombstones"], *reply.get("conflicts", ())]:
            encode_name(item["pk"], "pk")
            if item["table"] not in tables:
                raise ValueError(f"the table {truncate_repr(item['table'])} was not requested")
        bodies = [encode_value(item["row"], "row", is_stored=True) for item in reply["rows"]]
        for conflict in reply.get("conflicts", ()):
            encode(
                [conflict[field] for field in ("column_name", "loser_value", "winner_mutation_id", "conflict_mode")],
                "conflict",
                0,
                is_stored=True,
            )
        if "verdict_ttl_us" in reply and (type(reply["verdict_ttl_us"]) is not int or reply["verdict_ttl_us"] < 1):
            raise ValueError("verdict_ttl_us must be a positive integer")
        if "hlc" in reply:
            read_hybrid_timestamp(reply["hlc"])
    return None, bodies
