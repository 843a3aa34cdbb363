"""A store's schema on the server: the names of its objects, its creation and its validation."""

from typing import Final

from psycopg.sql import Identifier

from feltdb_async.backends.postgres.connection import Connection
from feltdb_async.backends.postgres.wire import Statement, get_cell, get_integer
from feltdb_async.errors import UnsupportedDurableFormatError

FORMAT_VERSION: Final = 1
LOCK_CLASS: Final = 0x46454C54
"""The first half of every advisory lock: "FELT"."""
# The read function's own limit on its result, since no PostgreSQL value may exceed 1 GB.
_MAX_RESULT_BYTES: Final = 16 * 1024 * 1024

# The names are part of the stored format. `Schema.format_sql` replaces "{schema}".
_SCHEMA_PREFIX: Final = "feltdb_"
_FORMAT_TABLE_NAME: Final = "feltdb_format"
_FORMAT_TABLE: Final = "{schema}." + _FORMAT_TABLE_NAME
ENTRIES_TABLE: Final = "{schema}.entries"
WRITERS_TABLE: Final = "{schema}.writers"
SEQUENCE_COLUMN: Final = "turn"
READ_FUNCTION: Final = "{schema}.answer"
KEYS_SETTING: Final = "feltdb.keys"
LIMIT_SETTING: Final = "feltdb.limit"
BYTES_SETTING: Final = "feltdb.bytes"

COMMIT: Final = Statement(b"COMMIT", ())

# The function's text is stored on the server, so it keeps the variable names of format 1.
_CREATE: Final = (
    f"CREATE TABLE {_FORMAT_TABLE} (version integer NOT NULL)",
    f"INSERT INTO {_FORMAT_TABLE} VALUES ({FORMAT_VERSION})",
    f"CREATE TABLE {ENTRIES_TABLE} (key bytea PRIMARY KEY, value bytea NOT NULL) WITH (fillfactor = 90)",
    f"CREATE TABLE {WRITERS_TABLE} (id bytea PRIMARY KEY, {SEQUENCE_COLUMN} bigint NOT NULL, at timestamptz NOT NULL)",
    f"""CREATE FUNCTION {READ_FUNCTION}(step bigint) RETURNS bytea[] STABLE LANGUAGE plpgsql AS $$
    DECLARE
        keys bytea[] := current_setting('{KEYS_SETTING}');
        most bigint := current_setting('{LIMIT_SETTING}');
        enough bigint := nullif(current_setting('{BYTES_SETTING}', true), '');
        matches refcursor;
        entry record;
        answer bytea[] := ARRAY[]::bytea[];
        size bigint := 0;
    BEGIN
        IF most = 0 THEN
            OPEN matches FOR SELECT key, value FROM {ENTRIES_TABLE} WHERE key = ANY (keys) ORDER BY key;
        ELSIF most > 0 THEN
            OPEN matches FOR SELECT key, value FROM {ENTRIES_TABLE}
                WHERE key >= keys[1] AND key < keys[2] ORDER BY key LIMIT most;
        ELSE
            OPEN matches FOR SELECT key, value FROM {ENTRIES_TABLE}
                WHERE key >= keys[1] AND key < keys[2] ORDER BY key DESC LIMIT -most;
        END IF;
        WHILE size < least(enough, {_MAX_RESULT_BYTES}) LOOP
            FETCH matches INTO entry;
            EXIT WHEN NOT FOUND;
            answer := array_append(answer, entry.key);
            answer := array_append(answer, entry.value);
            size := size + length(entry.key) + length(entry.value);
        END LOOP;
        CLOSE matches;
        RETURN answer;
    END $$""",
)
_LIST_RELATIONS: Final = b"""
    SELECT relname FROM pg_namespace LEFT JOIN pg_class ON relnamespace = pg_namespace.oid WHERE nspname = $1"""
_CREATION_LOCK: Final = Statement(b"SELECT pg_advisory_xact_lock(%d, 0)" % LOCK_CLASS)


class Schema:
    def __init__(self, store: str) -> None:
        self.name = f"{_SCHEMA_PREFIX}{store}".encode()
        """Also the name of the store's channel."""
        self._quoted = Identifier(self.name.decode()).as_string()
        self.get = self.format_sql(f"SELECT key, value FROM {ENTRIES_TABLE} WHERE key = ANY ($1::bytea[])")

    def format_sql(self, template: str) -> bytes:
        return template.replace("{schema}", self._quoted).encode()

    async def is_missing(self, connection: Connection) -> bool:
        return not any(await self._list_relations(connection))

    async def create_or_validate(self, connection: Connection, location: str) -> None:
        tables = await self._list_relations(connection)
        if not any(tables):
            tables = await self._list_relations(connection, *connection.begin, _CREATION_LOCK)
            # An empty schema is used as it is, so that the role needs no right to create one.
            creation = () if any(tables) else _CREATE if tables else ("CREATE SCHEMA {schema}", *_CREATE)
            await connection.run(*(Statement(self.format_sql(step)) for step in creation), COMMIT)
            if creation:
                return
        if _FORMAT_TABLE_NAME.encode() not in tables:
            raise UnsupportedDurableFormatError(
                f"The schema {self._quoted} holds something other than a store. Choose another name for {location}."
            )
        [result] = await connection.run(Statement(self.format_sql(f"SELECT max(version) FROM {_FORMAT_TABLE}")))
        if get_integer(result) != FORMAT_VERSION:
            raise UnsupportedDurableFormatError(
                f"The store at {location} has format {get_integer(result)}, and this release reads format "
                f"{FORMAT_VERSION}. Upgrade feltdb_async."
            )

    async def _list_relations(self, connection: Connection, *before: Statement) -> list[bytes]:
        """Return the names of the schema's relations: none if it is missing, and one empty name if it is empty."""
        *_, result = await connection.run(*before, Statement(_LIST_RELATIONS, [self.name]))
        return [get_cell(result, 0, row) for row in range(result.ntuples)]
