"""The lines in which llama.cpp logs its sampler."""

import re

from logitsieve.settings.engines import PROFILES
from logitsieve.settings.findings import Finding, Topic
from logitsieve.settings.readers import leftovers
from logitsieve.settings.readers.commands import script
from logitsieve.settings.readers.llama_server import name_the_version
from logitsieve.settings.readers.source import Format, ReadOptions, Source, number

_PAIR = r"\w++[ ]=[ ][-+\w.]++"
_BLOCK = re.compile(
    rf"""^(?P<before>[^"'\n]{{0,200}}?)(?P<pairs>(?:{_PAIR},[ ]){{0,9}}
    repeat_last_n[ ]=[ ]-?\d++,[ ]repeat_penalty[ ]=[ ][\d.]++ (?:,?\s++{_PAIR})*+)""",
    re.VERBOSE | re.MULTILINE,
)
_OF_COMPOSE_OR_JOURNALD = re.compile(r"(?m)^(?:[\w.-]++ ++\| |\w{3} ++\d++ [\d:]{8} \S++ \S+: )")
_CHAIN = re.compile(r"^.{0,200}?(?:sampler chain|sampling order):\s*+(.*)", re.MULTILINE)
_COMMAND = re.compile(
    r"(?:llama-(?:cli|server|completion)|/main|/server)\S*+ +[-\\^`](?:[\\^`] *\n|.)*"
)
_LOGGED = re.compile(r"\s*+(?:\[\d++\] *|[\d.:]++ [DIWE] +)*+([a-z_]++(?: ++[a-z_]++)?): ")
_RENAMED = {"temp": "temperature", "mirostat_lr": "mirostat_eta", "mirostat_ent": "mirostat_tau"}
_STAGES = {"temp_ext": "temperature", "temp": "temperature", "greedy": "temperature"}
_STAGES |= {"tail_free": "tfs_z", "typical": "typical_p"}
_FIXED = {"logits", "logit_bias", "cfg", "softmax", "dist", "grammar"}


def start(text: str) -> int | None:
    """It accounts for the whole text, which may begin with the command."""
    return 0 if "repeat_last_n = " in text and _BLOCK.search(text) else None


def read(text: str, start: int, wanted: ReadOptions) -> Source:
    source = Source(Format.COMMAND_LINE, "llama.cpp", "it is llama.cpp's log", uses_model=False)
    text = _OF_COMPOSE_OR_JOURNALD.sub("", text)
    blocks = list(_BLOCK.finditer(text))
    chains = [found[1].strip() for found in _CHAIN.finditer(text)]
    chains = chains if len(chains) == len(blocks) else ["|".join(sorted({*chains}))] * len(blocks)
    runs = list(dict.fromkeys(zip((block["pairs"] for block in blocks), chains, strict=True)))
    numbers = [str(index + 1) for index in range(len(runs))]
    pairs, chain = runs[wanted.choose(numbers, "logged sampler")]
    for name, value in re.findall(r"(\w++) = ([^\s,]++)", pairs):
        source.set(_RENAMED.get(name, name), number(value))
    name_the_version(source, "this form of log" if pairs.startswith("temp") else "")
    _take_order(source, chain)
    unseen = "dynatemp_range, logit_bias and min_keep" + " and the order" * (not chain)
    message = f"the log rounds to three decimals, and does not show {unseen}"
    source.note(Topic.ASSUMED, "", message)
    source.is_server = True
    source.unseen = ("dynatemp_range", "logit_bias", "min_keep", *["samplers"] * (not chain))

    rest = text
    if command := _COMMAND.search(text, 0, blocks[0].start()):
        source.beneath = script.read(text[: command.end()], 0, ReadOptions(wanted.engine))
        rest = text[command.end() :]
        for name, value in source.beneath.entries.items():  # The command has all the decimals.
            if isinstance(value, float) and round(value, 3) == source.entries.get(name):
                source.entries[name] = value
    rest = re.sub(r"sampl(?:er params|ing):", "", _CHAIN.sub("", _BLOCK.sub(r"\g<before>", rest)))
    for line in rest.split("\n"):
        logged = _LOGGED.match(line)
        if not logged or logged[1] in leftovers.known_names():
            leftovers.account_for_text(source, line, "it is no part of the sampler's log")
    return source


def _take_order(source: Source, chain: str) -> None:
    """A question mark stands before a stage that is off."""
    names = [name.strip().lower().replace("-", "_") for name in chain.split("->") if name.strip()]
    if "logit_bias" in names and "?" in chain:  # Earlier builds show it even when it is empty.
        message = "the chain has a bias or a ban, which the log does not show"
        source.findings.append(Finding(Topic.LEFT_OUT, "logit_bias", message, moves_top=True))
    names = [_STAGES.get(name, name) for name in (name.lstrip("?") for name in names)]
    if not names or source.entries.get("mirostat"):
        return
    if source.engine == "llama.cpp-2024":
        names = [name for name in names if name != "penalties"]
    else:
        names = ["typ_p" if name == "typical_p" else name for name in names]
    listed = PROFILES[source.engine].sampler_names
    for name in (name for name in names if name not in listed and name not in _FIXED):
        source.unread(name, "the log has this stage, which logitsieve does not know")
    source.set("samplers", [name for name in names if name in listed])
