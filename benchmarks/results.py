"""The measurements of a run, their JSON file, and the comparisons that the tables and the chart share."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.workload import Measurement
from benchmarks.workloads import WORKLOADS

Rounds = list[Measurement]


@dataclass
class Results:
    conditions: list[str] = field(default_factory=list)
    readings: dict[str, dict[str, Rounds]] = field(default_factory=dict)  # By workload, then by engine.

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def update_from(self, path: Path) -> None:
        """A saved workload replaces the whole of an earlier one, so that no ratio spans two runs."""
        saved = json.loads(path.read_text())
        self.conditions = list(dict.fromkeys(self.conditions + saved["conditions"]))
        for name, engines in saved["readings"].items():
            if name not in WORKLOADS:
                raise ValueError(f"there is no workload {name!r}")
            self.readings[name] = {
                engine: [Measurement(**fields) for fields in rounds] for engine, rounds in engines.items()
            }

    def get_value(self, name: str, engine: str) -> float:
        return median(measurement.value for measurement in self.readings[name][engine])

    def list_feltdb_engines(self, name: str) -> list[str]:
        return [engine for engine in WORKLOADS[name].targets if engine in self.readings[name]]

    def list_peers(self, name: str) -> list[str]:
        """Return the measured peers, fastest first."""
        measured = [peer for peer in WORKLOADS[name].peers if peer in self.readings[name]]
        return sorted(measured, key=lambda peer: self.get_value(name, peer), reverse=True)

    def compute_ratio(self, name: str, engine: str) -> float | None:
        """Return the ratio to the fastest peer, or None for a share or if no peer completed an operation."""
        best = max((self.get_value(name, peer) for peer in self.list_peers(name)), default=0)
        return self.get_value(name, engine) / best if best and not WORKLOADS[name].is_share else None
