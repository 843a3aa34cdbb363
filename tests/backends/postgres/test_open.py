"""URLs, passwords, several stores in one database, and rejected opens."""

import subprocess
import sys
import traceback

import pytest

from feltdb_async import (
    ContractUnsupportedError,
    InvalidRequestError,
    Postgres,
    ServiceUnavailableError,
    UnsupportedDurableFormatError,
    open_db,
)
from tests.support.postgres import PASSWORD

pytestmark = pytest.mark.anyio


def format_error_chain(error):
    chain = [error]
    while earlier := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(earlier)
    return "".join(traceback.format_exception(error)) + repr(chain)


async def test_the_reports_name_the_server_and_never_the_password(server, store, url):
    async with open_db(url.replace("postgresql:", "postgres:") + f"&password={PASSWORD}") as db:
        assert (db.deployment.mode, db.deployment.backend, db.deployment.access) == ("remote", "postgres", "shared")
        assert db.deployment.location == f"postgresql://owner@127.0.0.1:{server.port}/postgres?store={store}"
        assert PASSWORD not in repr([db, db.deployment, Postgres(url), vars(Postgres(url))])


async def test_a_failed_login_says_why_without_the_password(server):
    with pytest.raises(ServiceUnavailableError, match="authentication failed") as caught:
        await open_db(server.url(user="stranger"))
    assert PASSWORD not in format_error_chain(caught.value)


@pytest.mark.parametrize(
    "url_template",
    [
        *(
            f"postgresql://me:{password}@127.0.0.1/db"
            for password in ("{}/x", "x/{}", "x@{}", "x?{}", "{}%zz", "{}%ff")
        ),
        *(f"postgresql://me:{{}}@127.0.0.1/db?{query}" for query in ("nonsense=1", "store=", "store=a&store=b")),
        *(f"postgresql://me:{{}}@127.0.0.1/db?store={name}" for name in ("a%22b", "a'b", "a$$b", "a%0A", "a" * 57)),
        "postgresql://me:{}",
        "postgresql://me:{}@[::1/db",
        "host=127.0.0.1 password={}",
    ],
)
def test_invalid_url_is_rejected_without_revealing_password(url_template):
    with pytest.raises(InvalidRequestError) as caught:
        Postgres(url_template.format(PASSWORD))
    assert PASSWORD not in format_error_chain(caught.value)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "5", True, None])
def test_invalid_timeout_is_rejected(timeout):
    with pytest.raises(InvalidRequestError, match="timeout"):
        Postgres("postgresql://127.0.0.1/db", timeout=timeout)


async def test_exclusive_access_is_rejected(url):
    with pytest.raises(ContractUnsupportedError):
        await open_db(url, access="exclusive")


async def test_stores_in_one_database_are_isolated(server, store):
    names = [f"{store}-a", f"{store}-A"]
    for name in names:
        async with open_db(server.url(name)) as db:
            assert await db.revision() == 0
            await db.collection("things").put("a", {"in": name})
    for name in names:
        async with open_db(server.url(name).replace("127.0.0.1", "localhost")) as db:
            assert (await db.collection("things").get("a")).value == {"in": name}


async def test_a_role_needs_only_an_empty_schema_and_its_commits_are_flushed(server, store):
    server.sql(f"""
        CREATE ROLE {store} LOGIN PASSWORD '{PASSWORD}';
        ALTER ROLE {store} SET synchronous_commit = off;
        ALTER ROLE {store} SET default_transaction_isolation = serializable;
        CREATE SCHEMA feltdb_{store} AUTHORIZATION {store}""")
    async with open_db(server.url(store, user=store)) as db:
        column = "level text DEFAULT current_setting('synchronous_commit')"
        await server.alter(f"SET synchronous_commit = local; ALTER TABLE feltdb_{store}.entries ADD {column}")
        await db.collection("things").put("a", {})
        await db.verify()
    assert server.sql(f"SELECT DISTINCT level FROM feltdb_{store}.entries ORDER BY 1") == [("local",), ("on",)]


async def test_foreign_schema_is_rejected_unmodified(server, store, url):
    server.sql(f"CREATE SCHEMA feltdb_{store} CREATE TABLE mine ()")
    with pytest.raises(UnsupportedDurableFormatError):
        await open_db(url)
    assert server.sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", [f"feltdb_{store}"]) == [("mine",)]


async def test_newer_format_is_rejected(server, store, url):
    await (await open_db(url)).close()
    server.sql(f"UPDATE feltdb_{store}.feltdb_format SET version = 2")
    with pytest.raises(UnsupportedDurableFormatError, match="format 2"):
        await open_db(url)


async def test_a_backup_moves_a_local_store_to_the_server_with_its_transaction_ids(tmp_path, url):
    def commit_order(db):
        tx = db.transaction(transaction_id="order-1")
        tx.put("orders", "1", {"total": 5})
        return tx.commit()

    async with open_db(tmp_path / "store") as local:
        await commit_order(local)
        await local.backup(url)
    async with open_db(url) as db:
        assert (await commit_order(db)).duplicate


def test_without_the_extra_the_package_imports_and_the_error_names_the_extra():
    program = """
import sys
sys.modules["psycopg"] = None
import anyio, feltdb_async
from feltdb_async import *

async def by_url():
    await open_db("postgresql://127.0.0.1/db")

for use in (lambda: feltdb_async.Postgres, lambda: anyio.run(by_url)):
    try:
        use()
    except ContractUnsupportedError as error:
        print(error)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).count("feltdb-async[postgres]") == 2
