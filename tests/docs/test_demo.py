import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples" / "orders.py"


def test_the_demo_sells_exactly_its_stock_and_a_retry_after_a_reopen_changes_nothing(tmp_path):
    run = subprocess.run([sys.executable, "-X", "dev", DEMO], cwd=tmp_path, capture_output=True, text=True, timeout=60)

    # On a busy machine, asyncio's debug mode also reports steps that took long.
    warnings = [line for line in run.stderr.splitlines() if not line.startswith("Executing <")]
    assert (run.returncode, warnings) == (0, [])
    assert run.stdout.splitlines() == [
        "At opening time: 0 orders, 5 lamps left",
        "After 20 customers at once: 5 orders, 0 lamps left",
        "After a reopen: 5 orders, 0 lamps left",
        "After a retry (duplicate=True): 5 orders, 0 lamps left",
    ]
