"""Refusals, in the form that OpenAI's clients read."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from logitsieve.generation.model import TooLongError
from logitsieve.support.terminal import inert

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        details = {"message": inert(str(self)), "type": kind, "param": self.param}
        return {"error": details | {"code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def unsupported(name: str, param: str | None = None) -> ApiError:
    return ApiError(f"logitsieve does not support {name}", param or name, "unsupported_parameter")


def as_api_error(error: Exception, param: str | None = None) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValueError):
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        return ApiError(str(error), param, code)
    logging.getLogger("uvicorn.error").error("a request failed", exc_info=error)
    return ApiError(f"the server failed with {type(error).__name__}: see its log", status=500)
