"""Locks that are safe across a fork."""

import os
import threading


def fork_safe_lock() -> "threading.RLock":
    """A fork waits while it is held. A lock that the child inherited would never be freed."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
