"""Write and load the fixture archives: python -m tests.formats.archives

Run it once for each new format version, with that version's build. A released archive is never written again.
An archive holds a `server` store, its sync `client` store, and the generated values in `values.json`.
"""

import json
import shutil
import tempfile
from pathlib import Path

import anyio

from feltdb_async import dump, open_db, restore
from tests.formats.feature_sample import write_stores
from tests.formats.sample import WRITTEN_AT
from tests.support import postgres

DIRECTORY = Path(__file__).parent / "archives"
KINDS = ("file", "sqlite", "postgres", "dump")
ROLES = ("server", "client")


def get_target(kind, directory, role):
    return f"sqlite:///{directory / role}.db" if kind == "sqlite" else str(directory / role)


async def load_archive(name, directory, postgres_server=None):
    """Unpack an archive, and return the server's target, the client's target and the generated values."""
    shutil.unpack_archive(DIRECTORY / f"{name}.tar.xz", directory)
    kind = name.partition("-")[0]
    targets = [get_target(kind, directory, role) for role in ROLES]
    if kind == "dump":
        for role, target in zip(ROLES, targets, strict=True):
            async with await anyio.open_file(directory / f"{role}.jsonl", encoding="utf-8") as lines:
                await restore(target, lines)
    if kind == "postgres":
        postgres_server.sql("DROP SCHEMA IF EXISTS feltdb_server, feltdb_client CASCADE")
        postgres_server.sql((directory / "stores.sql").read_text())
        targets = [postgres_server.url(role) for role in ROLES]
    return *targets, json.loads((directory / "values.json").read_text())


async def write_archive(kind, directory, postgres_server):
    if kind == "postgres":
        targets = [postgres_server.url(role) for role in ROLES]
    else:
        targets = ["memory://" if kind == "dump" else get_target(kind, directory, role) for role in ROLES]
    async with (
        open_db(targets[0], clock=WRITTEN_AT.timestamp) as server_db,
        open_db(targets[1], clock=WRITTEN_AT.timestamp) as client_db,
    ):
        (directory / "values.json").write_text(json.dumps(await write_stores(server_db, client_db), indent=2))
        if kind == "dump":
            for role, db in zip(ROLES, (server_db, client_db), strict=True):
                (directory / f"{role}.jsonl").write_text("".join([text async for text in dump(db)]), encoding="utf-8")
    if kind == "postgres":
        (directory / "stores.sql").write_text(postgres_server.dump_schemas("feltdb_*"))
    name = f"{kind}-{server_db.deployment.format_version}"
    if (DIRECTORY / f"{name}.tar.xz").exists():
        raise FileExistsError(f"The archive {name} exists. Delete it first, if its format is unreleased.")
    shutil.make_archive(DIRECTORY / name, "xztar", directory, owner="root", group="root")


def main():
    with postgres.Server() as postgres_server:
        for kind in KINDS:
            with tempfile.TemporaryDirectory() as directory:
                anyio.run(write_archive, kind, Path(directory), postgres_server)


if __name__ == "__main__":
    main()
