"""Leases, queues, agent state and blobs, all stored as ordinary records and written with ordinary transactions."""

from feltdb_async.errors import LeaseLostError
from feltdb_async.work.agents.errors import StaleHandoffError, TaskStateError, UncertainIntentsError
from feltdb_async.work.agents.ownership import Ownership
from feltdb_async.work.agents.state import AgentState
from feltdb_async.work.agents.views import Checkpoint, Handoff, Intent, Pin, Resumption, Task, TaskStatus
from feltdb_async.work.content import Blob, Content
from feltdb_async.work.jobs import Job, JobInfo, JobState
from feltdb_async.work.leases import Lease, Leases
from feltdb_async.work.queue import Queue, queue_names

__all__ = [
    "AgentState",
    "Blob",
    "Checkpoint",
    "Content",
    "Handoff",
    "Intent",
    "Job",
    "JobInfo",
    "JobState",
    "Lease",
    "LeaseLostError",
    "Leases",
    "Ownership",
    "Pin",
    "Queue",
    "Resumption",
    "StaleHandoffError",
    "Task",
    "TaskStateError",
    "TaskStatus",
    "UncertainIntentsError",
    "queue_names",
]
