"""The errors of agent state."""

from feltdb_async.errors import FeltDBError


class TaskStateError(FeltDBError):
    """The current state of the task does not allow the call. Nothing was written."""

    code = "TASK_STATE_CONFLICT"
    status = 409


class UncertainIntentsError(TaskStateError):
    """The task cannot complete while an intent has no outcome."""

    code = "UNCERTAIN_INTENTS"


class StaleHandoffError(TaskStateError):
    """The handoff was already claimed, or the task has changed since the offer."""

    code = "STALE_HANDOFF"
