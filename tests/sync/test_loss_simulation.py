"""A seeded simulation in which no acknowledged write or blob may be lost without a journal entry.

It combines attachments, models that gain fields, conditional writes, `put`, bucket moves, a policy that raises, server
restores and failing requests. FELTDB_SYNC_SEEDS=100:900 runs other seeds.

Each write adds a column of its own, its marker, which no other write changes.
"""

import os
import random
import shutil
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field

import anyio
import pytest
from pydantic import BaseModel

from feltdb_async import Increment, Memory, NotFoundError, dump, open_db, restore
from feltdb_async.sync import Policy, RemoteError, SyncClient, SyncServer, Table, protocol
from feltdb_async.work import Content
from tests.support.sync_pair import read_rows

SEEDS = range(*map(int, os.environ.get("FELTDB_SYNC_SEEDS", "0:6").split(":")))
TABLES = [Table("reports", bucket="site", attachments=("photo",)), Table("chains")]
SITES = ["north", "south", "west"]
USERS = ["ada", "bob", "cy"]


class ReportV1(BaseModel, extra="allow"):
    note: str = ""


class ReportV2(ReportV1):
    severity: int = 0


class RaisingPolicy(Policy):
    def can_read(self, user, table, row):
        if row.get("raises_for") == user:
            raise ValueError("The policy is faulty.")
        return row.get("hidden_from") != user

    def can_write(self, user, table, row):
        return self.can_read(user, table, {**row, "hidden_from": None})


def list_markers(columns):
    return {name for name in columns if name.startswith("marker")}


@dataclass
class ServerHistory:
    """What the server has accepted. A restore takes this back to the time of the backup."""

    markers: set = field(default_factory=set)
    blobs: set = field(default_factory=set)
    chain_links: dict = field(default_factory=dict)


class Device:
    """A client, and its unreliable remote."""

    def __init__(self, simulation, user):
        self.simulation, self.user, self.storage = simulation, user, Memory()
        self.sites, self.db, self.is_syncing = simulation.random.sample(SITES, 2), None, False

    async def restart(self):
        if self.db is not None:
            await self.db.close()
        self.db, page_size = await open_db(self.storage), self.simulation.random.choice([1, 2, None])
        self.client = await SyncClient.open(
            self.db, self, tables=TABLES, buckets={"site": self.sites}, pull_limit=page_size
        )
        self.reports = self.client.collection("reports")

    async def push(self, request):
        return await self.send(self.simulation.deliver_push, self.user, request)

    async def pull(self, request):
        return await self.send(self.simulation.server.connect(self.user).pull, request)

    async def upload(self, *arguments):
        await self.send(self.simulation.deliver_upload, self.user, *arguments)

    async def download(self, *address):
        self.simulation.fail_randomly(0.1)
        async for chunk in self.simulation.server.download(self.user, *address):
            yield chunk

    async def send(self, deliver, *arguments):
        self.simulation.fail_randomly(0.08)
        await self.simulation.interleave()
        reply = await deliver(*arguments)
        await self.simulation.interleave()
        self.simulation.fail_randomly(0.12)
        return reply

    async def list_blobs(self):
        return {blob.hash async for blob in Content(self.db).list()}

    async def list_journaled_columns(self):
        rejections = await self.client.rejections()
        return [it.columns for it in rejections] + [member["columns"] for it in rejections for member in it.batch]


class Simulation:
    def __init__(self, seed, directory):
        self.random, self.directory = random.Random(seed), directory
        self.restores_files = seed % 4 == 0  # Otherwise it restores a dump, which changes the store id.
        self.has_small_batches = seed % 3 > 0  # They make pushes overlap.
        self.devices = [Device(self, user) for user in USERS]
        self.has_faults, self.is_interleaving, self.serial = True, False, 0
        self.history, self.backup = ServerHistory(), None
        self.written_columns = {}
        """By the marker of each acknowledged write: the columns that it may push."""
        self.attached_blobs = {}
        """By hash: the id of the row that each acknowledged blob was attached to."""
        self.replaced_blobs, self.replaced_markers = set(), set()
        """What a device removed from its own row, by a write."""
        self.unrecoverable = set()
        """The markers and blobs that no device held when a restore removed them from the server."""
        self.rolled_back = set()

    async def open_server(self, target):
        self.target, self.db = target, await open_db(target)
        self.server = await SyncServer.open(self.db, tables=TABLES, policy=RaisingPolicy())

    def fail_randomly(self, probability):
        if self.has_faults and self.random.random() < probability:
            raise RemoteError("The request or its reply was lost.")

    async def deliver_push(self, user, request):
        reply = await self.server.connect(user).push(request)
        mutations = request["batch"]["mutations"]
        for mutation in mutations:
            for marker in list_markers(mutation["columns"]) & self.written_columns.keys():
                if mutation["op"] == "update":
                    assert {*mutation["columns"], *mutation.get("transforms", ())} <= self.written_columns[marker]
        for mutation, verdict in zip(mutations, reply.get("verdicts", ()), strict=False):
            if verdict["verdict"] == "applied":
                self.history.markers |= list_markers(mutation["columns"])
                if mutation["table"] == "chains":
                    self.history.chain_links[mutation["mutation_id"]] = mutation["pk"], mutation["columns"]["links"]
        return reply

    async def deliver_upload(self, user, table, pk, column, hash, chunks):
        await self.server.upload(user, table, pk, column, hash, chunks)
        self.history.blobs.add(hash)

    async def interleave(self):
        """Run other steps while a request is in flight."""
        if self.has_faults and not self.is_interleaving:
            self.is_interleaving = True
            while self.random.random() < 0.2:
                await self.run_step()
            self.is_interleaving = False

    async def run_step(self):
        weights = {self.insert: 4, self.update: 4, self.modify_and_put: 3, self.attach: 4, self.read_blob: 2}
        weights |= {self.move_row: 1.5, self.delete: 0.7, self.extend_chain: 3, self.write_on_server: 3}
        weights |= {self.sync_device: 14, self.change_buckets: 0.5, self.reap: 0.3}
        if not self.is_interleaving:
            weights |= {self.back_up_or_restore: 2, Device.restart: 0.5}
        step = self.random.choices([*weights], [*weights.values()])[0]
        # A pipelining device reconciles during a request, which could change the row that a step has read.
        if devices := [device for device in self.devices if not (device.is_syncing and self.has_small_batches)]:
            await step(self.random.choice(devices))

    def create_marker(self, *columns):
        self.serial += 1
        marker = f"marker{self.serial}"
        self.written_columns[marker] = {marker, *columns}
        return {marker: True}

    async def choose_report(self, source):
        records = (await source.collection("reports").query()).records
        assert all("site" in record.value for record in records), "a partial row is visible"
        return self.random.choice(records) if records else None

    def choose_changes(self):
        choices = [{"note": f"note {self.serial}"}, {"severity": self.serial + 1}, {"site": self.random.choice(SITES)}]
        choices += [{self.random.choice(["raises_for", "hidden_from"]): self.random.choice([*USERS, None])}]
        return self.random.choice(choices)

    def choose_typed_reports(self, device):
        return device.client.collection("reports", self.random.choice([ReportV1, ReportV2]))

    async def insert(self, device):
        value = {"site": self.random.choice(SITES), **self.create_marker()}
        await device.reports.insert(f"r{self.serial}", value)

    async def update(self, device):
        if record := await self.choose_report(device.client):
            changes = self.random.choice([self.choose_changes(), {"views": Increment(1)}, {"meta.n": Increment(1)}])
            columns = [name.partition(".")[0] for name in changes]
            reports = self.choose_typed_reports(device)
            await reports.update(record.id, changes | self.create_marker(*columns))

    async def modify_and_put(self, device):
        if record := await self.choose_report(device.client):
            reports, changes = self.choose_typed_reports(device), self.choose_changes()
            value = (await reports.get(record.id)).value
            await reports.put(record.id, type(value)(**value.model_dump() | changes | self.create_marker(*changes)))

    async def attach(self, device):
        if record := await self.choose_report(device.client):
            self.serial += 1
            blob = await device.client.attachments.attach("reports", record.id, "photo", b"photo %d" % self.serial)
            self.attached_blobs[blob.hash] = record.id
            self.replaced_blobs.add(record.value.get("photo"))

    async def read_blob(self, device):
        if record := await self.choose_report(device.client):
            with suppress(NotFoundError, RemoteError):
                await device.client.attachments.read("reports", record.id, "photo")

    async def move_row(self, device):
        if record := await self.choose_report(device.client):
            marker = self.create_marker()
            async with device.client.transaction() as tx:
                tx.insert("reports", f"r{self.serial}", record.value | marker)
                tx.delete("reports", record.id)

    async def delete(self, device):
        if record := await self.choose_report(device.client):
            await device.reports.delete(record.id)
            self.replaced_blobs.add(record.value.get("photo"))
            self.replaced_markers |= list_markers(record.value)

    async def extend_chain(self, device):
        """Append to a list by compare-and-set. If two devices both win, a link is missing in the end."""
        chains, id, marker = device.client.collection("chains"), self.random.choice("pq"), self.create_marker("links")
        if (record := await chains.get(id)) is None:
            assert await chains.put_if_absent(id, {"links": [self.serial], **marker})
        else:
            links = [*record.value["links"], self.serial]
            assert await chains.update_if_version(id, record.version, {"links": links, **marker})

    async def write_on_server(self, device):
        if record := await self.choose_report(self.db):
            self.serial += 1
            if (action := self.random.random()) < 0.15:
                await self.db.collection("reports").delete(record.id)
            elif action < 0.3:
                await self.server.attach("reports", record.id, "photo", b"scan %d" % self.serial)
            else:
                await self.db.collection("reports").update(record.id, self.choose_changes())

    async def sync_device(self, device):
        if not device.is_syncing:
            device.is_syncing, client = True, device.client
            with suppress(RemoteError):
                await self.random.choice([client.push_once, client.pull_once, client.sync, client.sync])()
            device.is_syncing = False

    async def change_buckets(self, device):
        device.sites = self.random.sample(SITES, self.random.choice([1, 2]))
        await device.client.set_bucket(site=device.sites)

    async def reap(self, device):
        await self.server.reap(everything=True)

    async def back_up_or_restore(self, device):
        if self.backup is None:
            self.serial += 1
            if self.restores_files:
                await self.db.close()
                target = shutil.copytree(self.target, self.directory / str(self.serial))
                await self.open_server(self.target)
            else:
                await restore(target := Memory(), dump(self.db))
            self.backup = target, deepcopy(self.history)
            return
        (target, history), self.backup = self.backup, None
        lost = (self.history.markers - history.markers) | (self.history.blobs - history.blobs)
        local_copies = set()
        for other_device in self.devices:
            local_copies |= await other_device.list_blobs()
            for table in TABLES:
                local_copies |= {
                    name for row in (await read_rows(other_device.db.collection(table.name))).values() for name in row
                }
        self.rolled_back |= lost
        self.unrecoverable |= lost - local_copies
        self.history = history
        await self.db.close()
        await self.open_server(target)

    async def check_convergence(self):
        policy = RaisingPolicy()
        for device in self.devices:
            assert await device.client.outbox_depth() == 0
            expected = {
                id: row
                for id, row in (await read_rows(self.db.collection("reports"))).items()
                if row["site"] in device.sites
                and row.get("raises_for") != device.user
                and policy.can_read(device.user, "reports", row)
            }
            assert await read_rows(device.reports) == expected, device.user
            assert await read_rows(device.client.collection("chains")) == await read_rows(self.db.collection("chains"))
            await device.db.verify()
        await self.db.verify()

    async def check_nothing_is_lost(self):
        journaled_markers, retained_blobs = set(), set()
        for device in self.devices:
            journaled = await device.list_journaled_columns()
            journaled_markers |= {marker for columns in journaled for marker in list_markers(columns)}
            reported = {columns.get("photo") for columns in journaled}
            reported |= {upload.hash for upload in await device.client.attachments.pending()}
            retained_blobs |= reported & await device.list_blobs()
        excused_markers = self.unrecoverable | (self.rolled_back & self.replaced_markers)
        assert self.written_columns.keys() - self.history.markers - journaled_markers - excused_markers == set()

        undelivered_blobs = retained_blobs | self.replaced_blobs | self.unrecoverable
        assert self.attached_blobs.keys() - self.history.blobs - undelivered_blobs == set()
        for id, row in (await read_rows(self.db.collection("reports"))).items():
            if self.attached_blobs.get(hash := row.get("photo")) == id and hash not in undelivered_blobs:
                assert await Content(self.db).stat(hash), id

        chains = await read_rows(self.db.collection("chains"))
        for id, links in self.history.chain_links.values():
            assert chains[id]["links"][: len(links)] == links


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("seed", SEEDS, ids="seed={}".format)
async def test_every_acknowledged_write_and_blob_is_on_the_server_or_in_a_journal(seed, tmp_path, monkeypatch):
    simulation = Simulation(seed, tmp_path)
    if simulation.has_small_batches:
        monkeypatch.setattr(protocol, "MAX_MUTATIONS_PER_PUSH", seed % 3 + 1)
    with anyio.fail_after(120):
        await simulation.open_server(tmp_path / "server" if simulation.restores_files else Memory())
        for device in simulation.devices:
            await device.restart()
        try:
            for _ in range(simulation.random.choice([30, 60, 100])):
                await simulation.run_step()
            simulation.has_faults = False
            for device in simulation.devices * 2:
                await device.client.sync()
            await simulation.check_convergence()
            await simulation.check_nothing_is_lost()
        finally:
            for node in (simulation, *simulation.devices):
                await node.db.close()
