"""`open_db`: resolves a target, starts its engine and returns the database handle."""

import time
from contextlib import suppress
from typing import Any, Final, get_args

from feltdb_async.api.awaitable_context import AwaitableContext
from feltdb_async.api.capabilities import Capabilities, Deployment
from feltdb_async.api.database import Database
from feltdb_async.api.targets import Connector, Target, resolve_target
from feltdb_async.backends.base import Access, Backend
from feltdb_async.backends.declarations import check_declarations
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.schema.catalog import Retention
from feltdb_async.engine.clock import Clock
from feltdb_async.engine.engine import Engine
from feltdb_async.errors import ContractUnsupportedError, FeltDBError, InvalidRequestError

# About the year 8300. Store time never decreases, so one write under a clock in milliseconds would corrupt it.
_MAX_CLOCK_SECONDS: Final = 2e11


def open_db(
    target: Target,
    *,
    access: Access | None = None,
    create: bool = True,
    read_only: bool = False,
    retention: Retention | None = None,
    clock: Clock = time.time,
    **options: Any,
) -> AwaitableContext[Database]:
    """Open a store, creating it if it does not exist. Use the result in `async with`, or await it.

    A cancelled open leaves no thread, open file or lock behind.

    Args:
        target: A directory, a URL such as `"sqlite:///app.db"` or `"memory://"`, or a backend object.
        access: `"exclusive"`, or `"shared"` with other processes. The default depends on the backend.
        create: With False, a missing store raises `NotFoundError`, and nothing is created.
        read_only: With True, every write raises `ReadOnlyError`, no file is modified and no maintenance runs. The store
            must exist. The handle can be open alongside a writer, and sees its commits.
        retention: How long the commit log and transaction ids are retained. The default keeps the stored setting.
        clock: A replacement for `time.time`, for tests.
        **options: Options for the backend that a URL or path selects.

    Returns:
        The database handle.

    Raises:
        InvalidRequestError: `target` or another argument is invalid.
        ContractUnsupportedError: The backend is unavailable, or does not support `access` or another option.
        LocalStateLockedError: Another handle has locked the store.
        JournalCorruptionError: The store is corrupt.
        UnsupportedDurableFormatError: The store has a format that this version cannot read.
    """
    return AwaitableContext(_open(target, access, create, read_only, retention, clock, options), "open_db")


async def _open(
    target: Target,
    access: Access | None,
    create: bool,
    read_only: bool,
    retention: Retention | None,
    clock: Clock,
    options: dict[str, Any],
) -> Database:
    if not isinstance(read_only, bool):
        raise InvalidRequestError(f"read_only must be True or False, not {truncate_repr(read_only)}.")
    if read_only and retention is not None:
        raise InvalidRequestError("retention is a stored setting, so it cannot be passed with read_only=True.")
    backend = resolve_target(target, options)
    if isinstance(backend, Connector):
        if access == "exclusive" or retention is not None or clock is not time.time:
            raise ContractUnsupportedError(
                'access="exclusive", retention and clock cannot be passed for a remote store. Its server sets them.'
            )
        connector: Connector[Database] = backend
        return await (connector.connect_read_only() if read_only else connector.connect())
    now = clock() if callable(clock) else None
    if not isinstance(now, int | float) or not 0 <= now < _MAX_CLOCK_SECONDS:
        raise InvalidRequestError(
            f"clock must be a function that returns seconds since the epoch, from 0 to {_MAX_CLOCK_SECONDS:g}, like "
            f"time.time, not {truncate_repr(now if callable(clock) else clock)}."
        )
    if not isinstance(retention, Retention | None):
        raise InvalidRequestError(f"retention must be a Retention, not {truncate_repr(retention)}.")
    if read_only:
        backend = backend.as_read_only()
        check_declarations(backend)
        engine = Engine(backend, _choose_read_only_access(backend, access), clock, "read_only")
    else:
        engine = Engine(backend, _validate_access(backend, access), clock, create=create)
    await engine.open()
    try:
        catalog = await engine.apply_retention(retention)
    except BaseException:
        with suppress(FeltDBError):
            await engine.close()
        raise
    engine.delay_writes(catalog)
    retention_us = catalog.idempotency_retention_us
    deployment = Deployment(
        mode="remote" if backend.networked else "local" if backend.durable else "memory",
        backend=backend.name,
        location=backend.location,
        access=engine.access,
        store_id=engine.store_id,
        format_version=engine.format_version,
    )
    capabilities = Capabilities(
        durable=backend.durable,
        shared=engine.access == "shared",
        transaction_id_retention=retention_us and retention_us / 1_000_000,
    )
    return Database(engine, deployment, capabilities)


def _choose_read_only_access(backend: Backend, access: Access | None) -> Access:
    """Prefer shared access, so that a reader can pass the same `access` as the writers without excluding them."""
    if "shared" in backend.access_modes and access in (None, "exclusive"):
        return "shared"
    return _validate_access(backend, access)


def _validate_access(backend: Backend, access: Access | None) -> Access:
    if access is None:
        return backend.access_modes[0]
    if access not in get_args(Access):
        raise InvalidRequestError(f'access must be "exclusive" or "shared", not {truncate_repr(access)}.')
    if access not in backend.access_modes:
        raise ContractUnsupportedError(f'The {backend.name} backend cannot be opened with access="{access}".')
    return access
