"""Chain text: the Python form of a chain, read with `ast` and never evaluated."""

import ast
import difflib
import inspect
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from logitsieve.chain import Chain, Stage
from logitsieve.stages.base import STAGES
from logitsieve.support.limits import MAX_CHAIN_BYTES, MAX_STAGES, is_over
from logitsieve.support.terminal import visible
from logitsieve.support.torch_tracing import eager

# A closing quote is optional, so that an unclosed string is passed over once and not per quote.
_STRING_OR_COMMENT = re.compile(r"""#[^\r\n]*|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?""")
_NOT_PLAIN_PYTHON = re.compile(rf"{_STRING_OR_COMMENT.pattern}|(?<=[A-Za-z])-(?=[A-Za-z])")
_BLANKS = str.maketrans(dict.fromkeys("\r\n\t\ufeff\xa0", " "))
_NAMED_VALUES = {"inf": math.inf, "nan": math.nan, "true": True, "false": False, "none": None}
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


class StageCall(NamedTuple):
    """A stage as the text has it, before its values are checked."""

    cls: type[Stage]
    bound: inspect.BoundArguments


def stage_calls(text: str, stages: Iterable[type[Stage]] = ()) -> list[StageCall]:
    parser = _parser(text, stages)
    return parser.each(parser.call_of)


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


class _Parser:
    def __init__(self, text: str, classes: dict[str, type[Stage]]) -> None:
        self.text, self.classes = text, classes
        line = _NOT_PLAIN_PYTHON.sub(_as_python, text)
        self.indent = len(line) - len(line.translate(_BLANKS).lstrip())
        self.source = line[self.indent :].translate(_BLANKS)

    def chain(self) -> Chain:
        return Chain(self.each(self._stage))

    def each(self, read: Callable[[ast.expr], _T]) -> list[_T]:
        if not self.source:
            return []
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self.source, mode="eval").body
            return list(map(read, _split(tree)))
        except SyntaxError as error:
            offset = error.offset - 1 if error.offset else len(self.source)
            problem = "expected stages joined by |, as in TopK(40) | Temperature(0.8)"
            reason = problem if error.msg.startswith("invalid syntax") else error.msg
            raise self._error(reason, offset) from None
        except UnicodeEncodeError as error:
            raise self._error("this is not valid Unicode", error.start) from None
        except (RecursionError, MemoryError):
            raise self._error("the text is nested too deeply", 0) from None

    def _stage(self, node: ast.expr) -> Stage:
        cls, bound = self.call_of(node)
        try:
            return cls(*bound.args, **bound.kwargs)
        except (TypeError, ValueError) as error:
            raise self._error(str(error), node) from None

    def call_of(self, node: ast.expr) -> StageCall:
        name, call = self._name_and_call(node)
        if (cls := self.classes.get(_fold(name))) is None:
            hint = _suggestion(name, (known.__name__ for known in self.classes.values()))
            raise self._error(f"unknown stage {name[:_EXCERPT]!r}; {hint}", node)
        signature = inspect.signature(cls)
        spelling = {_fold(parameter): parameter for parameter in signature.parameters}

        def value(parameter: str | None, node: ast.expr) -> Any:
            return self._branch(node) if parameter in cls._chain_parameters else self._value(node)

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
        parts = [one for one in _split(node) if not _is_empty_chain(one)]
        stages = list(map(self._stage, parts))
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

    def _error(self, problem: str, where: int | ast.expr | ast.keyword) -> ValueError:
        if not isinstance(where, int):  # A node counts its column in bytes.
            where = len(self.source.encode()[: where.col_offset].decode())
        offset = min(where + self.indent, len(self.text.rstrip()))
        earlier_lines, _, before = self.text[:offset].rpartition("\n")
        after = self.text[offset : offset + _EXCERPT].partition("\n")[0].rstrip()
        number = self.text.count("\n", 0, offset) + 1
        line = f"line {number}, " if earlier_lines else ""
        shown = visible(before[-_EXCERPT:])
        return ValueError(
            f"{visible(problem)} ({line}column {len(before) + 1})\n"
            f"  {shown}{visible(after)}\n  {' ' * len(shown)}^"
        )


def _is_empty_chain(node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Name("Chain") | ast.Attribute(ast.Name(), "Chain"), [], []):
            return True
    return False


def _split(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        return _split(node.left) + _split(node.right)
    return [node]
