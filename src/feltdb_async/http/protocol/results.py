"""The results of the remote client's calls, which are sent as lists. This module defines their field order."""

from collections.abc import Callable
from typing import Any, Final

from feltdb_async.core.encoding.field_paths import parse_terms, serialize_term
from feltdb_async.core.maintenance.verify import Verification
from feltdb_async.core.query.feed import FeedCommit, FeedPage
from feltdb_async.core.query.query import Index, QueryResult
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.transaction.history import StoredVersion
from feltdb_async.core.transaction.request import Outcome


def parse_row(fields: list[Any] | None) -> Row | None:
    return None if fields is None else (fields[0], fields[1], fields[2])


def serialize_outcome(out: Outcome) -> list[Any]:
    return [out.state_before, out.state_after, out.written, out.expires_us, out.merged, out.result, out.binding]


def parse_outcome(fields: list[Any]) -> Outcome:
    out = Outcome(0, 0, ())
    out.state_before, out.state_after, out.written, out.expires_us, out.merged, out.result, out.binding = fields
    return out


def serialize_version(stored: StoredVersion) -> list[Any]:
    return [stored.version, stored.op, stored.body, stored.revision, stored.at_us, stored.principal]


def parse_version(fields: list[Any]) -> StoredVersion:
    version, op, body, revision, at_us, principal = fields
    return StoredVersion(version=version, op=op, body=body, revision=revision, at_us=at_us, principal=principal)


def serialize_feed_page(page: FeedPage) -> list[Any]:
    commits = [
        [commit.revision, commit.at_us, commit.transaction_id, commit.principal, commit.changes]
        for commit in page.commits
    ]
    return [commits, page.revision]


def parse_feed_page(fields: list[Any]) -> FeedPage:
    commits = [
        FeedCommit(revision=revision, at_us=at_us, transaction_id=transaction_id, principal=principal, changes=changes)
        for revision, at_us, transaction_id, principal, changes in fields[0]
    ]
    return FeedPage(commits=commits, revision=fields[1])


def serialize_verification(counts: Verification) -> list[int]:
    return [counts.revision, counts.records, counts.index_entries, counts.logged_commits, counts.receipts]


def parse_verification(fields: list[int]) -> Verification:
    revision, records, entries, commits, receipts = fields
    return Verification(
        revision=revision, records=records, index_entries=entries, logged_commits=commits, receipts=receipts
    )


def serialize_index(index: Index) -> list[Any]:
    return [parse_terms(index.fields), index.unique]


def parse_index(fields: list[Any]) -> Index:
    terms, unique = fields
    return Index(fields=tuple(serialize_term((tuple(path), descending)) for path, descending in terms), unique=unique)


QUERY_SUMMARY_GETTERS: Final[list[Callable[[QueryResult], Any]]] = [
    lambda result: result.index and serialize_index(result.index),
    lambda result: result.examined,
    lambda result: result.resumable,
    lambda result: result.revision,
    lambda result: result.now_us,
]
"""The fields that follow a query's matches. A streamed response evaluates each after it has sent the matches."""


def parse_query_result(fields: list[Any]) -> QueryResult:
    matches, index, examined, resumable, revision, now_us = fields
    return QueryResult(
        matches=[(sort_key, id, tuple(row)) for sort_key, id, row in matches],
        index=index and parse_index(index),
        examined=examined,
        resumable=resumable,
        revision=revision,
        now_us=now_us,
    )
