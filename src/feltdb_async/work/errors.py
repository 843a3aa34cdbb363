"""The error for a lost lease or claim."""

from feltdb_async.errors import ConditionFailure, LeaseLostError


def make_lease_lost_error(subject: str, collection: str, id: str) -> LeaseLostError:
    return LeaseLostError(
        f"{subject} has expired or passed to another holder. Stop the work that it guarded.",
        ConditionFailure("lease", collection, id, None, None),
    )
