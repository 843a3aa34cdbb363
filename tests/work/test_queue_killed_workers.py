import random

import anyio
import pytest

from feltdb_async.work import Queue
from tests.support.processes import LOOPS

JOB_COUNT = 5000


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_each_effect_happens_once_though_workers_are_killed(shared_store, programs, anyio_backend):
    def start_worker(n):
        return programs.start("queue_worker", LOOPS[n % 2], shared_store.target)

    async def wait_for_effects(count):
        while await effects.count() < count:
            assert [worker.poll() for worker in workers] == [None] * 4
            await anyio.sleep(0.05)

    rng = random.Random(6)
    async with shared_store.open() as db:
        queue, effects = Queue(db, "q"), db.collection("effects")
        async with db.transaction() as tx:
            for n in range(JOB_COUNT):
                queue.stage(tx, n, max_attempts=100)
        workers = [start_worker(n) for n in range(4)]
        with anyio.fail_after(90):
            for count in sorted(rng.sample(range(100, JOB_COUNT - 1000), 8)):
                await wait_for_effects(count)
                victim = rng.randrange(4)
                workers[victim].kill()
                workers[victim] = start_worker(victim)
            await wait_for_effects(JOB_COUNT)
        programs.close()
        times = {record.id: record.value["times"] async for record in effects.iterate()}
        assert times == {str(n): 1 for n in range(JOB_COUNT)}
        attempts = [job.attempt async for job in queue.iterate("done")]
        assert len(attempts) == JOB_COUNT
        assert max(attempts) > 1, "No worker was killed while it held a claim."
        await db.verify()
