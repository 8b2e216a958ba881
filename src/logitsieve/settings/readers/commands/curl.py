"""The request that a curl command sends."""

import json
import re
from typing import NamedTuple

from logitsieve.settings.readers import leftovers, recognition, request
from logitsieve.settings.readers.commands.shell import FLAG, Word
from logitsieve.settings.readers.recognition import Guess
from logitsieve.settings.readers.source import Format, Source, Unknown

_BODY = re.compile(r"--(?:data(?:-raw|-binary|-ascii)?|json)(?:=|$)|-[sSLNvikf]*d")
_WITH_A_VALUE = re.compile(
    r"-[sSLNvikf]*[HXouAmwxeb]|--(?:header|request|output|user|user-agent|max-time|write-out|proxy"
    r"|connect-timeout|retry|cacert|cookie|noproxy|oauth2-bearer)"
)
_FROM_ELSEWHERE = re.compile(r"-[KFT]|--(?:config|form|upload-file|data-urlencode|variable|next)")


class Request(NamedTuple):
    url: str
    body: Word
    unread: tuple[str, ...]


def request_in(arguments: list[Word], stdin: Word | None) -> Request | None:
    urls, bodies, unread, words = list[Word](), list[Word](), list[str](), iter(arguments)
    for word in words:
        if found := _BODY.match(word):
            attached = Word.holding(word[found.end() :], word.unknown)
            bodies.append(attached or next(words, attached))
        elif _WITH_A_VALUE.fullmatch(word):
            next(words, None)
        elif _FROM_ELSEWHERE.match(word):
            unread.append(f"{word} {next(words, '')}")
        elif not FLAG.match(word):
            urls.append(word)
    # A variable can be the address. Beside an address, it could be anything.
    urls.sort(key=lambda word: word.unknown == word)
    unread += [*bodies[1:], *urls[1:]]
    unread += [url for url in urls[:1] if any(leftovers.mentions(url.partition("?")[2]))]
    if not bodies and not unread:
        return None
    body = bodies[0] if bodies else Word("{}")
    return Request(
        urls[0] if urls else "", stdin if body == "@-" and stdin else body, tuple(unread)
    )


def read(sent: Request, engine: str | None, server: Guess | None) -> Source:
    data, unknown = json_in(sent.body, "curl's body")
    by_address = recognition.by_address(sent.url)
    known = server or by_address
    if unknown and not (known or engine):
        raise ValueError(f"curl's body is not all in the text: {unknown} was not read")
    if not known and not engine and recognition.is_openai_address(sent.url):
        data = {"model": ""} | data
    source = request.read(data, engine, Format.REQUEST, sent.url, known)
    if unknown:
        source.unread(unknown, "curl's body is not all in the text")
    for part in sent.unread:
        source.unread(part, "curl could send more settings by it")
    if server and by_address and not server.engine.startswith(by_address.engine):
        source.unread(sent.url, f"it is an address of {by_address.engine}, not of {server.engine}")
    return source


def json_in(word: Word, what: str) -> tuple[dict[str, object], str]:
    """The object that an argument holds, or else the variable or file that stands in its way."""
    if word.startswith("@"):
        return {}, word
    try:
        data = json.loads(
            _quoted_variables(word), object_hook=_with_unknowns if word.unknown else None
        )
    except ValueError as error:
        if word.unknown:
            return {}, word.unknown
        raise ValueError(f"{what} is not JSON: {error}") from None
    except RecursionError:
        raise ValueError(f"{what} is nested too deeply") from None
    if not isinstance(data, dict):
        if word.unknown:
            return {}, word.unknown
        raise ValueError(f"{what} must be an object of settings")
    return data, ""


def _quoted_variables(word: Word) -> str:
    """Put quotes around a variable that is a whole value, so that the rest can be read."""
    if not word.unknown:
        return word
    return re.sub(r'("\w+"\s*:\s*)(\$\w+|\$\{\w+\})(?=\s*[,}])', r'\1"\2"', word)


def _with_unknowns(data: dict[str, object]) -> dict[str, object]:
    def value(item: object) -> object:
        unknown = Word.from_template(item).unknown if isinstance(item, str) else ""
        return Unknown(unknown) if unknown else item

    return {key: value(item) for key, item in data.items()}
