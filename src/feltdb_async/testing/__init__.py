"""Test utilities: conformance tests for backend authors, and fault injection and a manual clock for applications.

Only `BackendContract` and `DatabaseContract` need the `testing` extra.
"""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from feltdb_async.errors import ContractUnsupportedError
from feltdb_async.testing.clock import ManualClock
from feltdb_async.testing.faults import Faults, with_faults
from feltdb_async.testing.urls import backend_at

__all__ = ["Faults", "ManualClock", "backend_at", "with_faults"]

# Register before the contracts are imported, so that pytest shows the values in a failed assertion.
if _pytest := sys.modules.get("pytest"):
    _pytest.register_assert_rewrite(f"{__name__}.conformance")

if TYPE_CHECKING:
    from feltdb_async.testing.conformance.backend import BackendContract as BackendContract
    from feltdb_async.testing.conformance.database import DatabaseContract as DatabaseContract
else:

    def __getattr__(name):
        if name not in ("BackendContract", "DatabaseContract"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if find_spec("pytest") is None:
            raise ContractUnsupportedError('The conformance kit needs pytest. Install "feltdb-async[testing]".')
        from feltdb_async.testing.conformance.backend import BackendContract
        from feltdb_async.testing.conformance.database import DatabaseContract

        return BackendContract if name == "BackendContract" else DatabaseContract
