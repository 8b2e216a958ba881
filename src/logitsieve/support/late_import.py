"""A late import that neither Ctrl-C nor a fork can leave half done."""

import concurrent.futures.thread  # noqa: F401 (see `_register`)
import contextlib
import importlib
import os
import sys
import threading
from types import ModuleType

_no_fork = threading.RLock()
"""A fork waits while this is held. A lock that the child inherited would never be freed."""


def _register() -> None:
    # Later hooks run first. Those of `logging` and of thread pools take locks that an import may
    # need, so they must be registered by now.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_no_fork.acquire,
            after_in_parent=_no_fork.release,
            after_in_child=_no_fork.release,
        )


_register()


def import_whole(name: str) -> ModuleType:
    """An import that is cut short leaves a package without some of its modules, for good."""

    def work() -> None:
        with _no_fork, contextlib.suppress(Exception):  # The import below raises it for the caller.
            importlib.import_module(name)

    if name not in sys.modules:
        thread = threading.Thread(target=work, name="logitsieve import", daemon=True)
        # No signal can stop a thread. None can start if the interpreter is shutting down.
        with contextlib.suppress(RuntimeError):
            thread.start()
            thread.join()
    return importlib.import_module(name)
