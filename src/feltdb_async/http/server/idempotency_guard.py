"""What a key may store under a transaction id, and learn from one.

Transaction ids belong to a principal, whose keys can have different scopes. The result of a `transact` function can
hold anything that its key could read. So it is stored together with that key's scopes, as
`[_RESULT_TAG, scopes, encoded result]`, and is returned only to a key whose scopes cover them.
"""

from dataclasses import replace
from typing import Final

from feltdb_async.core.encoding.values import decode, encode
from feltdb_async.core.transaction.request import Outcome, Request
from feltdb_async.errors import ForbiddenError
from feltdb_async.http.server.keys import Key, Keys
from feltdb_async.http.server.scopes import Scopes

_RESULT_TAG: Final = "_felt.scoped_result"


class IdempotencyGuard:
    def __init__(self, key: Key, scopes: Scopes, keys: Keys) -> None:
        self._key = key
        self._scopes = scopes
        self._keys = keys

    def prepare_request(self, request: Request) -> None:
        if not self._scopes.may_write_any:
            request.transaction_id = None  # It writes nothing, so it may not create idempotency records.
        if request.result is not None:
            request.result = encode([_RESULT_TAG, [*self._key.scopes], request.result], "result")

    async def authorize_outcome(self, outcome: Outcome) -> Outcome:
        """Return the outcome as the key sees it. Raise if it is a duplicate's that the key may not see."""
        if outcome.binding and not all(self._scopes.allows(name, id) for name, id, _, _ in outcome.written):
            raise ForbiddenError("transaction_id belongs to a write outside this key's scopes.")
        if outcome.result is None:
            return outcome
        match decode(outcome.result):
            case [tag, list(scopes), bytes(result)] if tag == _RESULT_TAG:
                required_scopes = scopes
            case _:
                # Engine format 2 stored no scopes, so any key of the principal may have stored it.
                keys = [key for key in await self._keys.list() if key.principal == self._key.principal]
                required_scopes, result = [scope for key in keys for scope in key.scopes], outcome.result
        if outcome.binding and not self._scopes.covers(Scopes(required_scopes)):
            raise ForbiddenError("transaction_id belongs to the result of a key whose scopes this key does not cover.")
        return replace(outcome, result=result)
