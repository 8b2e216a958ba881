"""First-use set-up, such as a late import, that neither Ctrl-C nor a fork can leave half done."""

import concurrent.futures.thread  # noqa: F401 (see `_register`)
import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType

no_fork = threading.RLock()
"""A fork waits while this is held. A lock that the child inherited would never be freed."""


def _register() -> None:
    # Later hooks run first. Those of `logging` and of thread pools take locks that an import may
    # need, so they must be registered by now.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
        )


_register()


def start(work: Callable[[], None]) -> Callable[[], None]:
    """Run `work` on a thread, where no signal can stop it. Returns a function that waits for it."""
    thread = threading.Thread(target=work, name="logitsieve set-up", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The interpreter is shutting down, or may have no more threads.
        work()
        return lambda: None
    return thread.join


def import_whole(name: str) -> ModuleType:
    """An import that is cut short leaves a package without some of its modules, for good."""

    def work() -> None:
        with no_fork, contextlib.suppress(Exception):  # The import below raises it for the caller.
            importlib.import_module(name)

    if name not in sys.modules:
        start(work)()
    return importlib.import_module(name)
