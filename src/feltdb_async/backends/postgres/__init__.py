"""The Postgres backend. Importing it needs the `postgres` extra."""

from feltdb_async.extras import require_extra

with require_extra("postgres", "The Postgres backend"):
    import psycopg  # noqa: F401

from feltdb_async.backends.postgres.backend import Postgres

__all__ = ["Postgres"]
