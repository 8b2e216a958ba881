"""The one thread that runs the model. Requests share its time equally, a step at a time."""

import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass

from logitsieve.server.errors import ApiError

MAX_RUNNING, MAX_WAITING = 4, 32

Steps = Generator[None, None, None]


@dataclass(eq=False)
class Place:
    """A request's place in the queue."""

    end: Callable[[Exception | None], None]
    """Is told once that there will be no more, and of any error."""
    steps: Steps | None = None
    seconds: float = 0.0
    """How long its steps have taken, counted from where the others stood when it joined."""


class Worker(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="model", daemon=True)
        self._places: list[Place] = []
        self._changed, self._is_stopping = threading.Condition(), False

    def admit(self, place: Place) -> None:
        with self._changed:
            if self._is_stopping:
                raise _stopping()
            if len(self._places) >= MAX_RUNNING + MAX_WAITING:
                message = f"the queue is full: {MAX_RUNNING} requests run and {MAX_WAITING} wait"
                raise ApiError(message, code="queue_full", status=429)
            self._places.append(place)

    def begin(self, place: Place, steps: Steps) -> None:
        with self._changed:
            place.steps = steps
            self._changed.notify()

    def leave(self, place: Place, error: Exception | None = None) -> None:
        with self._changed:
            if place in self._places:
                self._places.remove(place)
                place.end(error)

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            for place in list(self._places):
                self.leave(place, _stopping())
            self._changed.notify()

    def run(self) -> None:
        running: dict[Place, Steps] = {}
        while True:
            with self._changed:
                self._changed.wait_for(lambda: running or self._is_stopping or self._ready())
                if self._is_stopping:
                    return
                ready = self._ready()
            for place in running.keys() - ready.keys():
                running.pop(place).close()
            for place, steps in ready.items():
                if len(running) < MAX_RUNNING and place not in running:
                    place.seconds = min((other.seconds for other in running), default=0.0)
                    running[place] = steps
            if running:  # In plain turns, a request with slow steps would set everyone's pace.
                place = min(running, key=lambda one: one.seconds)
                started = time.perf_counter()
                self._step(place, running[place])
                place.seconds += time.perf_counter() - started

    def _ready(self) -> dict[Place, Steps]:
        return {place: place.steps for place in self._places if place.steps}

    def _step(self, place: Place, steps: Steps) -> None:
        try:
            next(steps)
        except StopIteration:
            self.leave(place)
        except Exception as error:  # It is this request's, and the others go on.
            self.leave(place, error)


def _stopping() -> ApiError:
    return ApiError("the server is stopping", status=503)
