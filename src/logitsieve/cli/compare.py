"""`logitsieve compare`."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from logitsieve.cli import options
from logitsieve.cli.output import say
from logitsieve.comparing import corpus, tables
from logitsieve.comparing.study import Study, TextSource
from logitsieve.core.tokenizer import resolve_text
from logitsieve.generation.loading import open_model
from logitsieve.generation.model import LoadOptions
from logitsieve.plan.queries import needs_negative
from logitsieve.sampling import sample
from logitsieve.support.terminal import visible
from logitsieve.syntax import parse


def compare(
    chains: Annotated[
        list[str], typer.Option("--chain", metavar="TEXT", help="A chain. Give one or more.")
    ],
    model: options.ModelName = options.DEFAULT_MODEL,
    prompts: Annotated[int, typer.Option(min=1, metavar="N", help="How many prompts.")] = 32,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="For each prompt.")] = 100,
    seed: options.Seed = None,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Human text, in UTF-8.", show_default="US addresses"),
    ] = None,
    as_json: options.AsJson = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page with plots and texts.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, metavar="N", help="Prompts at a time.")] = 32,
    device: options.Device = None,
    dtype: options.Dtype = None,
    context_size: options.ContextSize = None,
    gpu_layers: options.GpuLayers = None,
    threads: options.Threads = None,
    plugins: options.Plugins = None,
) -> None:
    """Continue the same prompts with each chain, and measure the texts beside people's."""
    stages, seed = options.load_plugins(plugins), options.chosen_seed(seed)
    parsed = [parse(chain, stages) for chain in chains]
    if any(map(needs_negative, parsed)):
        raise ValueError("compare has no negative prompts, so it cannot run Guidance")
    if report is not None:
        from logitsieve.comparing.report import as_html  # A missing extra is best told now.

        _check_writable(report, text)
    documents = corpus.addresses() if text is None else [corpus.read_text(text)]

    loaded = open_model(model, LoadOptions(device, dtype, context_size, gpu_layers, threads))
    if corpus.PROMPT_TOKENS + max_tokens > loaded.context_size:
        raise ValueError(
            f"this model's context holds {loaded.context_size:,} tokens, "
            f"so --max-tokens can be at most {loaded.context_size - corpus.PROMPT_TOKENS:,}"
        )
    text_sources = [TextSource(tables.HUMAN, None)]
    text_sources += [
        TextSource(str(chain), resolve_text(chain, loaded.tokenizer)) for chain in parsed
    ]
    passages = corpus.choose_passages(documents, loaded.tokenizer, prompts, max_tokens, seed)
    prompt = passages[0].prompt
    first_logits = loaded.new_cache().logits(prompt)[0]
    # Each chain makes its first draw now, so that a bad id is not found after the others have run.
    for text_source in text_sources[1:]:
        sample(first_logits, text_source.chain or "", seed=seed, prompt=prompt, backend="reference")

    study = Study(loaded, passages, text_sources, seed)
    source = corpus.ADDRESSES if text is None else text.name
    say(f"seed: {seed}\ntext: {source}")
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)  # As Ctrl-C does.
    try:
        _run_with_progress(study, batch, prompts * max_tokens)
    finally:  # Whatever stopped it, the finished texts are reported.
        signal.signal(signal.SIGTERM, earlier)
        if text_sources[0].texts:
            results = study.results(model=model, corpus=source)
            if report is not None:
                report.write_text(as_html(study, results), encoding="utf-8")
            print(json.dumps(results, indent=2) if as_json else tables.as_text(results))


def _check_writable(report: Path, text: Path | None) -> None:
    if report.is_dir() or not os.access(report if report.exists() else report.parent, os.W_OK):
        raise ValueError(f"cannot write the report to {report}")
    if text is not None and report.resolve() == text.resolve():
        raise ValueError("--report would overwrite --text")


def _run_with_progress(study: Study, batch: int, tokens_each: int) -> None:
    from rich import progress
    from rich.console import Console

    label = progress.TextColumn("{task.description}", markup=False)
    columns = (
        label,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        request = bar.add_task("", total=tokens_each * len(study.text_sources))
        study.run(
            batch,
            lambda text_source, done: bar.update(
                request, advance=done, description=visible(text_source.name)[:40]
            ),
        )
