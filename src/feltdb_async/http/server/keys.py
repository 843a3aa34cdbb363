"""API keys. The store contains only the hash of a token, so a token is available only when it is created."""

import builtins
import hmac
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final

from blake3 import blake3

from feltdb_async.api.database import Database
from feltdb_async.api.internal import get_store
from feltdb_async.api.results import Record
from feltdb_async.core.arguments import collect_items
from feltdb_async.core.encoding.identifiers import SystemName, encode_name
from feltdb_async.core.transaction.merge import CommitTime
from feltdb_async.errors import AuthenticationRequiredError, InvalidRequestError
from feltdb_async.http.server.scopes import Scopes

_KEYS: Final = SystemName("_felt.keys")
_ID_CHARACTERS: Final = 16
_MAX_SCOPES: Final = 1000
_CREATE_COMMAND: Final = "feltdb keys create TARGET --principal NAME --scope admin"


@dataclass(frozen=True, slots=True)
class Key:
    """An API key, without its token."""

    id: str
    principal: str
    """The identity that uses the key. Commits record it, and each principal has its own transaction ids."""
    scopes: tuple[str, ...]
    created_at: datetime


class Keys:
    """Creates, lists and revokes API keys.

    Args:
        db: A local database, or a remote one that was opened with an admin key. With any other key, the calls raise
            `ForbiddenError`.
    """

    def __init__(self, db: Database) -> None:
        self._records = db.collection(_KEYS)
        self._call_server = getattr(get_store(db), "call_once", None)

    async def create(self, principal: str, scopes: Iterable[str]) -> str:
        """Create a key.

        Args:
            principal: The identity that uses the key, of at most 255 bytes.
            scopes: 1 to 1,000 scopes, such as `"admin"` or `"write:orders"`.

        Returns:
            The key's token, which cannot be retrieved later.

        Raises:
            InvalidRequestError: `principal` or a scope is invalid, or the number of scopes is out of range.
        """
        principal = encode_name(principal, "principal", 255).decode()
        scope_list = collect_items(scopes, "scopes", _MAX_SCOPES)
        if not scope_list:
            raise InvalidRequestError(f"scopes is empty. Pass 1 to {_MAX_SCOPES:,} scopes, such as ['admin'].")
        Scopes(scope_list)  # This validates each scope.
        if self._call_server:
            return str(await self._call_server("create_key", principal, scope_list))
        id = secrets.token_hex(_ID_CHARACTERS // 2)
        token = f"felt_{id}_{secrets.token_hex(24)}"
        key = {"principal": principal, "scopes": scope_list, "hash": _hash_token(token), "created_at": CommitTime()}
        await self._records.upsert(id, key)
        return token

    async def list(self) -> builtins.list[Key]:
        """Return the active keys, oldest first."""
        if self._call_server:
            return [*map(_parse_key, await self._call_server("list_keys"))]
        return [_decode_key(record) async for record in self._records.iterate(order_by="created_at")]

    async def revoke(self, id: str) -> bool:
        """Revoke the key whose `Key.id` is `id`, with immediate effect. Return whether it existed."""
        if self._call_server:
            return bool(await self._call_server("revoke_key", id))
        return await self._records.delete(id, missing_ok=True)

    async def authenticate(self, token: str) -> Key:
        """Return the key of `token`.

        Raises:
            AuthenticationRequiredError: `token` does not belong to an active key.
        """
        id = token.removeprefix("felt_")[:_ID_CHARACTERS]
        record = await self._records.get(id) if id and token.isascii() else None
        if record is not None and hmac.compare_digest(record.value["hash"], _hash_token(token)):
            return _decode_key(record)
        if not (await self._records.query(limit=1)).records:
            raise AuthenticationRequiredError(f"This store has no key yet. Create one on its host: {_CREATE_COMMAND}")
        raise AuthenticationRequiredError(
            'The token is missing or invalid. Pass it as token= or "Authorization: Bearer TOKEN".'
        )


class ServerKeys(Keys):
    """`Keys`, with the revocation check that the server repeats during a long request."""

    async def require_active(self, key_id: str) -> None:
        """Raise `AuthenticationRequiredError` if the key `key_id` has been revoked."""
        if await self._records.get(key_id) is None:
            raise AuthenticationRequiredError("The key has been revoked.")


def get_key_record_name(key_id: str) -> tuple[str, str]:
    """Return the collection and id of the record whose deletion revokes the key."""
    return _KEYS, key_id


def serialize_key(key: Key) -> list[Any]:
    """Return the key's fields in wire order."""
    return [key.id, key.principal, key.scopes, key.created_at]


def _parse_key(fields: list[Any]) -> Key:
    id, principal, scopes, created_at = fields
    return Key(id=id, principal=principal, scopes=tuple(scopes), created_at=created_at)


def _hash_token(token: str) -> bytes:
    """A token is 192 random bits, so a fast hash is as safe as a slow one."""
    return blake3(token.encode()).digest()


def _decode_key(record: Record[dict[str, Any]]) -> Key:
    return Key(record.id, record.value["principal"], tuple(record.value["scopes"]), record.value["created_at"])
