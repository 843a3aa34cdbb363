"""Leases. Each is a record with a `ttl`, so store time and the commit order determine its holder."""

import logging
import os
import socket
import uuid
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, Final

import anyio

from feltdb_async.api.collection import Collection
from feltdb_async.api.database import Database
from feltdb_async.api.internal import LeaseRecord, get_lease_record
from feltdb_async.api.results import Record
from feltdb_async.core.encoding.identifiers import SystemName, encode_name
from feltdb_async.core.encoding.times import Duration
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import ConditionalConflictError, FeltDBError, LeaseLostError
from feltdb_async.work.errors import make_lease_lost_error
from feltdb_async.work.waiting import ChangeWaiter, run_in_background, shield_release, to_seconds

LEASES: Final = SystemName("_felt.leases")

_RENEWALS_PER_TTL: Final = 3

_log = logging.getLogger("feltdb_async")

_waiter_locks: weakref.WeakValueDictionary[tuple[Database, str], anyio.Lock] = weakref.WeakValueDictionary()
"""By handle and lease name. Only the waiter that has the lock competes, so a release wakes one task per handle."""


@dataclass(slots=True)
class Lease:
    """An exclusive right that expires. Pass it to `tx.require_lease` to make writes conditional on it."""

    name: str
    owner: str
    token: int
    """A fencing token. It increases with each new holder, so that an external system can reject an earlier one."""
    expires_at: datetime
    ttl: float
    _db: Database = field(repr=False, compare=False)
    _records: Collection[Any] = field(repr=False, compare=False)
    _holder: str = field(repr=False)

    def _get_lease_record(self) -> LeaseRecord:
        return LeaseRecord(self._records, self.name, {"holder": self._holder})

    async def renew(self, ttl: Duration | None = None) -> Lease:
        """Extend the lease to `ttl` from now, and return it. The default is its previous `ttl`.

        Raises:
            LeaseLostError: The lease has expired or was released.
        """
        ttl = self.ttl if ttl is None else to_seconds(ttl, "ttl")
        try:
            async with self._db.transaction() as tx:
                tx.require_lease(self)
                tx.update(self._records, self.name, {}, ttl=ttl)
        except ConditionalConflictError:
            raise _make_lost_error(self) from None
        record = await self._records.get(self.name)
        if record is None or record.expires_at is None or record.value.get("holder") != self._holder:
            raise _make_lost_error(self)
        self.ttl, self.expires_at = ttl, record.expires_at
        return self

    async def release(self) -> bool:
        """Release the lease, and return whether it was still held."""
        try:
            async with self._db.transaction() as tx:
                tx.require_lease(self)
                tx.delete(self._records, self.name)
        except ConditionalConflictError:
            return False
        return True


class Leases:
    """Named leases, for mutual exclusion across tasks, processes and machines."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._records = db.collection(LEASES)

    async def acquire(self, name: str, *, owner: str | None = None, ttl: Duration) -> Lease | None:
        """Acquire a lease without waiting.

        Args:
            name: The lease's name.
            owner: A descriptive label. The default is the host name and process id.
            ttl: The time until the lease expires, in seconds or as a `timedelta`.

        Returns:
            The lease, or None if it is already held, even by the same `owner`.
        """
        owner = f"{socket.gethostname()}:{os.getpid()}" if owner is None else encode_name(owner, "owner").decode()
        holder, ttl = uuid.uuid4().hex, to_seconds(ttl, "ttl")
        try:
            record = await self._put_if_free(name, {"owner": owner, "holder": holder}, ttl)
        except anyio.get_cancelled_exc_class():
            # The write may have been committed, and then no caller could release the lease.
            with shield_release():
                async with self._db.transaction() as tx:
                    tx.require(self._records, name, fields={"holder": holder})
                    tx.delete(self._records, name)
            raise
        if record is None or record.expires_at is None:
            return None
        # Versions are never reused, so the record's first version exceeds every earlier holder's token.
        return Lease(name, owner, record.version, record.expires_at, ttl, self._db, self._records, holder)

    async def renew(self, lease: Lease, ttl: Duration | None = None) -> Lease:
        """Extend `lease` to `ttl` from now, and return it. See `Lease.renew`."""
        return await lease.renew(ttl)

    async def release(self, lease: Lease) -> bool:
        """Release `lease`, and return whether it was still held."""
        return await lease.release()

    async def owner(self, name: str) -> str | None:
        """Return the `owner` label of the current holder of the lease `name`, or None if it is not held."""
        record = await self._records.get(name)
        return None if record is None else get_lease_owner(record)

    @asynccontextmanager
    async def hold(self, name: str, *, ttl: Duration, owner: str | None = None) -> AsyncIterator[Lease]:
        """Wait for a lease, renew it during the `async with` block, and then release it.

        The parameters are those of `acquire`.

        Raises:
            LeaseLostError: The lease was lost, and the block was cancelled.
        """
        lease, requested_at = await self._wait_and_acquire(name, owner, to_seconds(ttl, "ttl"))
        try:
            async with run_in_background(partial(renew_periodically, lease, requested_at)):
                yield lease
        finally:
            with shield_release():
                await lease.release()

    async def _wait_and_acquire(self, name: str, owner: str | None, ttl: float) -> tuple[Lease, float]:
        """Return the lease, and the event loop's time from before it was requested."""
        async with _waiter_locks.setdefault((self._db, encode_name(name).decode()), anyio.Lock()):
            while True:
                requested_at = anyio.current_time()
                if lease := await self.acquire(name, owner=owner, ttl=ttl):
                    return lease, requested_at
                waiter = await ChangeWaiter.create(self._db, self._records.name, name)
                if (record := await self._records.get(name)) and record.expires_at:
                    await waiter.wait(record.expires_at)

    async def _put_if_free(self, name: str, value: dict[str, Any], ttl: float) -> Record[Any] | None:
        result = await self._records.put_if_absent(name, value, ttl=ttl)
        if result:
            return result.record
        if get_lease_owner(result.record) is None:
            with suppress(ConditionalConflictError):
                return await self._records.put(name, value, expected_version=result.current_version, ttl=ttl)
        return None


def _make_lost_error(lease: Lease) -> LeaseLostError:
    collection = get_lease_record(lease).collection
    return make_lease_lost_error(f"The lease {truncate_repr(lease.name)}", collection.name, lease.name)


def get_lease_owner(record: Record[Any]) -> str | None:
    """Return the lease's owner, or None for a record without an expiry, which would block the name forever."""
    return None if record.expires_at is None else str(record.value.get("owner"))


async def renew_periodically(lease: Lease, requested_at: float) -> None:
    """Renew `lease` until cancelled, and raise `LeaseLostError` once it is or may be lost.

    The `ttl` is counted from before the last successful request was sent, initially from `requested_at`.
    """
    with anyio.CancelScope(deadline=requested_at + lease.ttl) as expiry_scope:
        while True:
            await anyio.sleep_until(requested_at + lease.ttl / _RENEWALS_PER_TTL)
            requested_at = anyio.current_time()
            try:
                await lease.renew()
            except LeaseLostError:
                raise
            except FeltDBError as error:
                _log.warning("The lease %r could not be renewed: %s", lease.name, error)
            else:
                expiry_scope.deadline = requested_at + lease.ttl
    raise _make_lost_error(lease)
