"""Follows a script command by command, to find what starts an engine and what is sent to it."""

import re

from logitsieve.settings.findings import Topic
from logitsieve.settings.readers import leftovers
from logitsieve.settings.readers.commands import (
    assignments,
    flags,
    launches,
    llama,
    programs,
    shell,
)
from logitsieve.settings.readers.commands.assignments import Assignment, text_of
from logitsieve.settings.readers.commands.launches import Launch
from logitsieve.settings.readers.commands.programs import Program, base_name
from logitsieve.settings.readers.commands.shell import FLAG, Command, Part, Word
from logitsieve.settings.readers.commands.variables import Scope, joined
from logitsieve.settings.readers.source import Format, NotThisFormatError, ReadOptions, Source
from logitsieve.support.limits import MAX_NESTED_COMMANDS, MAX_SETTINGS_BYTES, MAX_VARIABLES

_NAMES = re.compile(rf"(?<![\w-])(?:{programs.NAMES})", re.IGNORECASE)
_SIGN = re.compile(
    rf"^(?![ \t]*+(?:#|::|rem )).*?(?:(?<!\S){FLAG.pattern}|LLAMA_ARG_|{_NAMES.pattern}"
    r"""|[/\\](?:main|server)(?:\.exe)?["']?[ \t]*+[\\^`]?[ \t]*+$)""",
    re.IGNORECASE | re.MULTILINE,
)
_PREAMBLE = re.compile(
    r"""^[ \t]*+(?:\$[ ])?(?: (?:(?:export|set|local|readonly)[ ]++"?)?\w++\+?= | \$[\w:]++[ ]*+=
    | (?:source|\.|call)[ ]++\S++$ | (?:eval|export)[ ]++"?\$ | @echo | \w++[ ]?\(\)
    | (?:if|for|while|case)[ ].*(?:then|do|in|\]|\()$ | .*[ ][\\^`][ \t]*+$ )""",
    re.MULTILINE | re.VERBOSE | re.IGNORECASE,
)
_OPENS = {"if", "for", "while", "until", "case", "(", "{"}
_CLOSES = {"fi", "done", "esac", ")", "}"}
_LEADS = {"if", "while", "until", "then", "do", "else", "elif", "{", "!"}
_HARMLESS = {*_OPENS, *_CLOSES, *_LEADS} | set(
    """cd ls pwd mkdir chmod cp mv ln rm echo printf cat tee head tail grep jq less sleep wait exit
    set pause trap which git cmake make pip pip3 apt apt-get brew wget tar unzip hf huggingface-cli
    kill pkill killall ps nvidia-smi ulimit systemctl journalctl [ [[ test true @echo
    title""".split()
)
_SET_UP = re.compile(r"(?:sudo )?\S+(?: -m)?(?: pip)? (?:install|pull|activate|venv|json\.tool)\b")
_ONLY_PATHS = re.compile(r"(?:activate|setvars|conda)(?:\.\w+)?")


def start(text: str) -> int | None:
    found = _SIGN.search(text)
    return (_PREAMBLE.search(text, 0, found.start()) or found).start() if found else None


def read(text: str, start: int, wanted: ReadOptions) -> Source:
    script, scope = Script(), Scope()
    script.run(text[start:], scope)
    source = script.result(scope, wanted)
    for name in script.unexported(scope):
        if text.lstrip().startswith("#!"):
            source.unread(name, "the script does not export it, so llama.cpp may never see it")
        else:  # The lines may come from a file of variables.
            source.note(
                Topic.ASSUMED, name, "it is taken as exported; else llama.cpp never sees it"
            )
    return source


def _commands(text: str) -> list[Command]:
    try:
        return shell.commands(text)
    except ValueError as error:  # It may be prose, or a command's output.
        raise NotThisFormatError(str(error)) from None


class Script:
    def __init__(self) -> None:
        self._launches: list[Launch] = []
        self._rest = Source(Format.COMMAND_LINE)
        self._set_at: dict[str, int] = {}
        """For each variable that looks like a setting, how many launches came before it."""
        self._budget, self._depth, self._exports_all = 2 * MAX_SETTINGS_BYTES, 0, False

    def starts_an_engine(self, scope: Scope) -> bool:
        has_variables = any(name.startswith(llama.PREFIX) for name in scope.variables)
        return has_variables or any(one.program.engine != "curl" for one in self._launches)

    def result(self, scope: Scope, wanted: ReadOptions) -> Source:
        return launches.read(self._launches, scope, self._set_at, self._rest.findings, wanted)

    def unexported(self, scope: Scope) -> list[str]:
        """The settings that a command was given by a plain assignment before it."""
        names = filter(llama.setting_of, scope.variables.keys() - scope.exported)
        return sorted(name for name in names if self._launches and scope.variables[name])

    def spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise ValueError("the variables expand to more than the limit of 16 MB")

    def pass_over(self, text: str) -> None:
        leftovers.account_for_text(self._rest, text, "it is no part of an engine's command")

    def split(self, text: str) -> list[Word]:
        """The words of a command that no shell runs, though it may start one."""
        text = re.sub(r"(?<!\S)#", r"\\#", text.replace("\n", " "))  # Here it begins no comment.
        words = [word for command in _commands(text) for word in command.words]
        return [word for parts in words for word in self._expand(parts, Scope())]

    def _expand(self, parts: list[Part], scope: Scope, splits: bool = True) -> list[Word]:
        words = scope.expand(parts, self._budget, splits)
        self.spend(sum(map(len, words)) + 256 * (len(words) - 1))
        return words

    def assign(self, scope: Scope, name: str, value: Word, exports: bool = True) -> None:
        scope.variables[name] = value
        scope.exported.update([name] * exports)
        if len(scope.variables) > MAX_VARIABLES:
            raise ValueError(f"a script is limited to {MAX_VARIABLES} variables")
        scope.arrays.pop(name, None)
        is_lower = not name.isupper() and leftovers.is_suspect(name, or_misspelled=False)
        if is_lower or llama.setting_of(name):
            self._set_at[name] = len(self._launches)

    def run(self, text: str, scope: Scope) -> None:
        self._depth += 1
        if self._depth > MAX_NESTED_COMMANDS:
            raise ValueError(f"the commands are nested more than {MAX_NESTED_COMMANDS} deep")
        open_blocks, may_fail = 0, False
        for command in _commands(text):
            head = text_of(command.words[0])
            is_function = bool(re.match(r"\s*(?:function \w+|\w+ ?\(\)) *\{", command.text))
            open_blocks = max(open_blocks + (head in _OPENS or is_function) - (head in _CLOSES), 0)
            if head in _LEADS and len(command.words) > 1:
                del command.words[0]
            is_conditional = command.after == "||" or (command.after == "&&" and may_fail)
            if command.comment:
                why = "a shell ends the command at this comment, and loses the flags after it"
                self._rest.unread(command.comment, why)
            self._exports_all = self._exports_all or bool(re.match(r"set -\w*a", command.text))
            found = assignments.in_command(command)
            for one in found or ():
                self._assignment(one, scope, not (open_blocks or is_conditional))
            if found is None:
                self._command(command, scope)
            may_fail = is_conditional or (found is None and head not in ("cd", "mkdir", "source"))
        self._depth -= 1

    def _assignment(self, one: Assignment, scope: Scope, is_certain: bool) -> None:
        name = one.name
        if one.value is None:
            scope.exported.add(name)
        elif not name:
            scope.forget(text_of(one.value))
        elif not is_certain:
            self.assign(scope, name, Word.holding(f"${name}", f"${name}"))
        elif one.items is not None:
            earlier = self._expand([Part(f"${{{name}[@]}}", True, True)], scope) * one.appends
            scope.arrays[name] = earlier + [w for p in one.items for w in self._expand(p, scope)]
        else:
            parts = [Part(f"${name}", expands=True)] * one.appends + one.value
            exports = one.exports or self._exports_all
            self.assign(scope, name, self._expand(parts, scope, splits=False)[0], exports)

    def _command(self, command: Command, scope: Scope) -> None:
        given = _without_title(command.words)
        words = programs.without_job_name([w for p in given for w in self._expand(p, scope)])
        if not words:
            return
        head, rest = words[0].lower(), words[1:]
        if head == "unset":
            for name in rest:
                scope.variables[name] = Word("")
                self._set_at.pop(name, None)
        elif head in ("for", "read", "mapfile", "readarray", "select"):
            for name in rest[:1] if head == "for" else rest:
                self.assign(scope, name, Word.holding(f"${name}", f"${name}"))
        elif head in ("source", ".", "call") and rest and not programs.find(words):
            if not _ONLY_PATHS.fullmatch(base_name(rest[0])):
                scope.forget(command.text)
        elif head == "eval":
            self.run(" ".join(rest), scope)
        elif head in _HARMLESS or _SET_UP.match(" ".join(words[:5])):
            self.pass_over(command.text)
            self._forget_named(words, scope)
        else:
            stdin = command.stdin and self._expand(command.stdin, scope, splits=False)[0]
            if not self._words(words, scope.for_a_program(), stdin or None):
                self._other(words, scope, command.text)
                self._forget_named(words, scope)
            elif stdin and "curl" not in map(base_name, words):
                self.pass_over(stdin)

    def _forget_named(self, words: list[Word], scope: Scope) -> None:
        """A command that names a variable may set it, as `printf -v` or a `case` branch does."""
        for word in words:
            name = re.split(r"[=+\[:]", word[:200].removeprefix("${"))[0]
            is_known = name in scope.variables or name in scope.arrays
            if is_known or llama.setting_of(name):
                self.assign(scope, name, Word.holding(f"${name}", f"${name}"))

    def _words(self, words: list[Word], scope: Scope, stdin: Word | None = None) -> bool:
        """Whether they start a program that we know."""
        program, container = programs.find(words), programs.container(words)
        if container and not (program and len(program.launcher) <= len(container.launcher)):
            self._launcher(container.launcher, scope)
            self._docker(container, scope)
            return True
        # A job can be named after the program, and then the command itself comes next.
        before = words[: len(program.launcher) + 2] if program else words
        for index, word in enumerate(before):  # As after bash -c, ssh or tmux.
            is_program = program and index == len(program.launcher) and _is_path(words, index)
            if (
                index
                and not is_program
                and re.match(r"(?!-)\S*\s", word)
                and _starts_an_engine(word)
            ):
                self._launcher(before[:index], scope)
                self.run(word, scope)
                for extra in words[index + 1 :]:
                    self.pass_over(extra)
                return True
        if program:
            self._launcher(program.launcher, scope)
            self._launches.append(Launch(program, scope, stdin))
        return program is not None

    def _launcher(self, words: list[Word], scope: Scope) -> None:
        for before, word in zip(["", *words], words, strict=False):
            name = base_name(word)
            if before in ("-u", "--unset") and word in scope.variables:
                scope.variables[word] = Word("")
                self._set_at.pop(word, None)
            elif pairs := re.findall(r"(?s)(?:^|[=,](?=LLAMA_ARG_))([A-Za-z_]\w*)=(.*)", word):
                self.assign(scope, pairs[0][0], Word.holding(pairs[0][1], word.unknown))
            elif name in ("xargs", "parallel"):
                self._rest.unread(word, "it adds arguments that are not in the text")
            elif name in ("sudo", "ssh", "su") or (before == "env" and word in ("-i", "-")):
                kept = filter(llama.setting_of, scope.variables)  # These may drop the environment.
                scope.doubts += [f"{variable}, before {word}" for variable in kept]
                scope.variables = {k: v for k, v in scope.variables.items() if llama.setting_of(k)}
            elif re.match(r"--?env.?file|dotenv", word) or (
                word.unknown == word and (not FLAG.match(before) or "env" in before)
            ):
                scope.doubts.append(word)
            elif FLAG.match(word) and leftovers.is_suspect(word, or_misspelled=False):
                self._rest.unread(word, "it stands before the engine's program")

    def _docker(self, container: programs.Container, outer: Scope) -> None:
        scope, entrypoint = Scope(used=outer.used), []
        for flag, value in container.options:
            name, has_value, given = value.partition("=")
            if flag in ("-e", "--env") and not (value.unknown and value.unknown in name):
                passed = outer.variables.get(name, Word.holding(f"${name}", f"${name}"))
                self.assign(
                    scope, name, Word.holding(given, value.unknown) if has_value else passed
                )
            elif flag in ("", "-e", "--env", "--env-file"):
                scope.doubts.append(f"{flag} {value}")
            elif flag == "--entrypoint":
                entrypoint = [value]
            elif leftovers.is_suspect(flag, or_misspelled=False):
                self._rest.unread(flag, "it stands before the image, so the engine never sees it")
        self.run_container(container.image, entrypoint, container.command, scope)

    def run_container(
        self, image: Word, entrypoint: list[Word], command: list[Word], scope: Scope
    ) -> None:
        words = entrypoint + command
        if words and not FLAG.match(words[0]) and self._words(words, scope):
            return
        if not entrypoint and (program := programs.of_image(image, command)):
            self._launches.append(Launch(program, scope))
        elif not self._unknown_program(
            words if entrypoint or not image else [image, *words], scope
        ):
            self.pass_over(" ".join(words))

    def _other(self, words: list[Word], scope: Scope, text: str) -> None:
        """A command that we do not know. It may be prose, or some program's output."""
        if self._unknown_program(words, scope.for_a_program()):
            return
        is_command = programs.is_script(words[0]) or re.match(r"\.{0,2}/|docker", words[0])
        if is_command or words[0].unknown or any(map(FLAG.match, words[1:])):
            self._rest.unread(text, "it is another command, which could give other settings")
        else:
            self.pass_over(text)

    def _unknown_program(self, words: list[Word], scope: Scope) -> bool:
        """Take llama.cpp's flags with no program before them, or with one that we do not know."""
        if not {llama.spelling(word.partition("=")[0]) for word in words} & flags.TELLING:
            return False
        first = next(index for index, word in enumerate(words) if FLAG.match(word))
        lead = [word for word in words[:first] if not re.match(r"\w+=", word)]
        self._launcher([word for word in words[:first] if word not in lead], scope)
        program = Program("llama.cpp", [], "", words[first:])
        self._launches.append(Launch(program, scope, unknown_program=joined(lead, " ")))
        return True


def _without_title(words: list[list[Part]]) -> list[list[Part]]:
    """cmd's `start` takes its first argument in quotes for the title of the window."""
    texts = [text_of(word).lower() for word in words]
    start = next((index for index, text in enumerate(texts) if text in ("start", "@start")), None)
    if start is None or not {"cmd", "cmd.exe", "/c", "/k", "call"}.issuperset(texts[:start]):
        return words
    for index in range(start + 1, len(words) - 1):
        if re.fullmatch(r"/\w+", texts[index]) or texts[index - 1] in ("/d", "/node", "/affinity"):
            continue
        # Before a flag it is the program, as it always is to PowerShell's `start`.
        is_title = words[index][0].is_quoted and not FLAG.match(texts[index + 1])
        return words[:index] + words[index + is_title :]
    return words


def _is_path(words: list[Word], index: int) -> bool:
    """Whether a word that has spaces is one path, and not a command for another shell."""
    is_rooted = re.fullmatch(r"(?:[A-Za-z]:|~|\.\.?|%\w+%)?[/\\][^&;|]*", words[index])
    return bool(is_rooted) and not re.fullmatch(r"-\w*c", words[index - 1])


def _starts_an_engine(word: str) -> bool:
    return bool(_NAMES.search(word) or re.search(r"/(?:main|server) +-", word))
