"""Makes every new asyncio event loop the variant that `FELTDB_TEST_LOOP` names: `eager` or `uvloop`.

When the variable is set, tests/conftest.py adds this directory to `PYTHONPATH`, so that subprocesses load it too.
"""

import asyncio
import os


def create_eager_loop():
    loop = asyncio.EventLoop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


def create_uvloop():
    import uvloop

    return uvloop.new_event_loop()


LOOP_FACTORIES = {"eager": create_eager_loop, "uvloop": create_uvloop}
SELECTED_LOOP = os.environ.get("FELTDB_TEST_LOOP")

if SELECTED_LOOP:
    asyncio.new_event_loop = asyncio.events.new_event_loop = LOOP_FACTORIES[SELECTED_LOOP]
