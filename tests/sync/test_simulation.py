"""A seeded simulation of clients and a server under network faults. FELTDB_SYNC_SEEDS=100:900 runs other seeds."""

import os
import random
from collections import Counter
from contextlib import suppress

import anyio
import pytest

import feltdb_async
from feltdb_async import ArrayRemove, ArrayUnion, Increment
from feltdb_async.sync import Policy, RemoteError, SyncClient, SyncServer, Table, protocol
from feltdb_async.sync.server import mutation_log

SEEDS = range(*map(int, os.environ.get("FELTDB_SYNC_SEEDS", "0:12").split(":")))
TABLES = [Table("notes", bucket="team", journal=True), Table("cards", conflict="hlc"), Table("counters")]
TEAMS = ["red", "blue"]
USERS = ["ada", "bob", "cy"]


class TeamPolicy(Policy):
    def __init__(self):
        self.banned = set()

    def can_read(self, user, table, row):
        return row.get("hidden_from") != user and (user, row.get("team")) not in self.banned

    def can_write(self, user, table, row):
        return (user, row.get("team")) not in self.banned


async def read_rows(source, table):
    return {record.id: record.value async for record in source.collection(table).iterate()}


class Device:
    """A store with two clients on it, and their unreliable connection to the server."""

    def __init__(self, simulation, user):
        self.simulation, self.user, self.team, self.in_flight = simulation, user, simulation.random.choice(TEAMS), 0

    async def open(self):
        self.db = await feltdb_async.open_db(self.simulation.get_target(self.user))
        await self.start()

    async def start(self):
        self.clients = [
            await SyncClient.open(self.db, self, tables=TABLES, buckets={"team": self.team}, pull_limit=limit)
            for limit in (self.simulation.random.choice([1, 2, 3]), None)
        ]

    async def push(self, request):
        return await self.send_request("push", request)

    async def pull(self, request):
        return await self.send_request("pull", request)

    async def send_request(self, kind, request):
        simulation = self.simulation
        if simulation.should_occur(0.15):
            simulation.delayed_requests.append((self.user, kind, request))
        if simulation.should_occur(0.1):
            raise RemoteError("The request was lost.")
        await self.interleave_steps()
        reply = await simulation.deliver(self.user, kind, request)
        await self.interleave_steps()
        if simulation.should_occur(0.25):
            raise RemoteError("The reply was lost.")
        return reply

    async def interleave_steps(self):
        self.in_flight += 1
        while self.in_flight == 1 and self.simulation.should_occur(0.3):
            await self.simulation.run_step(self)
        self.in_flight -= 1


class Simulation:
    def __init__(self, seed, directory):
        self.random, self.directory, self.policy = random.Random(seed), directory, TeamPolicy()
        self.on_disk = seed % 4 == 0
        self.has_faults, self.delayed_requests, self.syncing_clients, self.serial = True, [], [], 0
        self.written, self.applied, self.increments = set(), set(), {}
        self.devices = [Device(self, user) for user in USERS]

    def get_target(self, name):
        return self.directory / name if self.on_disk else "memory://"

    def should_occur(self, probability):
        return self.has_faults and self.random.random() < probability

    async def open(self):
        self.db = await feltdb_async.open_db(self.get_target("server"))
        await self.start()

    async def start(self):
        self.server = await SyncServer.open(self.db, tables=TABLES, policy=self.policy)

    async def deliver(self, user, kind, request):
        reply = await getattr(self.server.connect(user), kind)(request)
        if "verdicts" in reply:
            for mutation, verdict in zip(request["batch"]["mutations"], reply["verdicts"], strict=True):
                if verdict["verdict"] == "applied":
                    self.applied.add(mutation["columns"].get("mark"))
        return reply

    async def run_step(self, busy=None):
        """While `busy` waits for a reply, its other client is the one that may use the network."""
        device = busy if busy and self.should_occur(0.6) else self.random.choice(self.devices)
        weights = {self.write: 8, self.batch: 2, self.count: 2, self.write_on_server: 4, self.deliver_delayed: 1}
        weights |= {self.sync_client: 12, self.reap: 0.5, self.change_bucket: 0.3, self.change_policy: 0.2}
        weights |= {} if busy else {self.crash: 0.5}
        await self.random.choices([*weights], [*weights.values()])[0](device)

    def generate_write(self):
        """Return a random write. Each write except a delete has a unique `mark`."""
        pick = self.random.choice
        self.serial += 1
        verb = pick(["insert", "put", "upsert", "update", "update", "update", "delete"])
        value = {"mark": self.serial, pick("ab"): self.serial}
        if self.should_occur(0.3):
            value["hidden_from"] = pick([*USERS, None, None])
        if verb != "update" or self.should_occur(0.2):
            value["team"] = pick(TEAMS)
        if verb in ("update", "upsert") and self.should_occur(0.5):
            value |= pick([{"n": Increment(1)}, {"tags": ArrayUnion(pick("xy"))}, {"tags": ArrayRemove("x")}])
        return verb, pick(["notes", "cards"]), f"r{self.serial // 25 + self.random.randrange(3)}", value

    async def write_to(self, source):
        verb, table, id, value = self.generate_write()
        collection = source.collection(table)
        exists = await collection.get(id) is not None
        if verb == "delete":
            if exists:
                await collection.delete(id)
        elif (verb, exists) not in (("insert", True), ("update", False)):
            await getattr(collection, verb)(id, value)
            return {value["mark"]}
        return set()

    async def write(self, device):
        self.written |= await self.write_to(self.random.choice(device.clients))

    async def write_on_server(self, device):
        await self.write_to(self.db)

    async def batch(self, device):
        async with self.random.choice(device.clients).transaction() as tx:
            plans = [self.generate_write() for _ in range(3)]
            # A row that a batch both makes and deletes is never sent, so it leaves no mark.
            deleted = {(table, id) for verb, table, id, _ in plans if verb == "delete"}
            self.written |= {value["mark"] for _, table, id, value in plans if (table, id) not in deleted}
            for verb, table, id, value in plans:
                if verb == "delete":
                    tx.put(table, id, {"team": device.team})
                    tx.delete(table, id)
                else:
                    tx.upsert(table, id, value)
            self.record_increment(id := self.random.choice("pq"), mark := self.serial + 0.5)
            tx.upsert("counters", id, {"n": Increment(1), "mark": mark})

    async def count(self, device):
        self.serial += 1
        self.record_increment(id := self.random.choice("pq"), self.serial)
        await device.clients[0].collection("counters").upsert(id, {"n": Increment(1), "mark": self.serial})

    def record_increment(self, id, mark):
        self.written.add(mark)
        self.increments[mark] = id

    async def sync_client(self, device):
        if idle := [client for client in device.clients if client not in self.syncing_clients]:
            client = self.random.choice(idle)
            self.syncing_clients.append(client)
            with suppress(RemoteError):
                await self.random.choice([client.push_once, client.pull_once, client.pull_once, client.sync])()
            self.syncing_clients.pop()

    async def deliver_delayed(self, device):
        if self.delayed_requests:
            await self.deliver(*self.random.choice(self.delayed_requests))

    async def reap(self, device):
        await self.server.reap(everything=True)

    async def change_bucket(self, device):
        device.team = self.random.choice(TEAMS)
        await self.random.choice(device.clients).set_bucket(team=device.team)

    async def change_policy(self, device):
        self.policy.banned ^= {(device.user, self.random.choice(TEAMS))}
        await self.server.reload_clients()

    async def crash(self, device):
        """Discard all in-memory state. After a lost reply, this simulates a crash during a request."""
        node = self.random.choice([self, device])
        if self.on_disk:
            await node.db.close()
        await (node.open() if self.on_disk else node.start())

    async def check(self):
        self.has_faults, journaled = False, set()
        for device in self.devices * 2:
            await device.clients[0].sync()
        for delayed_request in self.delayed_requests:
            await self.deliver(*delayed_request)
        for device in self.devices:
            client = device.clients[0]
            assert await client.outbox_depth() == 0
            for table in TABLES:
                expected = {
                    id: row
                    for id, row in (await read_rows(self.db, table.name)).items()
                    if self.policy.can_read(device.user, table.name, row)
                    and (table.bucket is None or row.get("team") == device.team)
                }
                assert await read_rows(client, table.name) == expected, (device.user, table.name)
            for rejection in await client.rejections():
                journaled |= {rejection.columns.get("mark"), *(it["columns"].get("mark") for it in rejection.batch)}
            await device.db.verify()
        await self.db.verify()
        assert self.written - self.applied - journaled == set()
        expected_counts = Counter(id for mark, id in self.increments.items() if mark not in journaled)
        assert {id: row["n"] for id, row in (await read_rows(self.db, "counters")).items()} == expected_counts


@pytest.mark.anyio
@pytest.mark.parametrize("seed", SEEDS, ids="seed={}".format)
async def test_clients_converge_without_lost_or_duplicate_writes_under_faults(seed, tmp_path, monkeypatch):
    if seed % 3:  # So that pushes are full and overlap, and their ids overflow the mutation log's shared records.
        monkeypatch.setattr(protocol, "MAX_MUTATIONS_PER_PUSH", seed % 3 + 1)
        monkeypatch.setattr(mutation_log, "IDS_PER_PREFIX", 5)
    simulation = Simulation(seed, tmp_path)
    with anyio.fail_after(60):
        for node in (simulation, *simulation.devices):
            await node.open()
        try:
            for _ in range(simulation.random.choice([20, 60, 120])):
                await simulation.run_step()
            await simulation.check()
        finally:
            for node in (simulation, *simulation.devices):
                await node.db.close()
