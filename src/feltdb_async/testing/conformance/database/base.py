"""Fixtures and helpers shared by the database conformance tests."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from typing import Any

import anyio
import pytest

from feltdb_async import Database, FeltDBError, open_db

type Reopen = Callable[[], Awaitable[Database]]


class ContractBase:
    """Provides each test with a new, empty store."""

    pytestmark = pytest.mark.anyio

    @pytest.fixture
    def target(self) -> Any:
        """Return a target for `open_db` that is initially empty, and refers to the same store at each open."""
        raise NotImplementedError("Override the `target` fixture to return a target for open_db.")

    @pytest.fixture
    def open_options(self) -> dict[str, Any]:
        """Keyword arguments for `open_db`, such as `access`."""
        return {}

    @pytest.fixture
    async def reopen(self, target: Any, open_options: dict[str, Any]) -> AsyncIterator[Reopen]:
        """Yield a function that closes the test's handle and returns a new one on the same store."""
        async with AsyncExitStack() as handle:

            async def reopen() -> Database:
                await handle.aclose()
                return await handle.enter_async_context(open_db(target, **open_options))

            yield reopen
            # Every test must leave the store consistent.
            await (await reopen()).verify()

    @pytest.fixture
    async def db(self, reopen: Reopen) -> Database:
        """The open store."""
        return await reopen()


async def gather_outcomes(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Await `calls` concurrently. Return the result or `FeltDBError` of each, in order."""
    outcomes: dict[int, Any] = {}

    async def run(index: int, call: Awaitable[Any]) -> None:
        try:
            outcomes[index] = await call
        except FeltDBError as error:
            outcomes[index] = error

    async with anyio.create_task_group() as tasks:
        for index, call in enumerate(calls):
            tasks.start_soon(run, index, call)
    return [outcomes[index] for index in range(len(outcomes))]


async def read_stored(source: Any, collection: str, id: str) -> tuple[int, Any] | None:
    """Return a record's version and value in the database or snapshot `source`, or None if it is missing."""
    record = await source.collection(collection).get(id)
    return None if record is None else (record.version, record.value)
