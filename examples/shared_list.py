"""Two processes edit one shopping list. One goes offline for a while, and both end with the same list.

Run it: python examples/shared_list.py

It starts `feltdb serve --sync shared_list:sync_server`, and one process for each device, with a store of its own.
"""

import asyncio
import json
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from feltdb_async import Database, Increment, open_db
from feltdb_async.http import Keys
from feltdb_async.sync import OwnerPolicy, SyncClient, SyncServer, Table

TABLES = [Table("items", bucket="owner")]
USER = "family"
SCRIPT_PATH = Path(__file__).resolve()


async def sync_server(db: Database) -> SyncServer:
    return await SyncServer.open(db, tables=TABLES, policy=OwnerPolicy("owner"))


async def run_device(directory: str) -> None:
    """Execute each command from standard input, then print this device's copy of the list."""
    url, token = (await asyncio.to_thread(input)).split()
    online = True
    async with (
        open_db(directory) as db,
        await SyncClient.open(
            db, url, token=token, tables=TABLES, buckets={"owner": USER}, is_online=lambda: online
        ) as client,
    ):
        items = client.collection("items")
        while line := await asyncio.to_thread(sys.stdin.readline):
            match line.split():
                case ["add", name]:
                    await items.insert(name, {"owner": USER, "quantity": 1, "bought": False})
                case ["more", name]:
                    await items.update(name, {"quantity": Increment(1)})
                case ["tick", name]:
                    await items.update(name, {"bought": True})
                case ["go", state]:
                    online = state == "online"
            # An application would run `client.run()` in a task. An explicit sync makes the output deterministic.
            await client.sync()
            item_labels = [
                f"{item.value['quantity']} {item.id}{' (bought)' * item.value['bought']}"
                async for item in items.iterate()
            ]
            print(json.dumps([item_labels, await client.outbox_depth()]), flush=True)


@asynccontextmanager
async def start_python(*arguments: str, is_server: bool = False) -> AsyncIterator[asyncio.subprocess.Process]:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, cwd=SCRIPT_PATH.parent, stdin=pipe, stdout=pipe, stderr=pipe if is_server else None
    )
    try:
        yield process
    finally:
        if is_server:
            process.terminate()
        assert process.stdin
        process.stdin.close()
        await process.communicate()


COMMANDS = [
    ("laptop", "add milk"),
    ("phone", "go online"),
    ("phone", "go offline"),
    ("phone", "more milk"),
    ("phone", "add bread"),
    ("laptop", "more milk"),
    ("laptop", "tick milk"),
    ("laptop", "add eggs"),
    ("phone", "go online"),
    ("laptop", "look"),
]


async def main(directory: Path) -> None:
    async with open_db(directory / "server") as db:
        token = await Keys(db).create(USER, ["sync"])
    serve_arguments = ["serve", str(directory / "server"), "--port", "0", "--sync", "shared_list:sync_server"]
    async with (
        start_python("-m", "feltdb_async.cli", *serve_arguments, is_server=True) as server,
        start_python(str(SCRIPT_PATH), str(directory / "laptop")) as laptop,
        start_python(str(SCRIPT_PATH), str(directory / "phone")) as phone,
    ):
        assert server.stderr
        url = (await server.stderr.readline()).decode().split()[-1]
        devices = {"laptop": laptop, "phone": phone}
        for process in devices.values():
            assert process.stdin
            process.stdin.write(f"{url} {token}\n".encode())
        for name, command in COMMANDS:
            process = devices[name]
            assert process.stdin
            assert process.stdout
            process.stdin.write(f"{command}\n".encode())
            item_labels, outbox_depth = json.loads(await process.stdout.readline())
            print(f"{name:<7}{command:<12}{outbox_depth} queued: {', '.join(item_labels)}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(run_device(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            asyncio.run(main(Path(temporary_directory)))
