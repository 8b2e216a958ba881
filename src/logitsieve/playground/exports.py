"""A chain going out as a program, a command or an engine's settings."""

import functools
import inspect
import shlex
from collections.abc import Mapping
from typing import Any

from logitsieve.chain import Chain, Stage, literal
from logitsieve.plan.queries import UnresolvedTexts, as_python, custom_classes, needs_negative
from logitsieve.playground.chains import TOKEN_LISTS, PageChain, spelled
from logitsieve.playground.config import PlaygroundConfig
from logitsieve.playground.messages import ExportRequest
from logitsieve.playground.stepper import TextStepper
from logitsieve.settings.converting.convert import nearest_to_chain
from logitsieve.settings.engines import profile_of
from logitsieve.support.terminal import inert


def as_settings(
    export: ExportRequest, chain: PageChain, config: PlaygroundConfig
) -> dict[str, Any]:
    profile = profile_of(export.form)
    stages = chain.chain() if profile.knows("bad_words") else chain.with_banned_ids()
    name = functools.partial(_in_words, chain) if chain.has_words else str
    text, differences, others = nearest_to_chain(stages, profile, export.negative, name)
    notes = [f"not the same chain: {difference}" for difference in differences]
    notes += ["these settings do not hold the phrases to avoid"] * bool(export.phrases)
    if chain.has_words and not UnresolvedTexts(one for one in stages if type(one) in TOKEN_LISTS):
        notes.append(f"any token ids here hold only for the tokenizer of {config.model}")
    return {"text": text, "notes": notes + others}


def _in_words(chain: PageChain, stage: Stage) -> str:
    """The stage with its tokens' text, since the page's user gave words and not ids."""
    if type(stage) not in TOKEN_LISTS or UnresolvedTexts([stage]):
        return str(stage)
    given = getattr(stage, TOKEN_LISTS[type(stage)])
    if isinstance(given, Mapping):
        items = [f"{spelled(phrase, chain.texts)}: {amount}" for phrase, amount in given.items()]
        return str(stage).replace(literal(given), f"{{{', '.join(items)}}}")
    items = [spelled(phrase, chain.texts) for phrase in given]
    return str(stage).replace(literal(given), f"[{', '.join(items)}]")


def as_program(
    export: ExportRequest, chain: PageChain, config: PlaygroundConfig, stepper: TextStepper
) -> dict[str, Any]:
    write = _as_python if export.form == "python" else _as_command
    length, departure = stepper.repeat(export)
    text = write(chain.chain(), export, config, length)
    notes = ["control characters are written as escapes"] * (inert(text) != text)
    if length > len(export.tokens):
        notes.append(
            "this writes the page's text and goes on a little, since the tokens that follow decide "
            "whether a phrase to avoid starts in it"
        )
    if departure is not None:
        notes.append(
            f"from token {departure + 1} on, this writes other text than the page has. That token "
            "is one that you picked, or it was written with other settings"
        )
    return {"text": inert(text), "notes": notes}


def _as_python(chain: Chain, export: ExportRequest, config: PlaygroundConfig, length: int) -> str:
    def prompt(text: str) -> str:
        return repr([{"role": "user", "content": text}] if export.chat else text)

    stages, own = as_python(chain), custom_classes(chain)
    imports = ["import runpy"] * bool(own) + ["from math import inf"] * ("inf" in stages)
    options = {
        "seed": export.seed,
        "max_tokens": length or None,
        "thinking": repr(config.thinking) if export.chat and config.thinking is not None else None,
        "avoid": repr(export.phrases) if export.phrases else None,
        "negative_prompt": prompt(export.negative) if needs_negative(chain) else None,
    }
    given = ", ".join(f"{name}={value}" for name, value in options.items() if value is not None)
    stated = (item for item in config.loading._asdict().items() if item[1] is not None)
    loading = "".join(f", {name}={value!r}" for name, value in stated)
    lines = [*imports, ""] if imports else []
    lines += ["import logitsieve as ls", ""]
    lines += [
        f"{cls.__name__} = runpy.run_path({inspect.getabsfile(cls)!r})[{cls.__name__!r}]"
        for cls in own
    ]
    lines += [
        f"model = ls.load_model({config.model!r}{loading})",
        f"prompt = {prompt(export.prompt)}",
        f"chain = {stages}",
        f"reply = ls.generate(model, prompt, chain, {given})",
        "print(reply.text)",
    ]
    return "\n".join(lines)


def _as_command(chain: Chain, export: ExportRequest, config: PlaygroundConfig, length: int) -> str:
    words = ["logitsieve", "generate", "--model", config.model]
    for name, value in config.loading._asdict().items():
        words += [] if value is None else [f"--{name.replace('_', '-')}", str(value)]
    words += ["--chain", str(chain), "--seed", str(export.seed)]
    words += ["--max-tokens", str(length)] if length else []
    if export.chat and config.thinking is not None:
        words += ["--thinking", str(config.thinking).lower()]
    words += [] if export.chat else ["--no-chat-template"]
    words += ["--negative-prompt", export.negative] if needs_negative(chain) else []
    for flag, values in (("--avoid", export.phrases), ("--plugin", config.plugins)):
        words += [word for value in values for word in (flag, str(value))]
    command = shlex.join([*words, *["--"] * export.prompt.startswith("-"), export.prompt])
    return f"printf %s - | {command}" if export.prompt == "-" else command  # A dash means stdin.
