"""Fixtures shared by the backend conformance tests."""

import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack
from typing import Any

import pytest

from feltdb_async.backends import Access, AsyncBackend, BlockingBackend
from feltdb_async.testing import counter
from feltdb_async.testing.conformance.database.base import ContractBase
from feltdb_async.testing.handle import BackendHandle, start_thread

type MakeBackend = Callable[[], BlockingBackend | AsyncBackend]
type OpenHandle = Callable[[Access], BackendHandle]


class CounterProcess:
    """A worker process that increments the counter in each turn."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout is not None
        self._process = process
        self._output = process.stdout
        self._turn_count = 0

    def wait_for_turns(self, turn_count: int) -> None:
        for _ in range(turn_count):
            assert self._output.readline(), "The backend failed in another process. See the captured stderr."
            self._turn_count += 1

    def kill(self) -> int:
        """Kill the process, and return the number of turns that it acknowledged."""
        self._process.kill()
        self._process.wait()
        return self._turn_count + len(self._output.readlines())


type StartCounterProcess = Callable[[Access], CounterProcess]
type StartWorker = Callable[[list[str], Access], subprocess.Popen[bytes]]


class BackendTestBase(ContractBase):
    # Increase it for a store with high latency, or decrease it to see a failure sooner.
    read_timeout_seconds = 10.0

    @pytest.fixture
    def make_backend(self) -> MakeBackend:
        """Return a factory of backend objects for the test's own store, which is initially empty.

        A durable backend's factory is pickled for another process, so use `functools.partial`, not a lambda.
        A volatile backend's factory may return the same object each time.
        """
        raise NotImplementedError("Override the `make_backend` fixture to return a function that makes your backend.")

    @pytest.fixture
    def target(self, make_backend: MakeBackend) -> Any:
        return make_backend()

    @pytest.fixture(autouse=True)
    def _skip_undeclared_event_loop(self, target: Any, anyio_backend_name: str) -> None:
        if isinstance(target, AsyncBackend) and anyio_backend_name not in target.event_loops:
            pytest.skip(f"The backend's event_loops does not include {anyio_backend_name}.")

    @pytest.fixture
    def loop_name(self, request: pytest.FixtureRequest, target: Any, anyio_backend_name: str) -> str:
        """Return the name of the event loop for a test that calls the backend directly."""
        call_spec = getattr(request.node, "callspec", None)
        if isinstance(target, BlockingBackend) and call_spec and call_spec.indices.get("anyio_backend"):
            pytest.skip("This rule uses no event loop on a BlockingBackend, so it runs only under the first one.")
        return anyio_backend_name

    @pytest.fixture
    def access(self, target: Any, open_options: dict[str, Any]) -> Access:
        access: Access = open_options.get("access") or target.access_modes[0]
        return access

    @pytest.fixture
    def opened(self, make_backend: MakeBackend, loop_name: str) -> Iterator[OpenHandle]:
        """Return a function that opens another backend object on the store."""
        with ExitStack() as handles:

            def opened(access: Access) -> BackendHandle:
                handle = BackendHandle(make_backend(), loop_name)
                handles.callback(handle.release)
                handle.open(access)
                return handle

            yield opened

    @pytest.fixture
    def handle(self, opened: OpenHandle, access: Access) -> BackendHandle:
        return opened(access)

    @pytest.fixture
    def start_worker(self, make_backend: MakeBackend, target: Any, loop_name: str) -> Iterator[StartWorker]:
        """Return a function that starts a worker process, whose program calls `load_worker_handle`."""
        if not target.durable:
            pytest.skip("The backend does not declare that it is durable.")
        try:
            pickled_factory = pickle.dumps(make_backend)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            advice = "Return functools.partial(MyBackend, ...), with a class that can be imported"
            pytest.fail(f"`make_backend` cannot be sent to another process. {advice}: {error}", pytrace=False)
        with ExitStack() as processes:

            def start_worker(command: list[str], access: Access) -> subprocess.Popen[bytes]:
                process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
                processes.enter_context(process)
                processes.callback(process.kill)
                assert process.stdin is not None
                with process.stdin:
                    pickle.dump((sys.path, pickled_factory, access, loop_name), process.stdin)
                return process

            yield start_worker

    @pytest.fixture
    def start_counting(self, start_worker: StartWorker) -> StartCounterProcess:
        return lambda access: CounterProcess(start_worker([sys.executable, "-m", counter.__name__], access))

    def _call_with_timeout[T](self, function: Callable[[], T], rule: str) -> T:
        """Call `function` on a new thread. An error or a timeout is a violation of `rule`."""
        future = start_thread(function)
        timeout = self.read_timeout_seconds
        assert wait([future], timeout).done, f"{rule} A call did not return within {timeout:g} s."
        if (error := future.exception()) is not None:
            raise AssertionError(f"{rule} A call raised {error!r}.") from error
        return future.result()


def require_access(backend: Any, access: Access) -> None:
    if access not in backend.access_modes:
        pytest.skip(f"The backend does not declare {access} access.")
