"""One of several writing processes is killed repeatedly. FELTDB_KILLS sets the number of kills for each backend."""

import os
import random
import time
from itertools import count

import anyio
import pytest

from tests.programs.compacting_writer import enter
from tests.support.processes import LOOPS, Programs

KILLS = int(os.environ.get("FELTDB_KILLS", "8"))
# Each store is compacted all the time, so a long run takes many small ones.
KILLS_PER_STORE = 8


class Writer:
    """A process whose output goes to a file, so that it never waits for the test."""

    def __init__(self, programs, store, directory, number):
        self.name = f"w{number}"
        self._log = directory / self.name
        with self._log.open("wb") as log:
            self.process = programs.start("compacting_writer", LOOPS[number % 2], store.target, self.name, stdout=log)

    def read_steps(self):
        return self._log.read_text().split()

    def acknowledged(self):
        return [f"{self.name}/{step}" for step in self.read_steps() if step.isdigit()]

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition(self):
            assert self.process.poll() is None and time.monotonic() < deadline
            time.sleep(0.0005)

    def wait_for_a_commit(self):
        before = len(self.acknowledged())
        self.wait_until(lambda writer: len(writer.acknowledged()) > before)

    def kill(self):
        assert self.process.poll() is None
        self.process.kill()
        self.process.wait()


async def verify_store(store, writers):
    async with store.open() as db:
        await db.verify()
        stored = {record.id: record.value["text"] async for record in db.collection("entries").iterate()}
        assert stored == {id: id * 20 for id in stored}
        assert (await db.collection("totals").get("entries")).value == {"n": len(stored)}
        acknowledged = {id for writer in writers for id in writer.acknowledged()}
        in_flight = {f"{writer.name}/{len(writer.acknowledged())}" for writer in writers}
        assert acknowledged <= stored.keys() <= acknowledged | in_flight
        for id in in_flight:
            assert (await enter(db, id)).duplicate == (id in stored)
        assert (await db.collection("totals").get("entries")).value == {"n": len(acknowledged | in_flight)}


async def create_store(store):
    async with store.open() as db:
        await db.collection("entries").create_index("writer")


@pytest.mark.parametrize("seed", range(-(-KILLS // KILLS_PER_STORE)))
def test_killed_writer_loses_no_commit_and_blocks_no_other_writer(shared_store, tmp_path, seed):
    rng, numbers = random.Random(seed), count()
    anyio.run(create_store, shared_store)
    with Programs() as programs:
        living, dead = [Writer(programs, shared_store, tmp_path, next(numbers)) for _ in range(3)], []
        for kill in range(KILLS_PER_STORE):
            victim = living.pop(rng.randrange(2))
            victim.wait_for_a_commit()
            if kill % 2:
                victim.wait_until(lambda writer: writer.read_steps()[-1] == "compacting")
            time.sleep(rng.uniform(0, 0.005))
            victim.kill()
            dead.append(victim)
            for survivor in living:
                survivor.wait_for_a_commit()
            living.append(Writer(programs, shared_store, tmp_path, next(numbers)))
        for writer in living:
            writer.kill()
    anyio.run(verify_store, shared_store, dead + living)
