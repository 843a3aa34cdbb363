"""Runs the scripts in tests/programs as real processes."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

PROGRAM_DIRECTORY = Path(__file__).parent.parent / "programs"
LOOPS = ["asyncio", "trio"]


class Programs(ExitStack):
    def start(self, name, *arguments, **options):
        command = [sys.executable, PROGRAM_DIRECTORY / f"{name}.py", *map(str, arguments)]
        options.setdefault("stdout", subprocess.PIPE)
        process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, **options)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def start_workers(self, count):
        """Start `count` command workers, alternating between the two event loops."""
        return [Worker(self.start("worker", LOOPS[n % 2])) for n in range(count)]


class Worker:
    def __init__(self, process):
        self.process = process

    def send(self, *command):
        print(json.dumps(command), file=self.process.stdin, flush=True)

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def request(self, *command):
        self.send(*command)
        return self.receive()


def request_all(workers, *command):
    """Send the command to every worker before waiting for any, so that they race."""
    for worker in workers:
        worker.send(*command)
    return [worker.receive() for worker in workers]
