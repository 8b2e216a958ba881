"""Loads the model while the page is already up."""

import secrets
import threading
from collections.abc import Callable
from typing import Any

from logitsieve.generation.loading import load_runner
from logitsieve.generation.model import Runner
from logitsieve.playground.launch import Launch
from logitsieve.playground.messages import NotReadyError
from logitsieve.playground.writer import Writer


class Loader(threading.Thread):
    def __init__(self, launch: Launch, say: Callable[[str], None]) -> None:
        super().__init__(daemon=True)
        self._launch, self._say = launch, say
        self._writer: Writer | None = None
        self._status = "loading", "Loading the model"
        self._run = secrets.token_hex(8)
        """By this, a page notices that the server has been started again."""

    def run(self) -> None:
        try:
            model = load_runner(self._launch.model, self._launch.device)
            self._status = "loading", "Preparing the sampler"
            self._writer = Writer(model, self._launch.stages)
        except Exception as error:  # Whatever it is, the page must not wait for ever.
            self._status = "failed", str(error) or type(error).__name__
            self._say(f"error: {self._status[1]}")
        else:
            self._status = "ready", f"{model.vocabulary:,} tokens"
            self._say(f"{self._launch.model} is ready")

    def status(self) -> dict[str, Any]:
        state, message = self._status
        chats = self._writer is None or self._writer.model.has_chat_template
        about = {"model": self._launch.model, "run": self._run}
        return about | {"state": state, "message": message, "chats": chats}

    @property
    def model(self) -> Runner | None:
        return None if self._writer is None else self._writer.model

    def writer_for(self, model: str | None) -> Writer:
        if model not in (None, self._launch.model):
            raise NotReadyError(f"The server now runs another model, {self._launch.model}.")
        if self._writer is None:
            raise NotReadyError(self._status[1])
        return self._writer
