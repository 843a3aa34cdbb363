"""One seeded run: a workload, and the crash states taken from it.

A crash does not stop the workload. Before each change to the disk, the machine is copied as a crash would
leave it, together with the expectations at that point. Each copy is then recovered and checked.
"""

import random
from collections import Counter
from zlib import crc32

from feltdb_async.backends.file import File
from tests.simulation.disk import Machine, SimulatedDisk
from tests.simulation.storage import ROOT

STORE = ROOT / "parent" / "store"


def create_file_backend(disk):
    return File(STORE, disk=disk, auto_compact=False)


def find_journal(machine):
    entries = machine.root.find(STORE).cached
    return entries[max(name for name in entries if name.startswith("journal-"))]


class Trial:
    def __init__(self, seed, skips_flush=lambda: False):
        self.rng = random.Random(seed)
        self.event_counts = Counter()
        self.fingerprint = 0
        """A checksum of the bytes of every journal that was recovered."""
        self._skips_flush = skips_flush

    def create_machine(self, root=None):
        return Machine(self.rng, root, skips_flush=self._skips_flush)

    def cut_power(self, machine):
        return self.create_machine(machine.root.after_power_cut(self.rng))

    def record_crashes(self, machine, expectations):
        """Return a list that gains a crashed machine and a copy of `expectations` before each change to the disk."""
        crashes = []
        machine.before_change = lambda: crashes.append((self.create_machine(machine.root.copy()), expectations.copy()))
        return crashes

    def start_process(self, machine):
        return create_file_backend(SimulatedDisk(machine))

    def count_recovery(self, machine):
        self.event_counts["crash states"] += 1
        self.fingerprint = crc32(find_journal(machine).cached, self.fingerprint)
