"""The routes. They serve the page alone, and are no public interface."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from logitsieve.playground import controls, exports
from logitsieve.playground.chains import PageChain
from logitsieve.playground.guard import Guard
from logitsieve.playground.launch import Launch
from logitsieve.playground.loading import Loader
from logitsieve.playground.messages import Export, NotReadyError, Paste, Place, TextError
from logitsieve.playground.pastes import read_paste
from logitsieve.settings.engines import PROFILES
from logitsieve.stages.base import STAGES
from logitsieve.support.terminal import inert


def make_app(launch: Launch, loader: Loader) -> FastAPI:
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
            "chain": launch.chain,
        }

    @app.post("/api/read")
    def read(paste: Paste) -> dict[str, Any]:
        return read_paste(paste, launch.stages, loader.model)

    @app.post("/api/export")
    def export(wanted: Export) -> dict[str, Any]:
        chain = PageChain(wanted.chain, launch.stages, loader.model)
        if wanted.form in ("python", "command"):
            return exports.as_program(wanted, chain, launch, loader.writer_for(wanted.model))
        return exports.as_settings(wanted, chain)

    @app.post("/api/explain")
    def explain(place: Place) -> dict[str, Any]:
        return loader.writer_for(place.model).explain(place)

    @app.post("/api/step")
    def step(place: Place) -> dict[str, Any]:
        return loader.writer_for(place.model).step(place)

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


async def _as_message(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        return JSONResponse({"error": _in_plain_words(error.errors()[0])}, 422)
    status = {NotReadyError: 503, TextError: 422}.get(type(error), 400)
    place = {"stage": error.stage} if hasattr(error, "stage") else {}
    return JSONResponse({"error": inert(str(error))} | place, status)


def _in_plain_words(mistake: dict[str, Any]) -> str:
    names = [part for part in mistake["loc"] if isinstance(part, str)]
    name = inert(names[min(1, len(names) - 1)])
    if most := mistake.get("ctx", {}).get("max_length"):
        unit = "characters" if mistake["type"].startswith("string") else "tokens"
        return f"{name}: this may have at most {most} {unit}"
    return f"{name}: this is not a value that it can have"
