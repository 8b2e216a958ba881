"""The one thread that runs the model. Requests share its time equally, a step at a time."""

import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass

from logitsieve.server.errors import ApiError

MAX_RUNNING, MAX_WAITING = 4, 32

Steps = Generator[None, None, None]


@dataclass(eq=False)
class QueueEntry:
    """A request's entry in the queue."""

    end: Callable[[Exception | None], None]
    """Is told once that there will be no more, and of any error."""
    steps: Steps | None = None
    seconds: float = 0.0
    """How long its steps have taken, counted from where the others stood when it joined."""


class Scheduler(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="model", daemon=True)
        self._entries: list[QueueEntry] = []
        self._changed, self._is_stopping = threading.Condition(), False

    def admit(self, entry: QueueEntry) -> None:
        with self._changed:
            if self._is_stopping:
                raise _stopping()
            if len(self._entries) >= MAX_RUNNING + MAX_WAITING:
                message = f"the queue is full: {MAX_RUNNING} requests run and {MAX_WAITING} wait"
                raise ApiError(message, code="queue_full", status=429)
            self._entries.append(entry)

    def begin(self, entry: QueueEntry, steps: Steps) -> None:
        with self._changed:
            entry.steps = steps
            self._changed.notify()

    def leave(self, entry: QueueEntry, error: Exception | None = None) -> None:
        with self._changed:
            if entry in self._entries:
                self._entries.remove(entry)
                entry.end(error)

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            for entry in list(self._entries):
                self.leave(entry, _stopping())
            self._changed.notify()

    def run(self) -> None:
        running: dict[QueueEntry, Steps] = {}
        while True:
            with self._changed:
                self._changed.wait_for(lambda: running or self._is_stopping or self._ready())
                if self._is_stopping:
                    return
                ready = self._ready()
            for entry in running.keys() - ready.keys():
                running.pop(entry).close()
            for entry, steps in ready.items():
                if len(running) < MAX_RUNNING and entry not in running:
                    entry.seconds = min((other.seconds for other in running), default=0.0)
                    running[entry] = steps
            if running:  # In plain turns, a request with slow steps would set everyone's pace.
                entry = min(running, key=lambda one: one.seconds)
                started = time.perf_counter()
                self._step(entry, running[entry])
                entry.seconds += time.perf_counter() - started

    def _ready(self) -> dict[QueueEntry, Steps]:
        return {entry: entry.steps for entry in self._entries if entry.steps}

    def _step(self, entry: QueueEntry, steps: Steps) -> None:
        try:
            next(steps)
        except StopIteration:
            self.leave(entry)
        except Exception as error:  # It is this request's, and the others go on.
            self.leave(entry, error)


def _stopping() -> ApiError:
    return ApiError("the server is stopping", status=503)
