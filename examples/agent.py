"""An agent is killed between sending a refund and recording it. A second agent resumes without refunding twice."""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

from feltdb_async import SQLiteWAL, open_db
from feltdb_async.work import AgentState

ORDERS = ["order-1", "order-2", "order-3"]


class Bank:
    """An external system, modelled as a file that no transaction covers."""

    def __init__(self, directory: Path) -> None:
        self.log_path = directory / "bank.txt"
        self.log_path.touch()

    def refund(self, order: str) -> None:
        with self.log_path.open("a") as log:
            log.write(order + "\n")

    def list_refunds(self) -> list[str]:
        return self.log_path.read_text().split()


async def run_agent(directory: Path, name: str, hang_at: str | None = None) -> None:
    bank = Bank(directory)
    async with open_db(SQLiteWAL(directory / "agent.db")) as db:
        agents = AgentState(db)
        task = await agents.create("Refund three orders", id="refunds")
        while not (ownership := await agents.acquire(task, owner=name, ttl=3)):
            await asyncio.sleep(0.1)  # Wait for the previous owner's lease to expire.

        async with ownership.hold():
            resumption = await agents.resume(task)
            checkpoint_count = resumption.task.checkpoints
            uncertain_keys = [intent.key for intent in resumption.uncertain]
            print(f"{name}: starts after checkpoint {checkpoint_count}, uncertain: {uncertain_keys}")
            for intent in resumption.uncertain:
                if intent.key not in bank.list_refunds():
                    bank.refund(intent.key)
                await ownership.settle(intent.key, "refunded")

            for number, order in enumerate(ORDERS[checkpoint_count:], checkpoint_count + 1):
                if await agents.intent(task, order) is None:
                    await ownership.intend(order)
                    bank.refund(order)
                    if order == hang_at:
                        print(f"{name}: sent {order}", flush=True)
                        await asyncio.sleep(60)
                    await ownership.settle(order, "refunded")
                await ownership.checkpoint(number, f"Refunded {order}")
            await ownership.complete()
        print(f"{name}: {(await agents.get(task)).status}")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        with subprocess.Popen([sys.executable, __file__, directory], stdout=subprocess.PIPE, text=True) as first:
            for line in first.stdout:
                print(line, end="")
                if "sent" in line:
                    first.kill()
                    print("first: killed")
        asyncio.run(run_agent(Path(directory), "second"))
        print(f"The bank refunded: {Bank(Path(directory)).list_refunds()}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(run_agent(Path(sys.argv[1]), "first", hang_at="order-2"))
    else:
        main()
