"""The time, memory and disk that one large blob takes: `python -m benchmarks.content [sqlite|file] [MiB]`."""

import os
import resource
import sys
import tempfile
import time
from functools import partial

import anyio

from feltdb_async import open_db
from feltdb_async.work import Content

MIB = 1024 * 1024


def print_step(step: str, start_time: float) -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (MIB if sys.platform == "darwin" else 1024)
    print(f"{step:8}{time.perf_counter() - start_time:6.1f} s   peak RSS {peak:.0f} MiB")
    return time.perf_counter()


async def main(backend: str = "sqlite", mebibytes: str = "1024") -> None:
    with tempfile.TemporaryDirectory() as directory:
        async with open_db({"sqlite": f"sqlite:///{directory}/blobs.db", "file": directory}[backend]) as db:
            content, start_time = Content(db), time.perf_counter()
            blob = await content.put(os.urandom(MIB) for _ in range(int(mebibytes)))
            start_time = print_step("put", start_time)
            byte_count = sum([len(chunk) async for chunk in content.stream(blob.hash)])
            start_time = print_step("read", start_time)
            print(f"{byte_count / MIB:.0f} MiB read, {(await db.size() or 0) / MIB:.0f} MiB on disk")
            await content.release(blob.hash)
            print_step("release", start_time)


if __name__ == "__main__":
    anyio.run(partial(main, *sys.argv[1:]))
