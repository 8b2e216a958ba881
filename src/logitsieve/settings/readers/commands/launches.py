"""From the programs that a script starts to one source: a server, and a request on top of it."""

from collections.abc import Mapping
from typing import NamedTuple

from logitsieve.settings.engines import PROFILES
from logitsieve.settings.findings import Finding, Topic
from logitsieve.settings.readers.commands import curl, llama, programs, servers
from logitsieve.settings.readers.commands.programs import Program
from logitsieve.settings.readers.commands.shell import Word
from logitsieve.settings.readers.commands.variables import Scope
from logitsieve.settings.readers.recognition import Guess
from logitsieve.settings.readers.source import NotThisFormatError, ReadOptions, Source

_ONLY_BY_REQUEST = {
    "ollama": "give the output of `ollama show MODEL --parameters`, a Modelfile or a request",
    "koboldcpp": "give a request or a SillyTavern preset",
    "llama-cpp-python": "give a request",
}


class Launch(NamedTuple):
    program: Program
    scope: Scope
    stdin: Word | None = None
    unknown_program: Word = Word("")
    """What stands where the program should, if it is none that we know."""


def read(
    launches: list[Launch],
    scope: Scope,
    set_at: Mapping[str, int],
    findings: list[Finding],
    wanted: ReadOptions,
) -> Source:
    """`set_at` has the variables that look like settings, and how many launches precede each."""
    sent = (curl.request_in(one.program.arguments, one.stdin) for one in launches if _is_curl(one))
    requests = [request for request in sent if request]
    launch, others = _the_server([one for one in launches if not _is_curl(one)], scope)
    engine = launch.program.engine if launch else None
    if not requests and engine in _ONLY_BY_REQUEST:
        advice = _ONLY_BY_REQUEST[engine]
        raise NotThisFormatError(f"a command for {engine} holds no sampling settings: {advice}")
    if not requests and not launch:
        parts = "".join(f"; {finding.setting!r} was not read" for finding in findings[:3])
        raise NotThisFormatError(f"the text holds no engine's command, and no request{parts}")

    source = server = _server(launch, wanted) if launch else None
    if requests:
        known = Guess(server.engine, "it follows that server's command", True) if server else None
        source = curl.read(requests[0], wanted.engine, known)
        lay_over(source, server)
    assert source
    source.findings += findings
    for request in requests[1:]:
        if request != requests[0]:
            source.unread(f"curl {request.url}", "it is a second request, with another body")
    for other in others:
        source.unread(
            other.unknown_program or " ".join(other.program.arguments), "it is a second command"
        )
    index = launches.index(launch) if launch in launches else len(launches)
    is_llama = (wanted.engine or source.engine).startswith("llama.cpp")
    for name, before in set_at.items():
        if not llama.setting_of(name):
            if name not in scope.used:
                source.unread(name, "it looks like a setting, and no command uses it")
        elif is_llama and (not launch or before > index or name not in launch.scope.variables):
            source.unread(name, "it is set where the engine's command does not see it")
    return source


def _is_curl(launch: Launch) -> bool:
    return launch.program.engine == "curl"


def _the_server(launches: list[Launch], scope: Scope) -> tuple[Launch | None, list[Launch]]:
    """The one that counts, and strangers beside it."""
    named = [one for one in launches if one.program.name]
    with_flags = [one for one in named if one.program.engine not in _ONLY_BY_REQUEST]
    found = with_flags or named[:1] or launches
    if len(found) > 1 or len({one.program.engine for one in named}) > 1:
        engines = " and ".join(dict.fromkeys(one.program.engine for one in named or found))
        raise ValueError(f"the text holds {len(named or found)} {engines} commands: give one")
    if not found and any(name.startswith(llama.PREFIX) for name in scope.variables):
        return Launch(Program("llama.cpp", [], "", []), scope), []
    unknown_programs = [one for one in launches if not one.program.name and one is not found[0]]
    return (found[0] if found else None), unknown_programs


def _server(launch: Launch, wanted: ReadOptions) -> Source:
    if not launch.program.engine.startswith("llama.cpp"):
        return servers.read(launch.program)
    source, unknown_program = llama.read(launch.program, launch.scope), launch.unknown_program
    is_vouched_for = wanted.engine and not any(map(programs.is_script, unknown_program.split()))
    if unknown_program.unknown or (unknown_program and not is_vouched_for):
        source.unread(
            unknown_program, "it is no program that logitsieve knows; its flags may differ"
        )
    return source


def lay_over(request: Source, server: Source | None) -> None:
    request.beneath = server
    if server and request.openai_style:
        resets = PROFILES[server.engine].openai_resets
        for name in [name for name in server.entries if name in resets]:
            message = "SGLang's OpenAI-style routes put their own default in its place"
            server.note(Topic.NO_EFFECT, name, message)
            del server.entries[name]
