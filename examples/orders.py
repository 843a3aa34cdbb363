"""Twenty customers order at once from a stock of five. Nothing is oversold, and no order counts twice."""

import asyncio
import tempfile

from feltdb_async import CommitResult, ConditionalConflictError, Database, Increment, make_id, open_db

CUSTOMERS = [f"customer-{number}" for number in range(20)]


async def create_order(db: Database, customer: str, stock_version: int) -> CommitResult:
    """Decrement the stock and insert the order atomically, if the stock record is still at `stock_version`."""
    async with db.transaction(transaction_id=make_id(customer, "order")) as tx:
        tx.update("stock", "lamp", {"left": Increment(-1)}, expected_version=stock_version)
        tx.insert("orders", customer, {"item": "lamp"})
    return tx.result


async def buy_lamp(db: Database, customer: str) -> tuple[str, int] | None:
    """Return the customer and stock version of the committed order, or None if the lamps are sold out."""
    while True:
        stock = await db.collection("stock").get("lamp")
        if stock.value["left"] == 0:
            return None
        try:
            await create_order(db, customer, stock.version)
        except ConditionalConflictError:
            continue  # Another customer committed first. Nothing was written, so read the stock again.
        return customer, stock.version


async def print_status(db: Database, label: str) -> None:
    stock = await db.collection("stock").get("lamp")
    orders = [order for order in await db.collection("orders").get_many(CUSTOMERS) if order is not None]
    print(f"{label}: {len(orders)} orders, {stock.value['left']} lamps left")


async def main(directory: str) -> None:
    async with open_db(directory) as db:
        await db.collection("stock").put("lamp", {"left": 5})
        await print_status(db, "At opening time")
        outcomes = await asyncio.gather(*(buy_lamp(db, customer) for customer in CUSTOMERS))
        await print_status(db, f"After {len(CUSTOMERS)} customers at once")

    async with open_db(directory) as db:
        await print_status(db, "After a reopen")

        # Simulate a customer who lost the response and retries the same order.
        customer, stock_version = next(outcome for outcome in outcomes if outcome)
        result = await create_order(db, customer, stock_version)
        await print_status(db, f"After a retry (duplicate={result.duplicate})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(directory))
