"""The server responds to the recorded requests of each released client as that release's server did."""

import json

import pytest

from tests.formats.exchanges import DIRECTORY, replay_exchanges

pytestmark = pytest.mark.anyio


@pytest.fixture(params=sorted(DIRECTORY.glob("*.json")), ids=lambda path: path.stem)
def recording(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


async def test_server_responds_as_recorded(recording):
    _, mismatches = await replay_exchanges(recording["exchanges"], recording["generated"].__contains__)
    assert mismatches == []


async def test_replay_detects_a_different_response(recording):
    exchanges = [exchange for exchange in recording["exchanges"] if exchange["method"] != "DELETE"]
    _, mismatches = await replay_exchanges(exchanges, recording["generated"].__contains__)
    assert (404, 200) in [mismatch[-2:] for mismatch in mismatches]
