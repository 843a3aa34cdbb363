"""Access to the local engine, which sync needs because its logic runs inside commits."""

from feltdb_async.api.database import Database
from feltdb_async.api.internal import get_store
from feltdb_async.core.transaction.procedure import Procedure
from feltdb_async.core.transaction.request import Request
from feltdb_async.engine.engine import Engine
from feltdb_async.errors import ContractUnsupportedError


def get_engine(db: Database) -> Engine:
    engine = get_store(db) if isinstance(db, Database) else None
    if not isinstance(engine, Engine):
        raise ContractUnsupportedError("Sync requires db to be an open database on a backend, not an HTTP connection.")
    return engine


async def run_in_commit(db: Database, procedure: Procedure, principal: str | None = None, size: int = 0) -> None:
    """Commit `procedure`. `size` is the number of bytes of data that it holds, which the commit queue bounds."""
    await get_engine(db).commit(Request((), size, principal=principal, procedure=procedure))
