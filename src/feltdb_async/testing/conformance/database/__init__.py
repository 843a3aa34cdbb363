"""Conformance tests of the public API, with one module for each topic."""

from feltdb_async.testing.conformance.database.agents import AgentsContract
from feltdb_async.testing.conformance.database.anomalies import AnomaliesContract
from feltdb_async.testing.conformance.database.cancellation import CancellationContract
from feltdb_async.testing.conformance.database.content import ContentContract
from feltdb_async.testing.conformance.database.contracts import ContractsContract
from feltdb_async.testing.conformance.database.expiry import ExpiryContract
from feltdb_async.testing.conformance.database.feed import FeedContract
from feltdb_async.testing.conformance.database.fences import FencesContract
from feltdb_async.testing.conformance.database.indexes import IndexesContract
from feltdb_async.testing.conformance.database.leases import LeasesContract
from feltdb_async.testing.conformance.database.limits import LimitsContract
from feltdb_async.testing.conformance.database.maintenance import MaintenanceContract
from feltdb_async.testing.conformance.database.models import ModelsContract
from feltdb_async.testing.conformance.database.nested_changes import NestedChangesContract
from feltdb_async.testing.conformance.database.paths import PathsContract
from feltdb_async.testing.conformance.database.queries import QueriesContract
from feltdb_async.testing.conformance.database.queues import QueuesContract
from feltdb_async.testing.conformance.database.races import RacesContract
from feltdb_async.testing.conformance.database.records import RecordsContract
from feltdb_async.testing.conformance.database.reports import ReportsContract
from feltdb_async.testing.conformance.database.snapshots import SnapshotsContract
from feltdb_async.testing.conformance.database.transact import TransactContract
from feltdb_async.testing.conformance.database.transaction_ids import TransactionIdsContract
from feltdb_async.testing.conformance.database.transactions import TransactionsContract
from feltdb_async.testing.conformance.database.transforms import TransformsContract
from feltdb_async.testing.conformance.database.values import ValuesContract
from feltdb_async.testing.conformance.database.versions import VersionsContract


class DatabaseContract(
    RecordsContract,
    ValuesContract,
    TransformsContract,
    NestedChangesContract,
    VersionsContract,
    TransactionsContract,
    TransactionIdsContract,
    SnapshotsContract,
    QueriesContract,
    PathsContract,
    IndexesContract,
    FeedContract,
    ExpiryContract,
    ContractsContract,
    FencesContract,
    TransactContract,
    AnomaliesContract,
    LimitsContract,
    CancellationContract,
    ModelsContract,
    MaintenanceContract,
    RacesContract,
    ReportsContract,
    AgentsContract,
    LeasesContract,
    QueuesContract,
    ContentContract,
):
    """Tests of the database API, on each installed event loop.

    Subclass it and override the `target` fixture to return a target for `open_db`. Backend authors subclass
    `BackendContract`, which includes these tests.
    """
