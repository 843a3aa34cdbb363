"""What a plugin declares is validated before it is opened."""

import math

import anyio
import pytest

from feltdb_async import ContractUnsupportedError, Memory, open_db
from feltdb_async.backends import BlockingBackend
from feltdb_async.testing import with_faults
from tests.support.backends import AsyncBackendAdapter, FaultInjectingBackend

pytestmark = pytest.mark.anyio

DECLARATIONS = {"name": "plugin", "location": "plugin://", "durable": False}


class UndeclaredBackend(BlockingBackend):
    def open(self, access):
        raise OSError("the store is unreachable")

    close = view = turn = None


@pytest.mark.parametrize("missing_names", [["name"], ["location"], ["durable"], [*DECLARATIONS]])
async def test_a_missing_declaration_is_named(missing_names):
    backend = UndeclaredBackend()
    vars(backend).update({name: value for name, value in DECLARATIONS.items() if name not in missing_names})
    message = f"UndeclaredBackend does not declare {', '.join(missing_names)}\\."
    with pytest.raises(ContractUnsupportedError, match=message):
        await open_db(backend)
    with pytest.raises(ContractUnsupportedError, match=message):
        with_faults(backend)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("access_modes", "shared"),
        ("access_modes", ()),
        ("event_loops", "asyncio"),
        ("event_loops", ("uvloop",)),
        ("event_loops", None),
        ("poll_interval", 0),
        ("poll_interval", math.nan),
        ("poll_interval", "1"),
        ("max_views", 1),
        ("max_views", 2.5),
    ],
)
async def test_an_invalid_declaration_is_named_with_its_value(name, value):
    backend = AsyncBackendAdapter(FaultInjectingBackend())
    setattr(backend, name, value)
    with pytest.raises(ContractUnsupportedError) as caught:
        await open_db(backend)
    assert f"{name}={value!r}. It must be" in str(caught.value)


@pytest.mark.parametrize("wrap_backend", [lambda backend: backend, with_faults], ids=["direct", "with_faults"])
async def test_only_a_declared_event_loop_opens_the_backend(wrap_backend, anyio_backend_name):
    backend = AsyncBackendAdapter(FaultInjectingBackend())
    other_loop = "trio" if anyio_backend_name == "asyncio" else "asyncio"
    backend.event_loops = (other_loop,)
    backend.inner.faults["open"] = OSError("open was called")
    for options in {}, {"read_only": True}:
        with pytest.raises(ContractUnsupportedError, match=f"not run on {anyio_backend_name}. Open it on {other_loop}"):
            await open_db(wrap_backend(backend), **options)
    del backend.inner.faults["open"]

    backend.event_loops = (anyio_backend_name,)
    async with open_db(wrap_backend(backend)) as db:
        await db.collection("users").put("ada", {})


async def test_a_backend_may_consume_its_batch():
    class ConsumingMemory(Memory):
        def turn(self, decide):
            def consume_batch(view):
                batch = decide(view)
                return dict(batch.popitem() for _ in range(len(batch)))

            super().turn(consume_batch)

    async with open_db(ConsumingMemory()) as db:
        users = db.collection("users")
        with anyio.fail_after(30):
            async with users.live() as pages, anyio.create_task_group() as tasks:
                assert len(await anext(pages)) == 0
                tasks.start_soon(users.put, "ada", {})
                assert [user.id for user in await anext(pages)] == ["ada"]
