"""Measures a large store's memory use and open time: `python -m benchmarks.footprint File 500000`."""

import argparse
import asyncio
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

import psutil
from msgspec import msgpack

from benchmarks.driver import WrongResultError
from benchmarks.engines.feltdb import BACKENDS, open_store
from benchmarks.records import make_record, make_record_id

BATCH_SIZE = 1000


async def populate_store(engine: str, directory: Path, records: int) -> None:
    async with open_store(engine, directory) as store:
        for start in range(0, records, BATCH_SIZE):
            await store.load(
                {id: make_record(id) for id in map(make_record_id, range(start, min(start + BATCH_SIZE, records)))}
            )


async def open_and_read(engine: str, directory: Path, records: int) -> tuple[float, int]:
    """Return the open time in seconds, and the RSS growth in bytes after reading every record."""
    before, started = psutil.Process().memory_info().rss, perf_counter()
    async with open_store(engine, directory) as store:
        seconds = perf_counter() - started
        for id in map(make_record_id, range(records)):
            if await store.get(id) is None:
                raise WrongResultError(f"{engine} lost {id}")
        return seconds, psutil.Process().memory_info().rss - before


def measure(engine: str, directory: Path, records: int) -> tuple[float, int]:
    return asyncio.run(open_and_read(engine, directory, records))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.footprint", description=__doc__)
    parser.add_argument("engine", choices=BACKENDS)
    parser.add_argument("records", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as directory:
        arguments = options.engine, Path(directory), options.records
        asyncio.run(populate_store(*arguments))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            seconds, rss_growth = executor.submit(measure, *arguments).result()
    bytes_per_record, value_bytes = rss_growth / options.records, len(msgpack.encode(make_record(make_record_id(0))))
    print(
        f"Opens in {seconds:.2f} s, and takes {rss_growth / 2**20:,.0f} MiB: "
        f"{bytes_per_record:,.0f} bytes for a value of {value_bytes}."
    )


if __name__ == "__main__":
    main()
