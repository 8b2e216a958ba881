"""Finds an engine's program among a command's words, behind whatever launches it."""

import re
from typing import NamedTuple

from logitsieve.settings.readers.commands.shell import FLAG, Word

_PROGRAMS = {
    "llama.cpp": r"llama-(?:cli|server|run|completion|simple|mtmd-cli)(?:-\w+)?|.*llamafile[\w.-]*",
    "llama.cpp-2024": r"main|server",
    "vllm": r"vllm|vllm\.entrypoints\.[\w.]+",
    "sglang": r"sglang|sglang(?:_router)?\.launch_server",
    "mlx-lm": r"mlx_lm(?:\.(?:generate|chat|server))?",
    "llama-cpp-python": r"llama_cpp\.server",
    "ollama": r"ollama",
    "koboldcpp": r"koboldcpp[\w.-]*",
    "curl": r"curl",
}
_PROGRAM = re.compile(
    "(?:{})(?:\\.exe)?".format("|".join(f"({pattern})" for pattern in _PROGRAMS.values())),
    re.IGNORECASE,
)
_SUBCOMMANDS = {
    "vllm": ("serve",),
    "sglang": ("serve",),
    "mlx_lm": ("generate", "chat", "server"),
}
_IMAGES = {
    r"llama[.-]?cpp(?![-_]python)|llama-server": "llama.cpp",
    r"vllm": "vllm",
    r"ollama/ollama": "ollama",
    r"koboldcpp": "koboldcpp",
}
NAMES = (
    r"llama-(?:cli|server|run|completion|simple)|vllm serve|sglang|mlx_lm|ollama \w|koboldcpp"
    r"|curl\b"
)
"""Finds them in text that has not been split."""

_DOCKER_SWITCHES = re.compile(
    r"-[ditPq]+|--(?:rm|detach|interactive|tty|privileged|init|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|use-api-socket|disable-content-trust)"
)


_JOB_NAMES = {
    "tmux": r"-[A-Za-z]*[sntL]",
    "screen": r"-[A-Za-z]*[St]",
    "systemd-run": r"-u|--unit|--description",
    "pm2": r"-n|--name",
    "srun": r"-J|--job-name",
    "sbatch": r"-J|--job-name",
    "wt": r"--title",
    "xterm": r"-T|-title",
    "gnome-terminal": r"-t|--title",
    "start": r"(?i)/d",
}
"""The options in which a launcher takes a name, which is often that of the program."""


class Program(NamedTuple):
    engine: str
    """Or "curl"."""
    launcher: list[Word]
    name: str
    arguments: list[Word]


def base_name(word: str) -> str:
    return re.split(r"[/\\]", word[-300:])[-1].lower().removesuffix(".exe")


def is_script(word: str) -> bool:
    """Whether it runs code that is not in the text."""
    pattern = r"python[\d.]*|node|(?:ba|z)?sh|uvx?|npx|.*\.(?:py|sh|bat|cmd|ps1|js)"
    return bool(re.fullmatch(pattern, base_name(word)))


def _engine_at(words: list[Word], index: int) -> str | None:
    name, following = base_name(words[index]), words[index + 1 : index + 2]
    found = _PROGRAM.fullmatch(name)
    if not found or re.search(r"=|\s-|://", words[index]):
        return None
    if name in _SUBCOMMANDS and not (following and following[0].lower() in _SUBCOMMANDS[name]):
        return None
    if name in ("main", "server"):  # As plain words they are too common to trust.
        has_path = name != words[index].lower() and not any(map(FLAG.match, words[:index]))
        if not has_path and not (index == 0 and following and FLAG.match(following[0])):
            return None
    return list(_PROGRAMS)[(found.lastindex or 1) - 1]


def without_job_name(words: list[Word]) -> list[Word]:
    """The command without the names that its launcher gives to a session, window or folder."""
    kept, option = list[Word](), ""
    for index, word in enumerate(words):
        if option and re.fullmatch(option, words[index - 1]) and kept[-1] is words[index - 1]:
            kept.pop()
        elif _engine_at(words, index):
            return kept + words[index:]
        else:
            option = _JOB_NAMES.get(base_name(word).removeprefix("@"), option)
            kept.append(word)
    return kept


def find(words: list[Word]) -> Program | None:
    first = next((index for index in range(len(words)) if _engine_at(words, index)), None)
    if first is None:
        return None
    if first + 1 < len(words) and _engine_at(words, first + 1):  # The first only named a job.
        first += 1
    name = base_name(words[first])
    rest = words[first + 1 + (name in _SUBCOMMANDS) :]
    return Program(_engine_at(words, first) or "", words[:first], name, rest)


def of_image(image: Word, arguments: list[Word]) -> Program | None:
    """The program that an image starts by itself."""
    engine = next((e for pattern, e in _IMAGES.items() if re.search(pattern, image, re.I)), None)
    if engine == "llama.cpp" and ":full" in image:  # Its first argument chooses the program.
        arguments = arguments[1:]
    return Program(engine, [], image, arguments) if engine else None


class Container(NamedTuple):
    launcher: list[Word]
    options: list[tuple[str, Word]]
    image: Word
    command: list[Word]


def container(words: list[Word]) -> Container | None:
    """The parts of `docker run` or `docker exec`, or the same in Podman."""
    heads = [base_name(word) for word in words[:20]]
    tool = next((i for i, name in enumerate(heads) if name in ("docker", "podman", "nerdctl")), -1)
    verbs = (i for i in range(tool + 1, len(heads)) if heads[i] in ("run", "exec", "create"))
    index = next(verbs, 0) + 1
    if tool < 0 or index == 1 or "compose" in heads[tool:index]:
        return None
    options = []
    while index < len(words):
        word, index = words[index], index + 1
        if word.unknown == word and index < len(words) and _names_an_image(words[index:]):
            options.append(("", word))
        elif not FLAG.match(word):
            return Container(words[:tool], options, word, words[index:])
        elif found := re.fullmatch(r"(?s)(--[\w-]+)=(.*)|(-e)=?(.+)", word):
            value = Word.holding(found[2] or found[4] or "", word.unknown)
            options.append((found[1] or found[3], value))
        elif not _DOCKER_SWITCHES.fullmatch(word) and (word[1] == "-" or word[1:].isalpha()):
            flag = "-e" if re.fullmatch("-[dit]+e", word) else word
            options += [(flag, value) for value in words[index : index + 1]]
            index += 1
    return None


def _names_an_image(words: list[Word]) -> bool:
    return any("/" in word and ":/" not in word and of_image(word, []) for word in words[:200])
