"""`logitsieve audit`."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from logitsieve.cli import options
from logitsieve.cli.output import DIFFERS, say
from logitsieve.cli.settings_source import read_settings_or_chain
from logitsieve.settings import auditing


class ExpectedVerdict(StrEnum):
    ARGMAX = "argmax"
    DETERMINISTIC = "deterministic"
    RANDOM = "random"


def audit(
    source: options.SettingsSource,
    engine: options.Engine = None,
    model: options.BaseModel = None,
    pick: options.Pick = None,
    expect: Annotated[
        ExpectedVerdict | None,
        typer.Option(help=f"Exit with status {DIFFERS} on any other verdict."),
    ] = None,
    as_json: options.AsJson = False,
    plugins: options.Plugins = None,
) -> None:
    """Show the chain that some settings really run, and whether it is greedy."""
    found = read_settings_or_chain(source, engine, model, pick, plugins)
    result = auditing.audit(found)
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)
    if expect is not None and result.verdict != expect:
        say(f"expected {expect}, but the verdict is {result.verdict}")
        raise typer.Exit(DIFFERS)
