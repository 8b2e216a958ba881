"""Options that several commands share, and reading the text that they name."""

import importlib.util
import inspect
import secrets
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Annotated

import typer

from logitsieve.chain import Stage
from logitsieve.generation.chains import DEFAULT_CHAIN
from logitsieve.generation.chat_options import EFFORTS
from logitsieve.settings.engines import PROFILES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ChainText = Annotated[
    str | None,
    typer.Option(
        "--chain", metavar="TEXT", help="The stages, joined by |.", show_default=DEFAULT_CHAIN
    ),
]
ChainOrModels = Annotated[
    str | None,
    typer.Option(
        "--chain",
        metavar="TEXT",
        help="The stages, joined by |.",
        show_default=f"the model's own settings, or {DEFAULT_CHAIN}",
    ),
]
_SOURCES = "a file, a model's folder or name, the text itself, or - for stdin"
SettingsSource = Annotated[str, typer.Argument(help=f"Settings or a chain: {_SOURCES}.")]
SettingsOption = Annotated[
    str | None, typer.Option(metavar="SOURCE", help=f"In place of --chain: {_SOURCES}.")
]
Engine = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help=f"Whose settings they are: {', '.join(PROFILES)}. A version can follow an @.",
    ),
]
Pick = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The model or service meant, if the settings have several."),
]
BaseModel = Annotated[
    str | None,
    typer.Option("--model", metavar="MODEL", help="Lay them over this model's own settings."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Write JSON, for programs.")]
ModelName = Annotated[
    str,
    typer.Option(
        "--model",
        metavar="NAME",
        help="A Hugging Face name or folder, a .gguf file, or a GGUF on the hub as NAME:Q4_K_M.",
    ),
]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Such as cpu, cuda:1 or mps.", show_default="cuda, if there is one"
    ),
]
Dtype = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="For transformers: float32, bfloat16, float16 or auto."),
]
ContextSize = Annotated[
    int | None, typer.Option(min=2, metavar="N", help="The most tokens of a prompt and its reply.")
]
GpuLayers = Annotated[
    int | None, typer.Option(min=-1, metavar="N", help="For GGUF: the layers that run on the GPU.")
]
Threads = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The threads that run the model.")
]
Thinking = Annotated[
    str | None,
    typer.Option(
        metavar="MODE",
        help="on, off, or an effort such as low.",
        show_default="as the chat template has it",
    ),
]
ThinkingChain = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Other stages for the model's reasoning.")
]
ThinkingBudget = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="End the reasoning after this many tokens.")
]
Seed = Annotated[
    int | None,
    typer.Option(metavar="N", help="The same seed gives the same tokens. -1 takes a fresh one."),
]
ChatTemplate = Annotated[
    bool, typer.Option(help="Put the prompt in the model's chat template, if it has one.")
]
NegativePrompt = Annotated[
    str | None, typer.Option(metavar="TEXT", help="What Guidance steers away from.")
]
MaxTokens = Annotated[int, typer.Option(min=0, metavar="N", help="Stop after this many.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")]
Stop = Annotated[
    list[str] | None,
    typer.Option(metavar="TEXT", help="End the text here, and leave this out. Can be repeated."),
]
Avoid = Annotated[
    list[str] | None,
    typer.Option(metavar="PHRASE", help="Never write this, in any letter case. Can be repeated."),
]
AvoidFiles = Annotated[
    list[Path] | None,
    typer.Option("--avoid-file", metavar="FILE", help="Phrases to avoid, one on each line."),
]
Schema = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A JSON schema for the text: a file, or the JSON itself."),
]
DraftName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Write faster by guessing: a smaller model, or lookup to use repeats in the text.",
    ),
]
Explain = Annotated[bool, typer.Option("--explain", help="Explain each step on stderr.")]
Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE", help="Run a Python file that defines stages."),
]


def chosen_seed(seed: int | None) -> int:
    if seed in (None, -1):  # The engines take -1 for a fresh seed.
        return secrets.randbits(32)  # Short enough to type again.
    if not 0 <= seed < 2**64:
        raise ValueError(f"--seed must be in [0, 2**64), or -1 for a fresh one, not {seed}")
    return seed


def read_thinking(text: str | None) -> bool | str | None:
    words: dict[str, bool | str] = dict.fromkeys(("on", "true", "yes"), True)
    words |= dict.fromkeys(("off", "false", "no", "none"), False) | {one: one for one in EFFORTS}
    if text is not None and text.strip().lower() not in words:
        raise ValueError(
            f"thinking must be on, off or one of {', '.join(EFFORTS)}, not {text[:40]!r}"
        )
    return None if text is None else words[text.strip().lower()]


def read_prompt(prompt: str, settings: str | None) -> str:
    if prompt == settings == "-":
        raise ValueError("the prompt and --settings cannot both come from stdin")
    return decoded(sys.stdin.buffer.read(), "stdin") if prompt == "-" else prompt


def load_plugins(paths: list[Path] | None) -> list[type[Stage]]:
    return [stage for path in paths or () for stage in _load_plugin(path)]


def _load_plugin(path: Path) -> list[type[Stage]]:
    name = f"logitsieve_plugin_{path.stem}"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # Dataclasses look it up.
    try:
        loader.exec_module(module)
    except Exception as error:
        raise ValueError(f"the plugin {path} failed: {type(error).__name__}: {error}") from error
    found = [
        cls
        for _, cls in inspect.getmembers(module, inspect.isclass)
        if issubclass(cls, Stage)
        and not inspect.isabstract(cls)
        and cls.__module__.partition(".")[0] != "logitsieve"
    ]
    if not found:
        raise ValueError(
            f"the plugin {path} defines no subclass of Stage with an apply, keep or bias method"
        )
    return found


def decoded(data: bytes, name: str) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{name} is not UTF-8 text (see byte {error.start}): save it as UTF-8"
        ) from None
    if "\0" in text:  # UTF-16 without its mark can be valid UTF-8.
        raise ValueError(f"{name} is not UTF-8 text: save it as UTF-8")
    return text
