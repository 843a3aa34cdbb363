"""Notification of other handles' commits, on a connection that is open only while a task waits for one."""

import math
from typing import Final

import anyio

from feltdb_async.backends.postgres.connection import Connection
from feltdb_async.backends.postgres.schema import Schema
from feltdb_async.backends.postgres.server import ConnectionSlot
from feltdb_async.backends.postgres.wire import Statement

_IDLE_SECONDS: Final = 10


class Listener:
    def __init__(self, slot: ConnectionSlot, schema: Schema) -> None:
        self._slot = slot
        self._listen = Statement(schema.format_sql("LISTEN {schema}"))
        self._listening: Connection | None = None
        self._idle_since = math.inf

    async def wait_for_commit(self) -> None:
        self._idle_since = math.inf
        try:
            connection = await self._slot.get_connection()
            if not connection.is_direct:
                # LISTEN would stay in a session that the pooler gives to other clients. The engine polls instead.
                connection.close()
                await anyio.sleep_forever()
            elif connection is self._listening:
                await connection.wait_for_notification()
            else:
                # Return at once, since there was no notification of a commit before this.
                await connection.run(self._listen)
                self._listening = connection
        finally:
            self._idle_since = anyio.current_time()

    def disconnect_if_idle(self) -> None:
        """The server retains every notification until all listeners have received it."""
        if anyio.current_time() - self._idle_since > _IDLE_SECONDS:
            self._slot.disconnect()
