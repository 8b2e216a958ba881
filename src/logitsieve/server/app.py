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

from logitsieve.generation.cache_pool import CachePool
from logitsieve.server.access import Access
from logitsieve.server.chains import OVERRIDDEN
from logitsieve.server.deltas import Delta, generate_deltas
from logitsieve.server.errors import ApiError, as_api_error
from logitsieve.server.parsing import ServerConfig, parse_request
from logitsieve.server.requests import ChatBody, CompletionBody
from logitsieve.server.responses import ResponseBuilder
from logitsieve.server.scheduler import QueueEntry, Scheduler

MAX_BODY_BYTES = 4 * 2**20


class Server(uvicorn.Server):
    def __init__(self, config: ServerConfig, access: Access, cache_bytes: int) -> None:
        self._config, self._scheduler, self._pool = config, Scheduler(), CachePool(cache_bytes)
        self._watchers: set[asyncio.Task[None]] = set()
        self._has_told = False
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
        self._scheduler.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._scheduler.stop()
        await super().shutdown(sockets)
        await run_in_threadpool(self._scheduler.join)  # A model must not be freed while it runs.

    def _routes(self) -> FastAPI:
        app = FastAPI(openapi_url=None)  # Its pages of docs would load scripts from outside.
        app.add_exception_handler(HTTPException, _no_route)
        name = self._config.model.name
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
        queue = _DeltaQueue()
        entry = QueueEntry(queue.put)
        try:
            data = await _body_of(request)
            self._scheduler.admit(entry)
            watcher = asyncio.create_task(self._leave_with(request, entry))
            self._watchers.add(watcher)  # The event loop holds a task only weakly.
            watcher.add_done_callback(self._watchers.discard)
            parsed = await run_in_threadpool(lambda: parse_request(self._config, kind.read(data)))
            self._tell_of_overridden(parsed.metadata["unused"])
            self._scheduler.begin(entry, generate_deltas(parsed, self._pool, queue.put))
            response = ResponseBuilder(parsed)
            # A stream waits for its first part too, so that an early error has its own status.
            deltas = [await anext(queue)]
            if parsed.body.stream:
                events = _events(response, deltas[0], queue)
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                return responses.StreamingResponse(events, 200, headers, "text/event-stream")
            deltas += [delta async for delta in queue]
            return responses.JSONResponse(response.whole(deltas))
        except Exception as error:
            self._scheduler.leave(entry)
            return as_api_error(error).response()

    def _tell_of_overridden(self, unused: dict[str, str]) -> None:
        """An app does not show `unused`, so its user would wonder why the sliders do nothing."""
        names = [name for name, reason in unused.items() if reason == OVERRIDDEN]
        if names and not self._has_told:
            self._has_told = True
            self._config.say(
                f"note: the server's chain overrides a request's {', '.join(names)}. To let "
                "requests choose, start it without --chain and --settings. This is said only once."
            )

    async def _leave_with(self, request: Request, entry: QueueEntry) -> None:
        """This also ends once the reply has been sent."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._scheduler.leave(entry, ApiError("the client left"))


class _DeltaQueue:
    """Carries a request's parts from the model's thread, then None or an error."""

    def __init__(self) -> None:
        self._loop, self._queue = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def put(self, item: Delta | Exception | None) -> None:
        self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    def __aiter__(self) -> "_DeltaQueue":
        return self

    async def __anext__(self) -> Delta:
        item: Delta | Exception | None = await self._queue.get()
        if isinstance(item, Delta):
            return item
        raise item or StopAsyncIteration


async def _events(response: ResponseBuilder, first: Delta, rest: _DeltaQueue) -> AsyncIterator[str]:
    def lines(chunks: Any) -> str:
        return "".join(f"data: {json.dumps(chunk, allow_nan=False)}\n\n" for chunk in chunks)

    try:
        yield lines(response.chunks(first))
        async for delta in rest:
            yield lines(response.chunks(delta))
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
