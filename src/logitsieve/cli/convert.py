"""`logitsieve convert`."""

from typing import Annotated

import typer

from logitsieve.cli import options
from logitsieve.cli.output import DIFFERS, say, say_findings
from logitsieve.cli.settings_source import read_settings_or_chain
from logitsieve.settings import converting
from logitsieve.settings.auditing.unknown_settings import UNSTATED_DO_SAMPLE
from logitsieve.settings.findings import unread_in
from logitsieve.settings.settings import Settings
from logitsieve.support.terminal import visible


def convert(
    source: options.SettingsSource,
    to: Annotated[str, typer.Option(metavar="ENGINE", help="The engine to write settings for.")],
    engine: options.Engine = None,
    model: options.BaseModel = None,
    pick: options.Pick = None,
    nearest: Annotated[
        bool, typer.Option("--nearest", help="Write the nearest settings if none are exact.")
    ] = False,
    plugins: options.Plugins = None,
) -> None:
    """Write settings for another engine, with its hidden defaults turned off."""
    found = read_settings_or_chain(source, engine, model, pick, plugins)
    result = converting.convert(found, to, nearest=nearest)
    if isinstance(found, Settings):
        say_findings(found, also_left_out=False)
    for note in result.notes:
        say(f"note: {visible(note)}")
    for difference in result.differences:
        say(f"differs: {visible(difference)}")
    if result.differences and not nearest:
        is_partial = isinstance(found, Settings) and (
            unread_in(found.findings) or UNSTATED_DO_SAMPLE in result.differences
        )
        problem = (
            "the settings were not all read" if is_partial else f"{to} cannot run the same chain"
        )
        say(f"error: {problem}. Pass --nearest to accept these differences.")
        raise typer.Exit(DIFFERS)
    print(result.text)
