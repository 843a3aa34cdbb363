"""Records, inside a commit, how that commit affects the client's attachments.

A commit procedure cannot retain a blob. For a cell without a reference record it writes a link instead, with the same
id and fields. `BlobTransfers` converts the link to a reference if the blob is stored locally. No blob is freed while a
link has its hash.

In addition to its cell and hash, a client's reference record has these fields:

- `unsent`: the server may lack the blob. `attempts` and `error` describe the failed uploads.
- `probe`: the blob was transferred before a server restore, so the server may still have it.
- `waived`: no upload is needed unless the row has the hash, since this client replaced or journaled the blob.
- `rejections`: the ids of the journal entries that reference the blob.
- `spared_until`: the end of the grace period of an `attach` in progress.
"""

from typing import Final

from feltdb_async.core.encoding.identifiers import SystemName
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.procedure import ProcedureContext
from feltdb_async.sync.blob_references import CLIENT_BLOB_REFERENCES, Cell

LINKS: Final = SystemName("_felt.sync.attachment_links")

UPLOAD_REQUIRED: Final[Value] = {"unsent": True, "probe": False, "waived": False, "attempts": 0, "error": None}


def require_upload(context: ProcedureContext, cell: Cell, hash: str) -> ReadPlan[None]:
    """Record that a local write has put `hash` into `cell`."""
    return _annotate(context, cell, hash, UPLOAD_REQUIRED)


def waive_upload(context: ProcedureContext, cell: Cell, hash: str) -> ReadPlan[None]:
    """Record that a local write has removed `hash` from `cell`."""
    return _annotate(context, cell, hash, {"waived": True}, create_link=False)


def retain_for_rejection(context: ProcedureContext, cell: Cell, hash: str, mutation_id: str) -> ReadPlan[None]:
    """Keep the blob `hash` until the journal entry `mutation_id` is dismissed."""
    return _annotate(context, cell, hash, {"waived": True}, mutation_id)


def _annotate(
    context: ProcedureContext,
    cell: Cell,
    hash: str,
    fields: Value,
    rejection_id: str | None = None,
    create_link: bool = True,
) -> ReadPlan[None]:
    reference_name, link_name = [
        (collection, cell.make_reference_id(hash)) for collection in (CLIENT_BLOB_REFERENCES, LINKS)
    ]
    yield from context.load([reference_name, link_name])
    reference, link = context.get(reference_name), context.get(link_name)
    if rejection_id is not None:
        fields = {**fields, "rejections": [*(link or reference or {}).get("rejections", ()), rejection_id]}
    if reference is not None:
        context.put(reference_name, reference | fields)
    if link is not None or (reference is None and create_link):
        context.put(link_name, (link or cell.make_reference(hash)) | fields)
