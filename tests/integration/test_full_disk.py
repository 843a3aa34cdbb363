"""Real disk and file size limits. The checks run in programs/fill_disk.py, since a limit applies to a whole process."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import LOOPS, PROGRAM_DIRECTORY
from tests.support.stores import DURABLE_KINDS

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits")


def build_small_disk_prefix(directory):
    """Return a command prefix that mounts a private 8 MiB tmpfs at `directory` while the command runs."""
    command = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"', directory]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs")
    return command


@pytest.mark.parametrize(("limit", "loop"), list(zip(["disk", "file"], LOOPS, strict=True)))
@pytest.mark.parametrize("kind", DURABLE_KINDS)
def test_full_store_opens_reads_rejects_writes_and_recovers(kind, limit, loop, tmp_path):
    prefix = build_small_disk_prefix(tmp_path) if limit == "disk" else []
    command = [*prefix, sys.executable, "-m", "tests.programs.fill_disk", loop, kind, tmp_path, limit]
    result = subprocess.run(command, cwd=PROGRAM_DIRECTORY.parent.parent, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
