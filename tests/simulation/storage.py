"""A model of a file system under power cuts. docs/formats/file.md lists the assumptions.

Each file and directory has a cached state, a durable state, and the pending changes between the two.
A power cut applies any subset of those changes, which both drops and reorders them.
"""

from dataclasses import dataclass, field
from pathlib import Path

SECTOR = 512
ROOT = Path("/simulated").absolute()


def _write_at(data, offset, chunk):
    data.extend(bytes(max(0, offset - len(data))))
    data[offset : offset + len(chunk)] = chunk


def _resize(data, size):
    data[size:] = bytes(max(0, size - len(data)))


@dataclass(eq=False)
class Inode:
    cached: bytearray = field(default_factory=bytearray)
    flushed: bytes = b""
    pending: list = field(default_factory=list)
    """In order, (offset, sector) for each version of a sector, and (size, None) for each truncation."""

    def write(self, offset, data):
        _write_at(self.cached, offset, data)
        starts = range(offset - offset % SECTOR, offset + len(data), SECTOR) if data else ()
        self.pending += [(start, bytes(self.cached[start : start + SECTOR])) for start in starts]

    def truncate(self, size):
        _resize(self.cached, size)
        self.pending.append((size, None))

    def flush(self):
        self.flushed, self.pending = bytes(self._apply_pending()), []

    def fail_flush(self, rng):
        """Some sectors count as clean although they were not written. They read back, unless they are evicted."""
        if rng.random() < 0.3:
            self.flush()  # All data was written, although the call reports an error.
        survival_rate = rng.choice([0, 0.5, 1])
        self.pending = [change for change in self.pending if change[1] is None or rng.random() < survival_rate]
        if rng.random() < 0.25:
            self.cached = self._apply_pending()

    def _apply_pending(self):
        data = bytearray(self.flushed)
        for offset, sector in self.pending:
            if sector is None:
                _resize(data, offset)
            else:
                _write_at(data, offset, sector)
        _resize(data, len(self.cached))
        return data

    def copy(self):
        return Inode(bytearray(self.cached), self.flushed, list(self.pending))

    def after_power_cut(self, rng):
        if not self.pending:
            return Inode(bytearray(self.flushed), self.flushed)
        sizes = [len(self.flushed), len(self.cached)]
        sizes += [size for size, sector in self.pending if sector is None]
        size = rng.choice([*sizes, len(self.cached), rng.randint(min(sizes), max(sizes))])
        filler = rng.choice([bytes, rng.randbytes])
        data = bytearray(self.flushed + filler(max(0, size - len(self.flushed))))
        survival_rate, tear_rate = rng.choice([0, 0.5, 0.5, 0.9, 1]), rng.choice([0, 0, 0.3])
        for offset, sector in self.pending:
            if rng.random() >= (0.5 if sector is None else survival_rate):
                continue
            if sector is None:
                data[offset:] = filler(max(0, len(data) - offset))
            elif rng.random() < tear_rate:
                tear_offset = rng.randrange(len(sector))
                _write_at(
                    data, *rng.choice([(offset, sector[:tear_offset]), (offset + tear_offset, sector[tear_offset:])])
                )
            else:
                _write_at(data, offset, sector)
        _resize(data, size)
        return Inode(data, bytes(data))


def _apply_change(entries, change):
    return {name: node for name, node in (entries | change).items() if node is not None}


@dataclass(eq=False)
class Directory:
    cached: dict = field(default_factory=dict)
    flushed: dict = field(default_factory=dict)
    pending: list = field(default_factory=list)
    """Each is a dict of names to nodes, or to None for a removal, and is atomic."""

    def change(self, change):
        self.cached = _apply_change(self.cached, change)
        self.pending.append(change)

    def flush(self):
        self.flushed, self.pending = self.cached, []

    def copy(self):
        """Return an independent copy, including the unflushed changes."""
        copies = {None: None}

        def copy_entries(entries):
            copies.update({node: node.copy() for node in entries.values() if node not in copies})
            return {name: copies[node] for name, node in entries.items()}

        return Directory(copy_entries(self.cached), copy_entries(self.flushed), list(map(copy_entries, self.pending)))

    def after_power_cut(self, rng):
        entries, survival_rate = self.flushed, rng.choice([0, 0.5, 0.5, 1])
        for change in self.pending:
            if rng.random() < survival_rate:
                entries = _apply_change(entries, change)
        survivors = {node: node.after_power_cut(rng) for node in dict.fromkeys(entries.values())}
        entries = {name: survivors[node] for name, node in entries.items()}
        return Directory(entries, entries)

    def find(self, path):
        node = self
        for name in path.parts[len(ROOT.parts) :]:
            if name not in node.cached:
                raise FileNotFoundError(path)
            node = node.cached[name]
        return node
