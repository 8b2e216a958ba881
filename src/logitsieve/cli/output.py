"""What commands say besides their result, and how they end."""

import functools
import io
import os
import sys
from collections.abc import Callable
from typing import Any

import typer

from logitsieve.settings.findings import Topic
from logitsieve.settings.settings import Settings
from logitsieve.support.extras import MissingExtraError
from logitsieve.support.terminal import inert, visible

INTERRUPTED, PIPE_CLOSED = 130, 141  # What a shell reports for SIGINT and SIGPIPE.

DIFFERS = 3
"""The command worked, and the answer is no."""


def say(text: str) -> None:
    print(inert(text), file=sys.stderr, flush=True)


def say_dimmed(text: str) -> None:
    """With no end of line, and dimmed only on a terminal."""
    shown = inert(text) if os.environ.get("NO_COLOR") else typer.style(inert(text), dim=True)
    typer.echo(shown, nl=False, err=True)


def say_findings(settings: Settings, also_left_out: bool = True) -> None:
    for finding in settings.findings:
        if also_left_out or finding.topic != Topic.LEFT_OUT:
            say(f"note: {visible(str(finding))}")


def ending_cleanly(command: Callable[..., None]) -> Callable[..., None]:
    """Turn the failures that a user can cause into one message and an exit status."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            command(**options)
            sys.stdout.flush()
        except KeyboardInterrupt:
            say("\ninterrupted")
            raise typer.Exit(INTERRUPTED) from None
        except BrokenPipeError:
            # Python flushes stdout once more as it exits, which would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(PIPE_CLOSED) from None
        except (ValueError, OSError, MissingExtraError) as error:
            if isinstance(error, OSError) and error.filename:
                say(f"error: {error.filename}: {error.strerror}")
            else:
                say(f"error: {error}")
            raise typer.Exit(1) from None

    return run
