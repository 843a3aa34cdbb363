"""Validates the attributes that a backend declares, before the engine depends on them."""

import math
from collections.abc import Callable, Collection
from typing import Any, Final, get_args

from feltdb_async.backends.base import Access, AsyncBackend, Backend, EventLoopName
from feltdb_async.errors import ContractUnsupportedError

_REQUIRED_ATTRIBUTES: Final = ("name", "location", "durable")


def check_declarations(backend: Backend) -> None:
    """Raise `ContractUnsupportedError` if a declaration is missing or has a value that the engine cannot use."""
    class_name = type(backend).__name__
    if missing_names := [name for name in _REQUIRED_ATTRIBUTES if getattr(backend, name, None) is None]:
        raise ContractUnsupportedError(
            f"The backend {class_name} does not declare {', '.join(missing_names)}. Every backend sets name (str), "
            "location (str) and durable (bool), on its class or in __init__."
        )

    def check_attribute(name: str, is_valid: Callable[[Any], bool], expected: str) -> None:
        if not is_valid(value := getattr(backend, name)):
            raise ContractUnsupportedError(
                f"The backend {class_name} declares {name}={value!r}. It must be {expected}."
            )

    def check_choices(name: str, choices: tuple[str, ...]) -> None:
        check_attribute(
            name,
            lambda value: isinstance(value, Collection) and bool(value) and all(item in choices for item in value),
            f"a tuple with one or more of {choices}",
        )

    check_choices("access_modes", get_args(Access))
    check_attribute(
        "poll_interval",
        lambda value: isinstance(value, int | float) and 0 < value < math.inf,
        "a finite number of seconds above 0",
    )
    check_attribute(
        "max_views",
        lambda value: value is None or (isinstance(value, int) and value >= 2),
        "None or an integer of at least 2",
    )
    if isinstance(backend, AsyncBackend):
        check_choices("event_loops", get_args(EventLoopName))


def check_event_loop(backend: Backend, loop_name: str) -> None:
    """Raise `ContractUnsupportedError` if `backend` cannot run on the event loop `loop_name`."""
    if isinstance(backend, AsyncBackend) and loop_name not in backend.event_loops:
        raise ContractUnsupportedError(
            f"The {backend.name} backend does not run on {loop_name}. Open it on {' or '.join(backend.event_loops)}, "
            "as its event_loops declares."
        )
