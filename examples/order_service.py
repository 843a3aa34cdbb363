"""An order service that keeps all its state in one store, which every worker shares.

In a clone of the repository:

    pip install ".[models]" fastapi uvicorn
    uvicorn --app-dir examples order_service:app --workers 4

    curl -X PUT localhost:8000/stock/lamp --json '{"left": 5}'
    curl localhost:8000/orders -H 'X-User: ada' -H 'Idempotency-Key: k1' --json '{"item": "lamp", "quantity": 2}'
    curl -N localhost:8000/events -H 'X-User: ada'

ORDERS_DB is the store's URL. The X-User header is a placeholder for authentication: any client can send any
user name and set the stock.
"""

import logging
import os
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

import anyio
from fastapi import Depends, FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from feltdb_async import Collection, Database, FeltDBError, ReadingTransaction, Record, make_id, open_db


class Stock(BaseModel):
    left: int = Field(ge=0)


class NewOrder(BaseModel):
    item: str
    quantity: int = Field(gt=0)


class Order(NewOrder):
    user: str
    placed_at: datetime
    note: str = ""


class OrderView(Order):
    id: str


class OrderPage(BaseModel):
    orders: list[OrderView]
    next_cursor: str | None


class Note(BaseModel):
    note: str = Field(max_length=1000)


@dataclass
class Shop:
    db: Database
    stock: Collection[Stock]
    orders: Collection[Order]
    stopping: threading.Event


@contextmanager
def watch_shutdown_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set.

    Uvicorn waits for open responses before it ends the lifespan, so event streams must detect the signal themselves.
    """
    stopping = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    handlers = {
        signal_number: handler
        for signal_number in signal_numbers
        if callable(handler := signal.getsignal(signal_number))
    }

    def handle_signal(signal_number, frame):
        stopping.set()
        handlers[signal_number](signal_number, frame)

    for signal_number in handlers:
        signal.signal(signal_number, handle_signal)
    try:
        yield stopping
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with open_db(os.environ.get("ORDERS_DB", "sqlite:///orders.db"), access="shared") as db:
        orders = db.collection("orders", model=Order)
        await orders.create_index("user", "placed_at")
        with watch_shutdown_signals() as stopping:
            app.state.shop = Shop(db, db.collection("stock", model=Stock), orders, stopping)
            yield


app = FastAPI(title="Orders", lifespan=lifespan)


@app.exception_handler(FeltDBError)
async def handle_database_error(request: Request, error: FeltDBError) -> JSONResponse:
    if error.status >= 500:  # The message may contain file paths, so it is only logged.
        logging.getLogger(__name__).error("The store failed", exc_info=error)
    return JSONResponse({"code": error.code, "detail": str(error) if error.status < 500 else None}, error.status)


async def get_shop(request: Request) -> Shop:
    return request.app.state.shop


ShopDependency = Annotated[Shop, Depends(get_shop)]
User = Annotated[str, Header(alias="X-User", min_length=1)]


def make_order_view(record: Record[Order]) -> OrderView:
    return OrderView(id=record.id, **record.value.model_dump())


def make_etag(record: Record[Order]) -> str:
    return f'"{record.version}"'


def require_owned_order(record: Record[Order] | None, user: str) -> Record[Order]:
    if record is None or record.value.user != user:
        raise HTTPException(404, "There is no such order.")
    return record


@app.put("/stock/{item}")
async def set_stock(shop: ShopDependency, item: str, stock: Stock) -> Stock:
    return (await shop.stock.put(item, stock)).value


@app.get("/stock/{item}")
async def get_stock(shop: ShopDependency, item: str) -> Stock:
    record = await shop.stock.get(item)
    return record.value if record else Stock(left=0)


@app.post("/orders", status_code=201)
async def create_order(
    shop: ShopDependency, user: User, new_order: NewOrder, idempotency_key: Annotated[str, Header(min_length=1)]
) -> OrderView:
    order = Order(user=user, placed_at=await shop.db.now(), **new_order.model_dump())

    async def reserve_stock(tx: ReadingTransaction) -> OrderView:
        stock = await tx.get(shop.stock, order.item)
        if stock is None or stock.value.left < order.quantity:
            raise HTTPException(409, "There is not enough in stock.")
        tx.put(shop.stock, order.item, Stock(left=stock.value.left - order.quantity))
        return OrderView(id=tx.add(shop.orders, order), **order.model_dump())

    # The id includes the user, so one user's key cannot retrieve another user's result.
    transaction_id = make_id(user, "order", idempotency_key)
    return await shop.db.transact(reserve_stock, transaction_id=transaction_id, payload=new_order, returns=OrderView)


@app.get("/orders")
async def list_orders(
    shop: ShopDependency, user: User, limit: Annotated[int, Query(ge=1, le=100)] = 20, cursor: str | None = None
) -> OrderPage:
    page = await shop.orders.query({"user": user}, order_by="-placed_at", limit=limit, cursor=cursor)
    return OrderPage(orders=[make_order_view(record) for record in page.records], next_cursor=page.next_cursor)


@app.get("/orders/{id}")
async def get_order(shop: ShopDependency, user: User, id: str, response: Response) -> OrderView:
    record = require_owned_order(await shop.orders.get(id), user)
    response.headers["ETag"] = make_etag(record)
    return make_order_view(record)


@app.patch("/orders/{id}")
async def set_note(
    shop: ShopDependency,
    user: User,
    id: str,
    note: Note,
    response: Response,
    if_match: Annotated[str | None, Header()] = None,
) -> OrderView:
    record = require_owned_order(await shop.orders.get(id), user)
    if if_match is None:
        raise HTTPException(428, "Send the order's ETag as If-Match.")
    result = if_match == make_etag(record) and await shop.orders.update_if_version(
        id, record.version, note.model_dump()
    )
    if not result:
        raise HTTPException(412, "The order has changed. Fetch it again.")
    response.headers["ETag"] = make_etag(result.record)
    return make_order_view(result.record)


@app.get("/events")
async def stream_events(
    shop: ShopDependency, user: User, last_event_id: Annotated[int | None, Header()] = None
) -> StreamingResponse:
    """Stream the current value of each of the user's orders when it changes. An event's id is its revision."""
    # Open the feed before the response starts, so that an expired id gets status 410.
    feed = await shop.db.watch("now" if last_event_id is None else last_event_id, [shop.orders])

    async def generate_events() -> AsyncIterator[str]:
        async with feed:
            while not shop.stopping.is_set():
                # An id without data keeps the connection alive, and moves the point where the client resumes.
                yield f"id: {feed.revision}\n\n"
                with anyio.move_on_after(1) as timeout_scope:
                    commit = await anext(feed)
                if timeout_scope.cancelled_caught:
                    continue
                for record in await shop.orders.get_many(change.id for change in commit.changes):
                    if record and record.value.user == user:
                        yield f"id: {commit.revision}\ndata: {make_order_view(record).model_dump_json()}\n\n"

    return StreamingResponse(generate_events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})
