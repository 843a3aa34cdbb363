"""The read methods of `StoreReader`, implemented once for its two local forms: `Engine` and `EngineSnapshot`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Final

from feltdb_async.core.query import executor
from feltdb_async.core.query.point_reads import ReadContext, list_collections, read_row, read_rows, read_stored_outcome
from feltdb_async.core.query.query import CountResult, Index, Query, QueryResult
from feltdb_async.core.read_plan import AdaptiveBatchSize, RangeCursor, ReadPlan, make_constant_plan
from feltdb_async.core.schema.contracts import Contract
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.transaction.history import StoredVersion, read_history
from feltdb_async.core.transaction.request import Outcome

_INITIAL_GET_MANY_COUNT: Final = 32


class ReadOperations(ABC):
    @abstractmethod
    async def read[T](self, plan: Callable[[ReadContext], ReadPlan[T]]) -> T:
        """Run `plan` on one state of the store, and return its result."""

    @abstractmethod
    async def confirm_commits(self, transaction_id: str) -> None:
        """Wait until every commit that a read has shown may be acknowledged. An error names `transaction_id`."""

    async def get(self, key: bytes) -> Row | None:
        return await self.read(lambda context: read_row(context, key))

    async def get_many(self, keys: Sequence[bytes]) -> list[Row | None]:
        return await self.read(lambda context: read_rows(context, [*keys], AdaptiveBatchSize(_INITIAL_GET_MANY_COUNT)))

    async def find(self, query: Query) -> QueryResult:
        return await self.read(lambda context: executor.execute_query(context, query))

    async def count(self, query: Query) -> CountResult:
        return await self.read(lambda context: executor.execute_count(context, query))

    async def list_collections(self) -> list[str]:
        return await self.read(list_collections)

    async def read_history(self, key: bytes) -> list[StoredVersion]:
        return await self.read(lambda context: read_history(context, key))

    async def list_indexes(self, collection: str) -> list[Index]:
        return await self.read(lambda context: make_constant_plan(context.catalog.list_indexes(collection)))

    async def get_contract(self) -> Contract | None:
        return await self.read(lambda context: make_constant_plan(context.catalog.contract))

    async def read_entries(self, cursor: RangeCursor) -> list[tuple[bytes, bytes]]:
        return await self.read(lambda context: cursor.read_next())

    async def find_duplicate_outcome(
        self, transaction_id: str, digest: bytes, principal: str | None = None
    ) -> Outcome | None:
        outcome = await self.read(lambda context: read_stored_outcome(context, transaction_id, digest, principal))
        if outcome is not None:
            await self.confirm_commits(transaction_id)
        return outcome
