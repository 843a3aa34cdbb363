"""The scopes of a key. Write access includes read access, because a write's result can contain the record."""

from collections.abc import Iterable
from typing import Final

from feltdb_async.core.encoding.identifiers import RESERVED_PREFIX, encode_name
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.transaction.external_fields import EXTERNAL_PREFIXES, QUEUE_PREFIX
from feltdb_async.errors import ForbiddenError, InvalidRequestError
from feltdb_async.work.leases import LEASES

_WILDCARD: Final = "*"
_EXTERNAL_PREFIXES: Final = tuple(EXTERNAL_PREFIXES.values())
_NAMED_KINDS: Final = ("", "queue", "lease")
_FEATURE_PREFIXES: Final = {"content": "_felt.content.", "agents": "_felt.agent."}
_SCOPE_SYNTAX: Final = (
    "admin, sync, metrics, read:COLLECTION, read-queue:NAME, read-lease:NAME, read-content and read-agents, "
    "with write instead of read, and * for every name"
)


class Scopes:
    def __init__(self, scopes: Iterable[str]) -> None:
        self._flags: set[str] = set()
        self._may_write: dict[tuple[str, str], bool] = {}
        """Has an entry for each readable (kind, name). The value says whether it is also writable."""
        for scope in scopes:
            self._add_scope(encode_name(scope, "scope").decode())
        self.is_admin = "admin" in self._flags
        self.may_read_any = self.is_admin or bool(self._may_write)
        self.may_write_any = self.is_admin or any(self._may_write.values())

    def _add_scope(self, scope: str) -> None:
        if scope in ("admin", "sync", "metrics"):
            self._flags.add(scope)
            return
        verb, _, name = scope.partition(":")
        access, _, kind = verb.partition("-")
        is_valid_kind = kind in _NAMED_KINDS if name else kind in _FEATURE_PREFIXES
        if access not in ("read", "write") or not is_valid_kind or (not kind and name.startswith(RESERVED_PREFIX)):
            raise InvalidRequestError(
                f"There is no scope {truncate_repr(scope)}. The valid scopes are: {_SCOPE_SYNTAX}."
            )
        resource = kind, name or _WILDCARD
        self._may_write[resource] = access == "write" or self._may_write.get(resource, False)

    def allows(self, collection: str, id: str | None = None, *, write: bool = False) -> bool:
        """Return whether the record `id` is accessible, or the whole collection if `id` is None."""
        if write and collection.startswith(_EXTERNAL_PREFIXES):
            return False  # Only the commit of a job's record writes these.
        resource = _get_resource(collection, id)
        return resource is not None and self._is_granted(resource, write)

    def covers(self, other: Scopes) -> bool:
        """Return whether these scopes grant everything that `other` grants."""
        if not self.is_admin and not other._flags <= self._flags:
            return False
        return all(self._is_granted(resource, write) for resource, write in other._may_write.items())

    def _is_granted(self, resource: tuple[str, str], write: bool) -> bool:
        grants = [self._may_write.get(candidate) for candidate in (resource, (resource[0], _WILDCARD))]
        return self.is_admin or True in grants or (not write and False in grants)

    def allows_any_record(self, collection: str) -> bool:
        return self.allows(collection) or (collection == LEASES and any(kind == "lease" for kind, _ in self._may_write))

    def require(self, collection: str, id: str | None = None, *, write: bool = False) -> None:
        if not self.allows(collection, id, write=write):
            raise ForbiddenError(f"This key may not {'write' if write else 'read'} {truncate_repr(collection)}.")

    def require_flag(self, flag: str = "admin") -> None:
        if not self.is_admin and flag not in self._flags:
            raise ForbiddenError(f"This operation requires a key with the scope {flag!r}.")


def _get_resource(collection: str, id: str | None) -> tuple[str, str] | None:
    """Return the (kind, name) that a scope must grant, or None if no scope can, as for the keys' own collection."""
    if not collection.startswith(RESERVED_PREFIX):
        return "", collection
    for prefix in (QUEUE_PREFIX, *_EXTERNAL_PREFIXES):
        if collection.startswith(prefix):
            return "queue", collection.removeprefix(prefix)
    if collection == LEASES:
        return "lease", id or _WILDCARD
    return next(
        ((kind, _WILDCARD) for kind, prefix in _FEATURE_PREFIXES.items() if collection.startswith(prefix)), None
    )
