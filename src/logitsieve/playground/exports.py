"""A chain going out as a program, a command or an engine's settings."""

import inspect
import shlex
from typing import Any

from logitsieve.chain import Chain
from logitsieve.playground.chains import PageChain
from logitsieve.playground.launch import Launch
from logitsieve.playground.messages import Export
from logitsieve.playground.writer import Writer
from logitsieve.settings.converting import convert
from logitsieve.stages.base import is_builtin
from logitsieve.stages.edit import Guidance
from logitsieve.support.terminal import inert


def as_settings(wanted: Export, chain: PageChain) -> dict[str, Any]:
    result = convert(chain.chain(), wanted.form, nearest=True)  # The page lists what differs.
    notes = [f"not the same chain: {difference}" for difference in result.differences]
    notes += ["these settings do not hold the phrases to avoid"] * bool(wanted.phrases)
    return {"text": result.text, "notes": notes + result.notes}


def as_program(wanted: Export, chain: PageChain, launch: Launch, writer: Writer) -> dict[str, Any]:
    is_chat = wanted.chat and writer.model.has_chat_template
    write = _as_python if wanted.form == "python" else _as_command
    length, place = writer.repeat(wanted)
    text = write(chain.chain(), wanted.model_copy(update={"chat": is_chat}), launch, length)
    notes = ["control characters are written as escapes"] * (inert(text) != text)
    if length > len(wanted.tokens):
        notes.append(
            "this writes the page's text and goes on a little, since the tokens that follow decide "
            "whether a phrase to avoid starts in it"
        )
    if place is not None:
        notes.append(
            f"from token {place + 1} on, this writes other text than the page has. That token is "
            "one that you picked, or it was written with other settings"
        )
    return {"text": inert(text), "notes": notes}


def _is_guided(chain: Chain) -> bool:
    return any(isinstance(stage, Guidance) for stage in chain)


def _as_python(chain: Chain, wanted: Export, launch: Launch, length: int) -> str:
    def prompt(text: str) -> str:
        return repr([{"role": "user", "content": text}] if wanted.chat else text)

    stages = " | ".join(f"ls.{stage}" if is_builtin(stage) else str(stage) for stage in chain)
    own = dict.fromkeys(type(stage) for stage in chain if not is_builtin(stage))
    imports = ["import runpy"] * bool(own) + ["from math import inf"] * ("inf" in stages)
    options = {
        "seed": wanted.seed,
        "max_tokens": length or None,
        "avoid": repr(wanted.phrases) if wanted.phrases else None,
        "negative_prompt": prompt(wanted.negative) if _is_guided(chain) else None,
    }
    given = ", ".join(f"{name}={value}" for name, value in options.items() if value is not None)
    device = "" if launch.device is None else f", device={launch.device!r}"
    lines = [*imports, ""] if imports else []
    lines += ["import logitsieve as ls", ""]
    lines += [
        f"{cls.__name__} = runpy.run_path({inspect.getabsfile(cls)!r})[{cls.__name__!r}]"
        for cls in own
    ]
    lines += [
        f"model = ls.load_model({launch.model!r}{device})",
        f"prompt = {prompt(wanted.prompt)}",
        f"chain = {stages or 'ls.Chain()'}",
        f"reply = ls.generate(model, prompt, chain, {given})",
        "print(reply.text)",
    ]
    return "\n".join(lines)


def _as_command(chain: Chain, wanted: Export, launch: Launch, length: int) -> str:
    words = ["logitsieve", "generate", "--model", launch.model]
    words += [] if launch.device is None else ["--device", launch.device]
    words += ["--chain", str(chain), "--seed", str(wanted.seed)]
    words += ["--max-tokens", str(length)] if length else []
    words += [] if wanted.chat else ["--no-chat-template"]
    words += ["--negative-prompt", wanted.negative] if _is_guided(chain) else []
    for flag, values in (("--avoid", wanted.phrases), ("--plugin", launch.plugins)):
        words += [word for value in values for word in (flag, str(value))]
    command = shlex.join([*words, *["--"] * wanted.prompt.startswith("-"), wanted.prompt])
    return f"printf %s - | {command}" if wanted.prompt == "-" else command  # A dash means stdin.
