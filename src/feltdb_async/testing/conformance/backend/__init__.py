"""Conformance tests of the backend interface."""

from feltdb_async.testing.conformance.backend.atomicity import AtomicityTests
from feltdb_async.testing.conformance.backend.data import DataTests
from feltdb_async.testing.conformance.backend.durability import DurabilityTests
from feltdb_async.testing.conformance.backend.isolation import IsolationTests
from feltdb_async.testing.conformance.backend.resources import ResourceTests
from feltdb_async.testing.conformance.backend.sharing import SharingTests
from feltdb_async.testing.conformance.database import DatabaseContract


class BackendContract(
    DatabaseContract, ResourceTests, DurabilityTests, SharingTests, AtomicityTests, IsolationTests, DataTests
):
    """Tests of the backend interface and of the database API over it, on each installed event loop.

    Subclass it and override the `make_backend` fixture. Tests of features that the backend does not declare
    are skipped.

    ```python
    class TestMyBackend(BackendContract):
        @pytest.fixture
        def make_backend(self, tmp_path):
            return functools.partial(MyBackend, tmp_path / "store")
    ```
    """
