"""`logitsieve explain`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from logitsieve import explaining
from logitsieve.cli import options
from logitsieve.cli.chosen_chain import ChosenChain
from logitsieve.cli.logits_file import read_logits_file
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.explaining import tables
from logitsieve.generation.loading import open_model
from logitsieve.generation.model import LoadOptions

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

    given: dict[str, Any] = {"generated": _ids("--generated-ids", generated_ids)}
    if logits is not None:
        row, tokenizer = read_logits_file(logits)
        given["prompt"] = _ids("--prompt-ids", prompt_ids)
    else:
        loaded = open_model(model, LoadOptions(device, dtype, context_size, gpu_layers, threads))
        given["prompt"] = loaded.encode(loaded.as_prompt(prompt, chat_template))
        row, tokenizer = loaded.new_cache().logits(given["prompt"])[0], loaded.tokenizer
        if negative_prompt is not None:
            against = loaded.as_prompt(negative_prompt, chat_template)
            given["negative"] = loaded.new_cache().logits(
                loaded.encode(against, "negative prompt")
            )[0]
    texts = None if tokenizer is None else TokenTexts(tokenizer)
    stages = chosen.with_ids(texts, (loaded.path or model) if logits is None else None)

    asked = list(dict.fromkeys(t for text in tokens or () for t in _tokens_for(text, tokenizer)))
    # One draw on a GPU would not repay compiling its kernels.
    report = explaining.explain(
        row, stages, seed=seed, tokenizer=tokenizer, backend="reference", **given
    )
    data = report.to_dict(top, asked) | {"asked": asked}
    print(json.dumps(data, indent=2) if as_json else tables.as_text(data))
    if asked and not as_json:
        print("", *(tables.answer(data, token) for token in asked), sep="\n")


def _ids(option: str, text: str) -> list[int]:
    words = re.findall(r"[^\s,;\[\]]+", text)
    if not all(word.isdecimal() for word in words):
        raise ValueError(f"{option} must be token ids such as 5,17,5, not {text!r}")
    return list(map(int, words))


def _tokens_for(text: str, tokenizer: Any) -> list[int]:
    if tokenizer is None:
        if not text.isdecimal():
            raise ValueError(f"these logits have no text, so --token must be an id, not {text!r}")
        return [int(text)]
    if not text:
        raise ValueError("--token is empty")
    return TokenTexts(tokenizer).first_tokens(text)
