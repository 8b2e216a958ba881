"""`logitsieve explain`."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from logitsieve import explaining
from logitsieve.cli import options
from logitsieve.cli.chosen_chain import ChosenChain
from logitsieve.cli.logits_file import read_logits_file
from logitsieve.core.tokenizer import TokenLabels, TokenTexts
from logitsieve.explaining import Explanation, tables
from logitsieve.explaining.explanation import rename_stages
from logitsieve.explaining.words import Spelling, follow, spellings_after
from logitsieve.generation.loading import open_model
from logitsieve.generation.model import LoadedModel, LoadOptions
from logitsieve.plan.queries import stage_names
from logitsieve.sampler import Sampler

TokenIds = Annotated[
    str, typer.Option(metavar="IDS", help="With --logits: the history, such as 5,17,5.")
]


def explain(
    prompt: Annotated[str | None, typer.Argument(help="The text so far; - reads stdin.")] = None,
    chain: options.ChainText = None,
    settings: options.SettingsOption = None,
    engine: options.Engine = None,
    pick: options.Pick = None,
    model: options.ModelName = options.DEFAULT_MODEL,
    logits: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="No model: a .npy row, or JSON of token to logit."),
    ] = None,
    tokens: Annotated[
        list[str] | None,
        typer.Option("--token", metavar="TEXT", help="Why not this one? An id for a .npy file."),
    ] = None,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="How many tokens to list.")] = 10,
    as_json: options.AsJson = False,
    seed: options.Seed = None,
    chat_template: options.ChatTemplate = True,
    negative_prompt: options.NegativePrompt = None,
    prompt_ids: TokenIds = "",
    generated_ids: TokenIds = "",
    plugins: options.Plugins = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    context_size: options.ContextSize = None,
    gpu_layers: options.GpuLayers = None,
    threads: options.Threads = None,
) -> None:
    """Show what each stage does to a model's next token, or to logits from a file."""
    if (prompt is None) == (logits is None):
        raise ValueError("give either a PROMPT or --logits FILE")
    if logits is None and (prompt_ids or generated_ids):
        raise ValueError("--prompt-ids and --generated-ids go with --logits")
    if logits is not None and negative_prompt is not None:
        raise ValueError("--negative-prompt needs a model, so it does not go with --logits")
    prompt = options.read_prompt(prompt or "", settings)
    chosen = ChosenChain(chain, settings, engine, pick, plugins, negative_prompt)
    seed = options.chosen_seed(chosen.seed if seed is None else seed)

    generated, loaded = _ids("--generated-ids", generated_ids), None
    if logits is not None:
        row, tokenizer = read_logits_file(logits)
        prompts = [_ids("--prompt-ids", prompt_ids)]
    else:
        loaded = open_model(model, LoadOptions(device, dtype, context_size, gpu_layers, threads))
        prompts, tokenizer = (
            [loaded.encode(loaded.as_prompt(prompt, chat_template))],
            loaded.tokenizer,
        )
        if negative_prompt is not None:
            against = loaded.as_prompt(negative_prompt, chat_template)
            prompts.append(loaded.encode(against, "negative prompt"))
    rows = _model_rows(loaded, prompts) if loaded else lambda _: {"logits": row}
    texts = None if tokenizer is None else TokenTexts(tokenizer)
    stages = chosen.with_ids(texts, (loaded.path or model) if loaded else None)

    @functools.cache
    def explain_after(start: Spelling) -> Explanation:
        # One draw on a GPU would not repay compiling its kernels.
        sampler = Sampler(stages, seed=seed, prompt=prompts[0], backend="reference")
        for count, token in enumerate(start):
            sampler.accept(token, **rows(start[:count]))
        report: Explanation = explaining.explain(
            **rows(start), chain=stages, seed=seed, prompt=prompts[0], state=sampler.state,
            generated=[*generated, *start], tokenizer=tokenizer, backend="reference",
        )  # fmt: skip
        if not as_json:
            rename_stages(report, stage_names(chosen.shown))
        return report

    before = prompts[0] if loaded else []
    spellings = [pair for text in tokens or () for pair in _spellings(text, before, texts)]
    words = [follow(text, ids, explain_after) for text, ids in dict.fromkeys(spellings)]
    asked = list(dict.fromkeys(word.ids[0] for word in words))
    data = explain_after(()).to_dict(top, asked)
    if as_json:
        followed = {"asked": asked, "words": [word.to_dict() for word in words]}
        print(json.dumps(data | followed, indent=2))
        return
    print(tables.as_text(data))
    if words:
        print("", *(word.answer(TokenLabels(tokenizer)) for word in words), sep="\n")


def _model_rows(model: LoadedModel, prompts: list[list[int]]) -> Callable[[Spelling], Any]:
    """Gives the logits after the prompts and the start of a word, as arguments of a draw."""
    caches = [model.new_cache() for _ in prompts]

    @functools.cache
    def rows(start: Spelling) -> dict[str, Any]:
        found = (
            cache.logits(model.fitted([*ids, *start], "prompt with --token"), 1, len(ids))[0]
            for cache, ids in zip(caches, prompts, strict=True)
        )
        return dict(zip(("logits", "negative"), found, strict=False))

    return rows


def _ids(option: str, text: str) -> list[int]:
    words = re.findall(r"[^\s,;\[\]]+", text)
    if not all(word.isdecimal() for word in words):
        raise ValueError(f"{option} must be token ids such as 5,17,5, not {text!r}")
    return list(map(int, words))


def _spellings(
    text: str, before: list[int], texts: TokenTexts | None
) -> Iterable[tuple[str | None, Spelling]]:
    if texts is None:
        if not text.isdecimal():
            raise ValueError(f"these logits have no text, so --token must be an id, not {text!r}")
        return [(None, (int(text),))]
    if not text:
        raise ValueError("--token is empty")
    return spellings_after(before, text, texts).items()
