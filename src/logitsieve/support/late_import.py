"""A late import that neither Ctrl-C nor a fork can leave half done."""

import concurrent.futures.thread  # noqa: F401 (see `_no_fork`)
import contextlib
import importlib
import sys
import threading
from types import ModuleType

from logitsieve.support.forking import fork_safe_lock

# Later fork hooks run first. Those of `logging` and of thread pools take locks that an import may
# need, so they must be registered by now.
_no_fork = fork_safe_lock()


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
