"""The routes. They serve the page alone, and are no public interface."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from logitsieve.playground import controls, exports
from logitsieve.playground.chains import PageChain
from logitsieve.playground.config import PlaygroundConfig
from logitsieve.playground.guard import RequestGuard
from logitsieve.playground.loading import ModelLoader
from logitsieve.playground.messages import (
    ExportRequest,
    NotReadyError,
    PasteRequest,
    PhrasesRequest,
    StepRequest,
    TextError,
)
from logitsieve.playground.pastes import read_paste
from logitsieve.settings.engines import PROFILES
from logitsieve.stages.base import STAGES
from logitsieve.support.terminal import inert


def make_app(config: PlaygroundConfig, loader: ModelLoader) -> FastAPI:
    app = FastAPI(openapi_url=None)  # Its pages of docs would load scripts from outside.
    app.add_middleware(RequestGuard)
    for kind in (ValueError, NotReadyError, RequestValidationError):
        app.add_exception_handler(kind, _as_message)

    @app.get("/api/status")
    async def status() -> dict[str, Any]:
        return loader.status()

    @app.get("/api/catalogue")
    def catalogue() -> dict[str, Any]:
        classes = STAGES | {cls.__name__: cls for cls in config.stages}
        return {
            "stages": list(map(controls.describe, classes.values())),
            "engines": list(PROFILES),
            "chain": config.chain,
        }

    @app.post("/api/read")
    def read(paste: PasteRequest) -> dict[str, Any]:
        return read_paste(paste, config.stages, loader.model)

    @app.post("/api/phrases")
    def phrases(given: PhrasesRequest) -> dict[str, Any]:
        return {"phrases": given.phrases}

    @app.post("/api/export")
    def export(export: ExportRequest) -> dict[str, Any]:
        chain = PageChain(export.chain, config.stages, loader.model)
        if export.form in ("python", "command"):
            return exports.as_program(export, chain, config, loader.stepper_for(export.model))
        return exports.as_settings(export, chain, config)

    @app.post("/api/explain")
    def explain(asked: StepRequest) -> dict[str, Any]:
        return loader.stepper_for(asked.model).explain(asked)

    @app.post("/api/step")
    def step(asked: StepRequest) -> dict[str, Any]:
        return loader.stepper_for(asked.model).step(asked)

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


async def _as_message(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        return JSONResponse({"error": _in_plain_words(error.errors()[0])}, 422)
    status = {NotReadyError: 503, TextError: 422}.get(type(error), 400)
    blamed = {"stage": error.stage} if hasattr(error, "stage") else {}
    return JSONResponse({"error": inert(str(error))} | blamed, status)


def _in_plain_words(mistake: dict[str, Any]) -> str:
    names = [part for part in mistake["loc"] if isinstance(part, str)]
    name = inert(names[min(1, len(names) - 1)])
    if most := mistake.get("ctx", {}).get("max_length"):
        unit = "characters" if mistake["type"].startswith("string") else "tokens"
        return f"{name}: this may have at most {most} {unit}"
    return f"{name}: this is not a value that it can have"
