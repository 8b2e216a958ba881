"""The routes."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from starlette import responses
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from logitsieve.server.access import Access
from logitsieve.server.caches import CachePool
from logitsieve.server.errors import ApiError, as_api_error
from logitsieve.server.orders import Setup, make_order
from logitsieve.server.requests import ChatBody, CompletionBody
from logitsieve.server.responses import Response
from logitsieve.server.worker import Place, Worker
from logitsieve.server.writing import Part, write

MAX_BODY_BYTES = 4 * 2**20


class Server(uvicorn.Server):
    def __init__(self, setup: Setup, access: Access, cache_bytes: int) -> None:
        self._setup, self._worker, self._pool = setup, Worker(), CachePool(cache_bytes)
        self._watchers: set[asyncio.Task[None]] = set()
        super().__init__(
            uvicorn.Config(
                access.guarded(self._routes()),
                log_level="warning",
                ws="none",
                lifespan="off",
                interface="asgi3",
                timeout_graceful_shutdown=5,  # For a client that has stopped reading.
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.stop()
        await super().shutdown(sockets)
        await run_in_threadpool(self._worker.join)  # A model must not be freed while it runs.

    def _routes(self) -> FastAPI:
        app = FastAPI(openapi_url=None)  # Its pages of docs would load scripts from outside.
        app.add_exception_handler(HTTPException, _no_route)
        name = self._setup.model.name
        card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "logitsieve",
        }

        @app.get("/health")
        async def health() -> dict[str, Any]:
            return {"status": "ok"}

        @app.get("/v1/models")
        async def models() -> dict[str, Any]:
            return {"object": "list", "data": [card]}

        @app.get("/v1/models/{wanted:path}")
        async def model(wanted: str) -> responses.Response:
            missing = ApiError(f"this server has only {name}", "model", "model_not_found", 404)
            return responses.JSONResponse(card) if wanted == name else missing.response()

        @app.post("/v1/chat/completions")
        async def chat(request: Request) -> responses.Response:
            return await self._answer(request, ChatBody)

        @app.post("/v1/completions")
        async def complete(request: Request) -> responses.Response:
            return await self._answer(request, CompletionBody)

        return app

    async def _answer(
        self, request: Request, kind: type[ChatBody | CompletionBody]
    ) -> responses.Response:
        inbox = _Inbox()
        place = Place(inbox.put)
        try:
            data = await _body_of(request)
            self._worker.admit(place)
            watcher = asyncio.create_task(self._leave_with(request, place))
            self._watchers.add(watcher)  # The event loop holds a task only weakly.
            watcher.add_done_callback(self._watchers.discard)
            order = await run_in_threadpool(lambda: make_order(self._setup, kind.read(data)))
            self._worker.begin(place, write(order, self._pool, inbox.put))
            response = Response(order)
            # A stream waits for its first part too, so that an early error has its own status.
            parts = [await anext(inbox)]
            if order.body.stream:
                events = _events(response, parts[0], inbox)
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                return responses.StreamingResponse(events, 200, headers, "text/event-stream")
            parts += [part async for part in inbox]
            return responses.JSONResponse(response.whole(parts))
        except Exception as error:
            self._worker.leave(place)
            return as_api_error(error).response()

    async def _leave_with(self, request: Request, place: Place) -> None:
        """This also ends once the reply has been sent."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._worker.leave(place, ApiError("the client left"))


class _Inbox:
    """Carries a request's parts from the model's thread, then None or an error."""

    def __init__(self) -> None:
        self._loop, self._queue = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def put(self, item: Part | Exception | None) -> None:
        self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    def __aiter__(self) -> "_Inbox":
        return self

    async def __anext__(self) -> Part:
        item: Part | Exception | None = await self._queue.get()
        if isinstance(item, Part):
            return item
        raise item or StopAsyncIteration


async def _events(response: Response, first: Part, rest: _Inbox) -> AsyncIterator[str]:
    def lines(chunks: Any) -> str:
        return "".join(f"data: {json.dumps(chunk, allow_nan=False)}\n\n" for chunk in chunks)

    try:
        yield lines(response.chunks(first))
        async for part in rest:
            yield lines(response.chunks(part))
        yield lines(response.last_chunks()) + "data: [DONE]\n\n"
    except Exception as error:
        yield lines([as_api_error(error).body()])


async def _body_of(request: Request) -> bytes:
    too_large = ApiError(f"a request is limited to {MAX_BODY_BYTES // 2**20} MB", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError("the client left") from None
    return bytes(data)


async def _no_route(request: Request, error: Exception) -> responses.Response:
    assert isinstance(error, HTTPException)
    message = (
        f"there is no route {request.method} {request.url.path[:80]}. This server has POST "
        "/v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
    )
    return ApiError(message, status=error.status_code).response()
