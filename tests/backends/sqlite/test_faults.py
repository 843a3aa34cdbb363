import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="injects faults into Linux system calls")

ATTEMPT = """
def attempt(action):
    try:
        action()
        print("ok", flush=True)
    except errors.FeltDBError as error:
        print(error.code, flush=True)
"""
BATCHES = ['{b"k": b"v"}', '{b"k": b"v" * 100_000, b"gone": None}']


@pytest.fixture
def crash_after(run_program, library):
    def run_with_faults(program, suffix="-wal"):
        program = ATTEMPT + textwrap.dedent(program) + "\nos._exit(0)"
        return run_program(program, LD_PRELOAD=library, FAIL_SUFFIX=suffix)

    return run_with_faults


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("earlier_commits", [0, 1])
def test_batch_whose_flush_failed_is_absent_after_crash(crash_after, open_store, batch, earlier_commits):
    assert crash_after(f"""
        store = open_store()
        for _ in range({earlier_commits}): increment(store)
        os.environ["FAIL_FLUSHES"] = "1"
        attempt(lambda: put(store, {batch}))
    """) == ["STORAGE_SYNC_FAILED"]
    assert open_store().get([b"k", b"n"]) == [None, b"1" if earlier_commits else None]


def test_batch_whose_rollback_failed_has_unknown_outcome(crash_after):
    assert crash_after("""
        store = open_store()
        increment(store)
        os.environ["FAIL_FLUSHES"] = "2"
        attempt(lambda: increment(store))
        attempt(lambda: increment(store))
        store.close()
        attempt(lambda: increment(open_store()))
    """) == ["DURABILITY_FAILURE", "RECOVERY_REQUIRED", "ok"]


@pytest.mark.parametrize("batch", BATCHES)
def test_full_disk_rejects_commits_and_compaction_until_space_is_freed(crash_after, open_store, path, batch):
    assert crash_after(f"""
        store = open_store()
        increment(store)
        os.environ["FAIL_WRITES"] = "1"
        attempt(lambda: put(store, {batch}))
        attempt(store.compact)
        attempt(store.check)
        del os.environ["FAIL_WRITES"]
        attempt(lambda: increment(store))
    """) == ["STORAGE_FULL", "STORAGE_FULL", "ok", "ok"]
    assert open_store().get([b"k", b"n"]) == [None, b"2"]


def test_a_full_disk_lets_a_crashed_store_be_opened_and_read(crash_after, run_program, path):
    run_program("increment(open_store()); os._exit(0)")
    path.with_name("app.db-answered").unlink()
    program = 'os.environ["FAIL_WRITES"] = "1"; print(int(open_store().get([b"n"])[0]))'
    assert crash_after(program) == ["1"]


def test_full_disk_leaves_no_partially_created_store(crash_after, open_store, path):
    assert crash_after('os.environ["FAIL_WRITES"] = "1"; attempt(open_store)', "-new") == ["STORAGE_FULL"]
    assert sorted(file.name for file in path.parent.iterdir()) == ["app.db-access", "app.db-lock"]
    assert open_store().get([b"n"]) == [None]


def test_a_failed_checkpoint_flush_keeps_the_wal_and_is_not_retried(crash_after, open_store, path):
    program = """
        store = open_store()
        os.environ["FAIL_FLUSHES"] = "1"
        attempt(lambda: put(store, {b"k": b"v" * 9_000_000}))
        attempt(lambda: increment(store))
        store.close()
    """
    assert crash_after(program, "app.db") == ["ok", "RECOVERY_REQUIRED"]
    assert path.with_name("app.db-wal").stat().st_size > 9_000_000
    assert open_store().get([b"k"]) == [b"v" * 9_000_000]


def test_write_past_file_size_limit_is_rejected_and_not_stored(run_program, open_store):
    assert run_program(
        ATTEMPT
        + textwrap.dedent("""
            import resource
            store = open_store()
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            attempt(lambda: put(store, {b"k": b"v" * 200_000}))
            attempt(lambda: increment(store))
            os._exit(0)
        """)
    ) == ["STORAGE_WRITE_FAILED", "ok"]
    assert open_store().get([b"k", b"n"]) == [None, b"1"]


def test_killed_writer_loses_no_acknowledged_commit(start_program, open_store):
    writer = start_program("store = open_store()\nwhile True: increment(store); print(flush=True)")
    for _ in range(200):
        writer.stdout.readline()
    writer.kill()
    acknowledged_count = 200 + len(writer.stdout.read())
    writer.wait()
    store = open_store(access="exclusive")
    assert int(store.get([b"n"])[0]) in (acknowledged_count, acknowledged_count + 1)
    store.check()


def test_wal_restarts_after_it_fills_the_disk(run_program):
    outcomes = run_program(
        ATTEMPT
        + textwrap.dedent("""
            import resource
            store = open_store()
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            for _ in range(100): attempt(lambda: increment(store))
        """)
    )
    assert 0 < outcomes.count("STORAGE_WRITE_FAILED") == 100 - outcomes.count("ok") < 10
