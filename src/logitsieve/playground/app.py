"""The routes. They serve the page alone, and are no public interface."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from logitsieve.playground import clipboard, controls
from logitsieve.playground.guard import Guard
from logitsieve.playground.loading import Loader, NotReadyError
from logitsieve.playground.messages import Export, Paste, Place, TextError
from logitsieve.settings.engines import PROFILES
from logitsieve.stages.base import STAGES
from logitsieve.support.terminal import inert


def make_app(launch: clipboard.Launch, loader: Loader) -> FastAPI:
    app = FastAPI(openapi_url=None)  # Its pages of docs would load scripts from outside.
    app.add_middleware(Guard)
    for kind in (ValueError, NotReadyError, RequestValidationError):
        app.add_exception_handler(kind, _as_message)

    @app.get("/api/status")
    async def status() -> dict[str, Any]:
        return loader.status()

    @app.get("/api/catalogue")
    def catalogue() -> dict[str, Any]:
        classes = STAGES | {cls.__name__: cls for cls in launch.stages}
        return {
            "stages": list(map(controls.describe, classes.values())),
            "engines": list(PROFILES),
            "model": launch.model,
            "chain": launch.chain,
        }

    @app.post("/api/read")
    def read(paste: Paste) -> dict[str, Any]:
        return clipboard.read_paste(paste, launch, loader.texts)

    @app.post("/api/export")
    def export(wanted: Export) -> dict[str, Any]:
        return clipboard.export(wanted, launch)

    @app.post("/api/explain")
    def explain(place: Place) -> dict[str, Any]:
        return loader.writer.explain(place)

    @app.post("/api/step")
    def step(place: Place) -> dict[str, Any]:
        return loader.writer.step(place)

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


async def _as_message(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        name = next(part for part in reversed(first["loc"]) if isinstance(part, str))
        return JSONResponse({"error": f"{name}: {first['msg']}"}, 422)
    status = {NotReadyError: 503, TextError: 422}.get(type(error), 400)
    message = str(error).removeprefix("row 0: ").removeprefix("row 0 ")  # The page has no rows.
    return JSONResponse({"error": inert(message)}, status)
