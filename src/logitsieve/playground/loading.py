"""Loads the model while the page is already up."""

import secrets
import threading
from collections.abc import Callable
from typing import Any

from logitsieve.generation.chains import models_chain, with_thinking
from logitsieve.generation.loading import open_model
from logitsieve.generation.model import LoadedModel
from logitsieve.playground.config import PlaygroundConfig
from logitsieve.playground.messages import NotReadyError
from logitsieve.playground.stepper import TextStepper
from logitsieve.syntax import parse


class ModelLoader(threading.Thread):
    def __init__(self, config: PlaygroundConfig, say: Callable[[str], None]) -> None:
        super().__init__(daemon=True)
        self._config, self._say = config, say
        self._stepper: TextStepper | None = None
        self._status = "loading", "Loading the model"
        self._start: dict[str, str] | None = None
        self._run = secrets.token_hex(8)
        """By this, a page notices that the server has been started again."""

    def run(self) -> None:
        try:
            model = open_model(self._config.model, self._config.loading)
            self._status = "loading", "Preparing the sampler"
            self._start = self._starting_chain(model)
            self._stepper = TextStepper(model, self._config.stages, self._config.thinking)
        except Exception as error:  # Whatever it is, the page must not wait for ever.
            self._status = "failed", str(error) or type(error).__name__
            self._say(f"error: {self._status[1]}")
        else:
            self._status = "ready", f"{model.vocabulary:,} tokens"
            self._say(f"{self._config.model} is ready")

    def _starting_chain(self, model: LoadedModel) -> dict[str, str] | None:
        """That of a new page, if it is not the usual one."""
        config = self._config
        chain, origin = models_chain(model, is_chat=True, default=config.chain)
        chain = with_thinking(model, chain, config.thinking_options)
        is_usual = chain == parse(config.chain, config.stages)
        return None if is_usual else {"chain": str(chain), "origin": origin}

    def status(self) -> dict[str, Any]:
        state, message = self._status
        chats = self._stepper is None or self._stepper.model.has_chat_template
        about = {"model": self._config.model, "run": self._run, "start": self._start}
        return about | {"state": state, "message": message, "chats": chats}

    @property
    def model(self) -> LoadedModel | None:
        return None if self._stepper is None else self._stepper.model

    def stepper_for(self, model: str | None) -> TextStepper:
        if model not in (None, self._config.model):
            raise NotReadyError(f"The server now runs another model, {self._config.model}.")
        if self._stepper is None:
            raise NotReadyError(self._status[1])
        return self._stepper
