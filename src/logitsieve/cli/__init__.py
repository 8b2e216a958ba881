"""The `logitsieve` command."""

from typing import Annotated

import typer

from logitsieve import __version__
from logitsieve.cli.audit import audit
from logitsieve.cli.chat import chat
from logitsieve.cli.compare import compare
from logitsieve.cli.compile import compile_kernels
from logitsieve.cli.convert import convert
from logitsieve.cli.explain import explain
from logitsieve.cli.generate import generate
from logitsieve.cli.output import ending_cleanly
from logitsieve.cli.play import play
from logitsieve.cli.probe import probe
from logitsieve.cli.serve import serve
from logitsieve.cli.stages import stages

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (generate, chat, serve, explain, audit, probe, convert, play, compare, stages):
    app.command()(ending_cleanly(command))
app.command("compile")(ending_cleanly(compile_kernels))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"logitsieve {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """An exact, fast and reproducible sampler for language models."""


def main() -> None:
    app(prog_name="logitsieve")
