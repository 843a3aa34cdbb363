"""The types with which a workload module declares its measurements."""

from array import array
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.engines import PEERS


@dataclass(frozen=True)
class Trial:
    """The parameters of one measurement of one engine, in an empty directory."""

    engine: str
    directory: Path
    seconds: float
    loop: str = "asyncio"
    # The seconds that each timed operation took, left here by `measure_warm_rate`.
    latencies: array[float] = field(default_factory=lambda: array("d"), compare=False, repr=False)

    @property
    def warm_up_seconds(self) -> float:
        return self.seconds / 5


@dataclass(frozen=True)
class Measurement:
    value: float
    note: str = ""
    # Latency in seconds. Left unset, it comes from `Trial.latencies`, if there are any.
    p50: float | None = None
    p99: float | None = None


@dataclass(frozen=True)
class Target:
    minimum: float
    goal: float


@dataclass(frozen=True)
class Workload:
    title: str
    measure: Callable[[Trial], Awaitable[Measurement]]
    targets: dict[str, Target | None]  # Its keys are the feltdb backends.
    peers: tuple[str, ...] = PEERS
    # A rate's target is a multiple of the fastest peer's rate. A share's target is an absolute value.
    is_share: bool = False
    runs_on_trio: bool = True
    unavailable: str | None = None  # Why it cannot run on this machine.

    @property
    def engines(self) -> tuple[str, ...]:
        return (*self.targets, *self.peers)
