"""`logitsieve probe`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from logitsieve.cli import options
from logitsieve.cli.audit import ExpectedVerdict
from logitsieve.cli.output import DIFFERS, say
from logitsieve.probing.probe import BUDGET, TIMEOUT, Prober
from logitsieve.probing.report import Probe, ProbeError
from logitsieve.support.limits import MAX_SETTINGS_BYTES


def probe(
    url: Annotated[
        str,
        typer.Argument(
            metavar="URL",
            help="An OpenAI-compatible API, such as http://127.0.0.1:8080/v1, or Ollama's /api.",
        ),
    ],
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The model to ask for.", show_default="the only one"),
    ] = None,
    request: Annotated[
        str | None,
        typer.Option(metavar="JSON_OR_FILE", help="The fields that the verdict is for."),
    ] = None,
    expect: Annotated[
        ExpectedVerdict | None,
        typer.Option(help=f"Exit with status {DIFFERS} on any other verdict."),
    ] = None,
    budget: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most tokens to have generated.")
    ] = BUDGET,
    api_key_env: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The environment variable that holds the server's key."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="The longest wait for one reply.")
    ] = TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Measure a running server: is a request greedy, which fields work, and what is hidden?"""

    def show(findings: Probe) -> None:
        print(json.dumps(findings.to_dict(), indent=2) if as_json else f"\n{findings}", flush=True)

    fields = None if request is None else _read_request(request)
    prober = Prober(url, model, fields, budget, api_key_env, timeout, say)
    try:
        result = prober.run()
    except ProbeError as error:
        if as_json or error.findings.prompt_tokens or error.findings.requests > 1:
            show(error.findings)
        raise
    except KeyboardInterrupt:
        show(prober.findings("interrupted"))
        raise
    show(result)
    if expect is not None and result.verdict != expect:
        say(f"expected {expect}, but the verdict is {result.verdict}")
        raise typer.Exit(DIFFERS)


def _read_request(argument: str) -> Any:
    data: str | bytes = argument
    if argument == "-":
        data = sys.stdin.buffer.read(MAX_SETTINGS_BYTES + 1)
    elif os.path.exists(argument):  # noqa: PTH110 (unlike Path's, it takes text too long for a name)
        with Path(argument).open("rb") as file:
            data = file.read(MAX_SETTINGS_BYTES + 1)
    elif not argument.lstrip().startswith(("{", "[")):
        raise ValueError(f"--request is neither a JSON object nor a file: {argument[:80]!r}")
    if len(data) > MAX_SETTINGS_BYTES:
        raise ValueError(f"--request is limited to {MAX_SETTINGS_BYTES >> 20} MB")
    try:
        return json.loads(data)  # Given bytes, it knows UTF-16 and byte order marks.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--request is not valid JSON: {error}") from None
