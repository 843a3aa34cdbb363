"""Real, temporary PostgreSQL servers and PgBouncer poolers on loopback."""

import atexit
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path

import anyio

PASSWORD = "secret-" + secrets.token_hex(8)
NOBODY = 65534
MISSING_SERVER_REASON = "PostgreSQL or PgBouncer is not installed. On Debian: apt-get install postgresql pgbouncer"


def find_programs():
    """Return the directory of the server's programs, or None. Debian does not put it on the PATH."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = found[-1] if found else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


class _Daemon:
    """A process with a temporary directory, which speaks the PostgreSQL protocol on a free port."""

    def __init__(self):
        self._process = None
        # Neither program runs as root.
        self._user = NOBODY if os.name == "posix" and os.geteuid() == 0 else None

    def __enter__(self):
        self.create_directory()
        try:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self.port = probe.getsockname()[1]
            self._create()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.directory)

    def create_directory(self):
        self.directory = Path(tempfile.mkdtemp(prefix="feltdb-postgres-")).resolve()
        if self._user:
            shutil.chown(self.directory, self._user)

    def url(self, store=None, port=None, user="owner", fallback=None):
        hosts = f"127.0.0.1:{port or self.port}" + (f",127.0.0.1:{fallback.port}" if fallback else "")
        url = f"postgresql://{user}:{PASSWORD}@{hosts}/postgres?sslmode=disable&gssencmode=disable"
        return f"{url}&store={store}" if store else url

    def sql(self, statement, values=None):
        import psycopg  # Imported late, so that looking for the server needs no driver.

        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement, values)
            return cursor.fetchall() if cursor.description else None

    def start(self):
        import psycopg

        self._process = self._launch(*self._get_command())
        deadline = time.monotonic() + 60
        while True:
            try:
                return self.sql("SELECT 1")
            except psycopg.OperationalError:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError((self.directory / "log").read_text()) from None
                time.sleep(0.02)

    def stop(self, signal_number=signal.SIGINT):
        if self._process is not None:
            self._process.send_signal(signal_number)
            self._process.wait()

    def crash(self):
        """Stop with no checkpoint and no flush, so that the next start has to recover."""
        self.stop(signal.SIGQUIT)

    def _launch(self, *command):
        identity = {"user": self._user, "group": self._user, "extra_groups": []} if self._user else {}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        with open(self.directory / "log", "a") as log:
            return subprocess.Popen(command, cwd=self.directory, env=environment, stdout=log, stderr=log, **identity)

    def run_command(self, *command):
        if self._launch(*command).wait():
            raise RuntimeError((self.directory / "log").read_text())


class Server(_Daemon):
    def __init__(self, primary=None, *, fsync=False):
        """With a `primary`, the server is its streaming standby.

        Tests stop processes and never the machine, so only benchmarks need `fsync`.
        """
        super().__init__()
        self._programs = find_programs()
        self._primary = primary
        self._fsync = fsync

    async def alter(self, statement):
        """Run a statement that waits for a handle's reads, which need the event loop to finish."""
        await anyio.to_thread.run_sync(self.sql, statement)

    def dump_schemas(self, pattern):
        """Return SQL that recreates the schemas, without psql's backslash commands."""
        command = [self._programs / "pg_dump", "--inserts", "--no-owner", f"--schema={pattern}", self.url()]
        lines = subprocess.check_output(command, text=True).splitlines(keepends=True)
        return "".join(line for line in lines if not line.startswith("\\"))

    def set_parameter(self, name, value):
        self.sql(f"ALTER SYSTEM SET {name} = '{value}'")
        self.sql("SELECT pg_reload_conf()")
        self._wait_until_true(f"current_setting('{name}') = '{value}'")

    def wait_for_replay(self):
        [(position,)] = self._primary.sql("SELECT pg_current_wal_flush_lsn()")
        self._wait_until_true(f"pg_last_wal_replay_lsn() >= '{position}'")

    def promote(self):
        self.sql("SELECT pg_promote()")

    def _wait_until_true(self, condition):
        deadline = time.monotonic() + 60
        while self.sql(f"SELECT {condition}") != [(True,)]:
            assert time.monotonic() < deadline, condition
            time.sleep(0.02)

    def _create(self):
        if self._primary:
            options = [f"--dbname={self._primary.url()}", "--write-recovery-conf", "--checkpoint=fast"]
            self.run_command(self._programs / "pg_basebackup", "-D", "data", "--no-sync", *options)
        else:
            self.run_command("cp", "-Rp", _create_template().directory / "data", "data")

    def _get_command(self):
        options = [f"--port={self.port}", "--listen_addresses=127.0.0.1", "--unix_socket_directories="]
        options += [f"--fsync={self._fsync}"]
        return self._programs / "postgres", "-D", "data", "--wal_retrieve_retry_interval=100ms", *options


@cache
def _create_template():
    """Run `initdb` once for each process, since copying its result is several times quicker."""
    template = _Daemon()
    template.create_directory()
    atexit.register(shutil.rmtree, template.directory)
    (template.directory / "password").write_text(PASSWORD)
    # SCRAM's key derivation would be most of the cost of the thousands of connections that the tests open.
    options = ["--username=owner", "--pwfile=password", "--auth=md5", "--no-locale", "-EUTF8"]
    template.run_command(find_programs() / "initdb", "-D", "data", "--no-sync", *options)
    return template


class Pooler(_Daemon):
    """PgBouncer in transaction mode. Consecutive transactions get different server connections where possible."""

    def __init__(self, server, pool_size=20):
        super().__init__()
        self._server, self._pool_size = server, pool_size

    def _create(self):
        (self.directory / "users").write_text(f'"owner" "{PASSWORD}"\n')
        (self.directory / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={self._server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = md5\nauth_file = users\nlog_connections = 0\nlog_disconnections = 0\n"
            f"pool_mode = transaction\ndefault_pool_size = {self._pool_size}\nmax_client_conn = 1000\n"
            "server_round_robin = 1\nserver_login_retry = 0.1\n"
        )

    def crash(self):
        self.stop(signal.SIGKILL)

    def _get_command(self):
        return find_pgbouncer(), "pgbouncer.ini"
