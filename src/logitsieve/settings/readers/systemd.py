"""A systemd unit. `configparser` cannot read one, since keys repeat and lines continue."""

import re

from logitsieve.settings.readers.commands.script import Script
from logitsieve.settings.readers.commands.variables import Scope
from logitsieve.settings.readers.source import ReadOptions, Source
from logitsieve.support.limits import refuse_a_long_script

_START = re.compile(
    r"^[ \t]*+(?:\[(?:Unit|Service|Container)\]|(?:ExecStart|Environment|EnvironmentFile)[ \t]*+=)",
    re.MULTILINE,
)
_PROSE = ("Description", "Documentation", "SyslogIdentifier", "WorkingDirectory")


def start(text: str) -> int | None:
    found = _START.search(text)
    return found.start() if found else None


def read(text: str, start: int, wanted: ReadOptions) -> Source:
    refuse_a_long_script(text, "a systemd unit")
    script, scope, commands, files = Script(), Scope(), list[str](), []
    body = re.sub(r"(?m)^[ \t]*+[#;].*\n?", "", text[start:])
    for line in re.sub(r"\\[ \t]*+\n\s*+(?=\S)|\n\s*+(?=--?\w)", " ", body).split("\n"):
        key, _, value = (part.strip() for part in line.partition("="))
        if key == "ExecStart":  # An empty one clears the list. Signs before the path are options.
            commands = [*commands, value.lstrip("-@:+!")] if value else []
        elif key == "Environment":
            script.run(f"export {value}", scope)
        elif key in ("EnvironmentFile", "PassEnvironment"):
            files.append(line)
        elif key not in _PROSE:
            script.pass_over(line)
    for line in files:
        scope.forget(line.strip())
    for command in commands:
        script.run(command.replace("$$", "$"), scope)
    return script.result(scope, wanted)
