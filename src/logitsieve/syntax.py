"""Chain text: the Python form of a chain, read with `ast` and never evaluated."""

import ast
import difflib
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from logitsieve.chain import Chain, Stage
from logitsieve.stages.base import STAGES
from logitsieve.support.limits import MAX_CHAIN_BYTES, MAX_STAGES, is_over
from logitsieve.support.python_source import parse_expression
from logitsieve.support.terminal import visible
from logitsieve.support.torch_tracing import eager

# A closing quote is optional, so that an unclosed string is passed over once and not per quote.
_STRING_OR_COMMENT = re.compile(r"""#[^\r\n]*|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?""")
_NOT_PLAIN_PYTHON = re.compile(rf"{_STRING_OR_COMMENT.pattern}|(?<=[A-Za-z])-(?=[A-Za-z])")
_BLANKS = str.maketrans(dict.fromkeys("\r\n\t\ufeff\xa0", " "))
_NAMED_VALUES = {"inf": math.inf, "nan": math.nan, "true": True, "false": False, "none": None}
_FIRST_CALL = re.compile(r"(?:[\s\ufeff(]|#[^\r\n]*+)*+((?:ls|logitsieve)\.)?([A-Za-z][\w-]*+)\(")
_INNERMOST_CALL = re.compile(r"(?<![\w.])[\w.]++ *+\([^()]*+\)")
_DECIMAL_COMMA = re.compile(r"(?<![\w.])\d++(,)\d++(?![\w.])")
_EXCERPT = 40
_T = TypeVar("_T")


@eager
def parse(text: str, stages: Iterable[type[Stage]] = ()) -> Chain:
    """Read a chain from its text, which is written as in Python but never evaluated.

    Args:
        text: Stages joined by `|`, in up to 1 MB. Names ignore case, `_` and `-`. The text may span
            lines and hold `#` comments.
        stages: Your own subclasses of `Stage`, so that the text can name them.

    Raises:
        ValueError: If the text is not a valid chain. The message points at the mistake.

    Examples:
        >>> parse("top_k(40) | min-p(0.05)")
        TopK(40) | MinP(0.05)
    """
    return _parser(text, stages).chain()


def as_chain(given: Chain | Stage | str) -> Chain:
    return parse(given) if isinstance(given, str) else Chain([given])


class StageCall(NamedTuple):
    """A stage as the text has it, before its values are checked."""

    cls: type[Stage]
    bound: inspect.BoundArguments

    @property
    def sides(self) -> dict[str, list["StageCall"]]:
        """The calls in each parameter that is a chain."""
        return {name: self.bound.arguments.get(name, []) for name in self.cls._chain_parameters}

    def made(self, sides: Mapping[str, Chain]) -> Stage:
        bound = self.bound.signature.bind_partial()
        bound.arguments.update(self.bound.arguments, **sides)
        return self.cls(*bound.args, **bound.kwargs)


class DecimalComma(NamedTuple):
    """A stage that would be valid with points for the commas between its digits."""

    start: int
    written: str
    mended: str


def stage_calls(text: str, stages: Iterable[type[Stage]] = ()) -> list[StageCall]:
    return _parser(text, stages).each(_Parser.call)


def decimal_commas(text: str, stages: Iterable[type[Stage]] = ()) -> list[DecimalComma]:
    """`DRY(0,8)` is a valid call with two arguments, but is seldom meant as one."""
    parser = _parser(text, stages)
    found = [call for call in parser.with_commas() if parser.reads(call.mended, _Parser.stage)]
    return [call._replace(start=call.start + parser.indent) for call in found]


def _parser(text: str, stages: Iterable[type[Stage]]) -> "_Parser":
    if not isinstance(text, str):
        raise TypeError(f"chain text must be a str, not {type(text).__name__}")
    if is_over(text, MAX_CHAIN_BYTES):
        raise ValueError(f"chain text is limited to 1 MB ({MAX_CHAIN_BYTES:,} bytes)")
    if _STRING_OR_COMMENT.sub("", text).count("|") >= MAX_STAGES:
        raise ValueError(f"a chain holds at most {MAX_STAGES} stages")
    classes: list[type[Stage]] = [*STAGES.values(), *stages]
    for cls in classes:
        if not (isinstance(cls, type) and issubclass(cls, Stage)):
            raise TypeError(f"stages must be subclasses of Stage, not {cls!r}")
    return _Parser(text, {_fold(cls.__name__): cls for cls in classes})


def looks_like_chain(text: str) -> bool:
    """Whether it starts with a call, as no engine's settings do."""
    return re.match(r"\s*[A-Za-z][\w.-]*\(", text) is not None


def starts_with_stage(text: str) -> bool:
    """Whether its first call, after any comments, is to one of our stages or nearly so."""
    if not (first := _FIRST_CALL.match(text)):
        return False
    return bool(first[1] and first[2][0].isupper()) or closest(first[2], STAGES, 0.75) is not None


def _as_python(match: re.Match[str]) -> str:
    """Blank a comment and mend a hyphen in a name. Lengths stay, so offsets still match."""
    found = match[0]
    return "_" if found == "-" else " " * len(found) if found[0] == "#" else found


def _fold(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()


def closest(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `name` is likeliest to be a misspelling of, if any."""
    folded = {_fold(choice): choice for choice in choices}
    close = difflib.get_close_matches(_fold(name[:_EXCERPT]), folded, n=1, cutoff=cutoff)
    return folded[close[0]] if close else None


def _suggestion(name: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    if close := closest(name, choices):
        return f"did you mean {close}?"
    return f"the choices are {', '.join(choices) or 'none'}"


class _MistakeError(Exception):
    def __init__(self, problem: str, offset: int, is_syntax: bool = False) -> None:
        self.problem, self.offset, self.is_syntax = problem, offset, is_syntax


class _Parser:
    def __init__(self, text: str, classes: dict[str, type[Stage]]) -> None:
        self.text, self.classes = text, classes
        line = _NOT_PLAIN_PYTHON.sub(_as_python, text)
        self.indent = len(line) - len(line.translate(_BLANKS).lstrip())
        self.source = line[self.indent :].translate(_BLANKS)

    def chain(self) -> Chain:
        return Chain(self.each(_Parser.stage))

    def each(self, read: Callable[["_Parser", ast.expr], _T]) -> list[_T]:
        try:
            return self._read(read)
        except _MistakeError as mistake:
            raise self._pointing_at(self._comma_behind(mistake, read) or mistake) from None

    def _read(self, read: Callable[["_Parser", ast.expr], _T]) -> list[_T]:
        if not self.source:
            return []
        try:
            return [read(self, node) for node in _split(parse_expression(self.source))]
        except SyntaxError as error:
            offset = error.offset - 1 if error.offset else len(self.source)
            problem = "expected stages joined by |, as in TopK(40) | Temperature(0.8)"
            reason = problem if error.msg.startswith("invalid syntax") else error.msg
            raise _MistakeError(reason, offset, is_syntax=True) from None
        except UnicodeEncodeError as error:
            raise self._error("this is not valid Unicode", error.start) from None
        except (RecursionError, MemoryError):
            raise self._error("the text is nested too deeply", 0) from None

    def reads(self, text: str, read: Callable[["_Parser", ast.expr], object]) -> bool:
        try:
            return bool(_Parser(text, self.classes)._read(read))
        except _MistakeError:
            return False

    def with_commas(self) -> Iterator[DecimalComma]:
        """Each call that has a comma between digits, whether or not a point would do there."""
        code = _STRING_OR_COMMENT.sub(lambda found: " " * len(found[0]), self.source)
        for call in _INNERMOST_CALL.finditer(code):
            mended = list(written := self.source[call.start() : call.end()])
            for number in _DECIMAL_COMMA.finditer(call[0]):
                mended[number.start(1)] = "."
            if mended != list(written):
                yield DecimalComma(call.start(), written, "".join(mended))

    def _comma_behind(
        self, mistake: _MistakeError, read: Callable[["_Parser", ast.expr], object]
    ) -> _MistakeError | None:
        for start, written, mended in self.with_commas():
            if start <= mistake.offset < start + len(written):
                if not self.reads(mended, read if mistake.is_syntax else _Parser.stage):
                    return None
                comma = next(n for n, letter in enumerate(written) if letter != mended[n])
                problem = "a comma ends a value" if mistake.is_syntax else mistake.problem
                meant = mended if len(mended) <= 2 * _EXCERPT else "a decimal point"
                return _MistakeError(f"{problem}; did you mean {meant}?", start + comma)
        return None

    def stage(self, node: ast.expr) -> Stage:
        cls, bound = self._bound(node, self._branch)
        try:
            return cls(*bound.args, **bound.kwargs)
        except (TypeError, ValueError) as error:
            raise self._error(str(error), node) from None

    def call(self, node: ast.expr) -> StageCall:
        return self._bound(node, lambda side: list(map(self.call, _split(side))))

    def _bound(self, node: ast.expr, read_side: Callable[[ast.expr], object]) -> StageCall:
        name, call = self._name_and_call(node)
        if (cls := self.classes.get(_fold(name))) is None:
            hint = _suggestion(name, (known.__name__ for known in self.classes.values()))
            raise self._error(f"unknown stage {name[:_EXCERPT]!r}; {hint}", node)
        signature = inspect.signature(cls)
        spelling = {_fold(parameter): parameter for parameter in signature.parameters}

        def value(parameter: str | None, node: ast.expr) -> Any:
            return read_side(node) if parameter in cls._chain_parameters else self._value(node)

        in_order = itertools.chain(signature.parameters, itertools.repeat(None))
        arguments, options = list(map(value, in_order, call.args)), {}
        for keyword in call.keywords:
            if (option := spelling.get(_fold(keyword.arg or "**"))) is None:
                hint = _suggestion(keyword.arg or "", signature.parameters)
                raise self._error(f"{cls.__name__} has no parameter {keyword.arg}; {hint}", keyword)
            if option in options:
                raise self._error(f"{option} is given twice", keyword)
            options[option] = value(option, keyword.value)
        try:
            return StageCall(cls, signature.bind(*arguments, **options))
        except TypeError as error:
            raise self._error(f"{cls.__name__}: {error}", node) from None

    def _name_and_call(self, node: ast.expr) -> tuple[str, ast.Call]:
        match node:
            case ast.Name(id=name):
                return name, ast.Call(node, [], [])
            case ast.Call(ast.Name(id=name) | ast.Attribute(ast.Name("ls" | "logitsieve"), name)):
                return name, node
        raise self._error("expected a stage such as TopK(40); stages are joined by |", node)

    def _branch(self, node: ast.expr) -> Chain:
        stages = list(map(self.stage, _split(node)))
        try:
            return Chain(stages)
        except ValueError as error:
            raise self._error(str(error), node) from None

    def _value(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(value) if isinstance(value, int | float | str | None):
                return value
            case ast.Name(id=name) if name.lower() in _NAMED_VALUES:
                return _NAMED_VALUES[name.lower()]
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                number = self._value(operand)
                if type(number) in (int, float):
                    return -number if isinstance(sign, ast.USub) else number
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return tuple(map(self._value, items))
            case ast.Dict(keys, values) if None not in keys:
                return self._mapping(keys, values)
        problem = "expected a plain value: a number, a quoted string, a list or a mapping"
        raise self._error(problem, node or 0)

    def _mapping(self, keys: list[ast.expr | None], values: list[ast.expr]) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        for key_node, value_node in zip(keys, values, strict=True):
            key = self._value(key_node)
            try:
                repeated = key in mapping
            except TypeError:
                raise self._error("a mapping cannot be a key", key_node or 0) from None
            if repeated:
                raise self._error("this key is given twice", key_node or 0)
            mapping[key] = self._value(value_node)
        return mapping

    def _error(self, problem: str, where: int | ast.expr | ast.keyword) -> _MistakeError:
        if not isinstance(where, int):  # A node counts its column in bytes.
            where = len(self.source.encode()[: where.col_offset].decode())
        return _MistakeError(problem, where)

    def _pointing_at(self, mistake: _MistakeError) -> ValueError:
        offset = min(mistake.offset + self.indent, len(self.text.rstrip()))
        earlier_lines, _, before = self.text[:offset].rpartition("\n")
        after = self.text[offset : offset + _EXCERPT].partition("\n")[0].rstrip()
        number = self.text.count("\n", 0, offset) + 1
        line = f"line {number}, " if earlier_lines else ""
        shown = visible(before[-_EXCERPT:])
        return ValueError(
            f"{visible(mistake.problem)} ({line}column {len(before) + 1})\n"
            f"  {shown}{visible(after)}\n  {' ' * len(shown)}^"
        )


def _split(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.BinOp(left, ast.BitOr(), right):
            return _split(left) + _split(right)
        case ast.Call(ast.Name("Chain") | ast.Attribute(ast.Name(), "Chain"), [], []):
            return []
    return [node]
