import json
import os
import sys

import pytest

from feltdb_async import open_db
from tests.programs.inject_io_faults import pay

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform != "linux", reason="injects faults into Linux calls")]


@pytest.mark.parametrize(
    ("failing_calls", "codes"),
    [(1, {"STORAGE_FULL", "STORAGE_SYNC_FAILED"}), (1000, {"STORAGE_FULL", "DURABILITY_FAILURE"})],
)
async def test_each_storage_error_is_true_after_a_crash_and_a_retry_applies_once(
    programs, library, tmp_path, anyio_backend, failing_calls, codes
):
    environment = os.environ | {"LD_PRELOAD": library}
    process = programs.start("inject_io_faults", anyio_backend, tmp_path, failing_calls, env=environment)
    outcomes = [json.loads(line) for line in process.stdout]
    assert process.wait() == 0
    assert {code for _, code, _, _ in outcomes} == {"ok", *codes}
    for target, code, committed, later in outcomes:
        async with open_db(target) as db:
            things = db.collection("things")
            applied = await things.get("note") is not None
            assert (await things.get("total")).value == {"n": int(applied)}
            if code == "DURABILITY_FAILURE":
                assert (committed, later) == ("unknown", "RECOVERY_REQUIRED")
            else:
                assert applied == committed, (target, code)
            assert (await pay(db)).duplicate == applied
            assert (await things.get("total")).value == {"n": 1}
            await db.verify()
