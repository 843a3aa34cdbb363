import os

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def test_child_cannot_use_parent_handle_and_its_exit_has_no_effect(run_program, open_store):
    assert run_program("""
        store = open_store()
        increment(store)
        view = store.view()
        if not os.fork():
            for use in (lambda: increment(store), lambda: store.get_nowait(b"n"), lambda: view.get([b"n"])):
                try:
                    use()
                except errors.DatabaseClosedError:
                    print("rejected")
            view.close()
            store.close()
            sys.exit()
        os.wait()
        increment(store)
        print(int(view.get([b"n"])[0]), flush=True)
        os._exit(0)
    """) == ["rejected", "rejected", "rejected", "1"]
    assert open_store().get([b"n"]) == [b"2"]


def test_child_that_outlives_parent_handle_does_not_modify_later_wal(run_program, open_store):
    run_program("""
        store = open_store()
        increment(store)
        wait, go = os.pipe()
        child = os.fork()
        if not child:
            os.read(wait, 1)
            sys.exit()
        store.close()
        if not os.fork():
            increment(open_store())
            os._exit(0)
        os.wait()
        os.write(go, b"x")
        os.waitpid(child, 0)
    """)
    assert open_store(access="exclusive").get([b"n"]) == [b"2"]


def test_child_that_reopens_store_keeps_its_commits_when_parent_closes(run_program, open_store):
    run_program("""
        store = open_store()
        increment(store)
        view = store.view()
        (child_waits, to_child), (parent_waits, to_parent) = os.pipe(), os.pipe()
        if not os.fork():
            store.open("shared")
            increment(store)
            os.write(to_parent, b"x")
            os.read(child_waits, 1)
            increment(store)
            os._exit(0)
        os.close(to_parent)
        os.read(parent_waits, 1)
        store.close()
        os.write(to_child, b"x")
        os.wait()
    """)
    assert open_store().get([b"n"]) == [b"3"]


def test_forks_during_concurrent_reads_and_writes_lose_no_commit(run_program, open_store):
    (expected,) = run_program("""
        import threading
        store, stop, done = open_store(), threading.Event(), []

        def write():
            while not stop.is_set():
                increment(store)
                put(store, {b"large": os.urandom(50_000), b"gone": None})
                done.append(1)

        def read():
            while not stop.wait(0.0001):
                store.get([b"n", b"large"])

        threads = [threading.Thread(target=write), threading.Thread(target=read)]
        for thread in threads:
            thread.start()
        for _ in range(12):
            if not os.fork():
                own = open_store()
                for _ in range(10):
                    increment(own)
                own.close()
                os._exit(0)
        assert [os.wait()[1] for _ in range(12)] == [0] * 12
        stop.set()
        for thread in threads:
            thread.join()
        print(len(done) + 120)
    """)
    store = open_store()
    assert store.get([b"n"]) == [expected.encode()]
    store.check()
