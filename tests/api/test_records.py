import copy
import dataclasses
import pickle

import pytest
from fastapi.encoders import jsonable_encoder
from pydantic import TypeAdapter

from feltdb_async import Record, open_db

PLAIN = {"id": "k", "version": 1, "value": {"a": [1]}, "expires_at": None}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (dataclasses.asdict, PLAIN),
        (jsonable_encoder, PLAIN),
        (TypeAdapter(Record[dict]).dump_python, PLAIN),
        (copy.copy, Record(**PLAIN)),
        (copy.deepcopy, Record(**PLAIN)),
        (lambda record: pickle.loads(pickle.dumps(record)), Record(**PLAIN)),
        (repr, repr(Record(**PLAIN))),
        (lambda record: record.value is record.value, True),
        (lambda record: hasattr(record, "values"), False),
    ],
)
async def test_written_record_behaves_as_dataclass(use, expected):
    async with open_db("memory://") as db:
        assert use(await db.collection("c").put("k", {"a": [1]})) == expected
