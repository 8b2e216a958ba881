"""The values in some Python code, as far as its text gives them. Nothing is run."""

import ast
from collections import Counter
from typing import Any

from logitsieve.settings.readers.source import Unknown
from logitsieve.support.limits import MAX_NESTING

_OF_JSON = {"true": True, "false": False, "null": None}
_MUTATORS = {"update", "pop", "setdefault", "clear", "append", "extend", "insert", "remove"}


def name_of(call: ast.Call) -> str:
    """The dotted name of what is called, as far back as it is made of names."""
    parts, node = [], call.func
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id if isinstance(node, ast.Name) else "", *reversed(parts)])


class Values:
    def __init__(self, tree: ast.Module, code: str) -> None:
        self._lines = code.encode(errors="replace").split(b"\n")
        self._budget = 10_000 + 4 * len(code)  # A name can be used twice in each of many steps.
        self.seen: set[ast.AST] = set()
        """The nodes whose meaning has been accounted for."""
        self.unpacked: list[str] = []
        """What was unpacked with * or **, and is not in the text."""
        self.assumed: list[str] = []
        """What was unpacked, and is taken by its name for a model's inputs."""
        stores: Counter[str] = Counter()
        assigned: dict[str, ast.expr] = {}
        for node in ast.walk(tree):
            stores.update(_stored_by(node))
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    assigned |= {target.id: node.value} if isinstance(target, ast.Name) else {}
        self.assigned = {name: node for name, node in assigned.items() if stores[name] == 1}
        """The names that have one value throughout."""
        self.changed = {node: name for name, node in assigned.items() if stores[name] > 1}

    def text_of(self, node: ast.expr | ast.keyword) -> str:
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        line = self._lines[node.lineno - 1][node.col_offset : end]
        return line[:200].decode(errors="ignore")

    def resolved(self, node: ast.expr) -> ast.expr:
        for _ in range(MAX_NESTING):
            if not (isinstance(node, ast.Name) and node.id in self.assigned):
                break
            node = self.assigned[node.id]
        return node

    def arguments(self, call: ast.Call, depth: int = 0) -> dict[Any, Any]:
        """Its keyword arguments."""
        self.seen.update((call, *call.keywords))
        self.unpacked += [self.text_of(arg) for arg in call.args if isinstance(arg, ast.Starred)]
        return self._mapping([(one.arg, one.value) for one in call.keywords], depth)

    def _mapping(self, pairs: list[tuple[Any, ast.expr]], depth: int) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        for key, node in pairs:
            value = self.of(node, depth + 1)
            if key is not None:
                mapping[key] = value
            elif isinstance(value, dict):
                mapping |= value
            elif self._is_tokenized(node):
                continue
            elif self.text_of(node) in ("inputs", "model_inputs"):
                self.assumed.append(f"**{self.text_of(node)}")
            else:
                self.unpacked.append(f"**{self.text_of(node)}")
        return mapping

    def _is_tokenized(self, node: ast.expr) -> bool:
        """Whether it is a tokenizer's output, which holds only a model's inputs."""
        node = self.resolved(node)
        while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr not in ("to", "cuda"):
                break
            node = self.resolved(node.func.value)
        name = name_of(node).lower() if isinstance(node, ast.Call) else ""
        return any(word in name for word in ("tokenizer", "processor", "apply_chat_template"))

    def of(self, node: ast.expr, depth: int = 0) -> Any:
        self._budget -= 1
        if depth > MAX_NESTING or self._budget < 0:
            raise ValueError(f"the Python is nested more than {MAX_NESTING} deep, or is too large")
        written, node = node, self.resolved(node)
        match node:
            case ast.Constant(value) if value is not ...:
                self.seen.add(node)
                return value
            case ast.Name(name) if name in _OF_JSON:
                return _OF_JSON[name]
            case ast.UnaryOp(ast.USub(), inner):
                if isinstance(value := self.of(inner, depth + 1), int | float):
                    return -value
            case ast.List(items) | ast.Tuple(items):
                return [self.of(item, depth + 1) for item in items]
            case ast.Dict(keys, values):
                self.seen.add(node)
                names = [key and self.of(key, depth + 1) for key in keys]
                if all(isinstance(name, str | int | None) for name in names):
                    return self._mapping(list(zip(names, values, strict=True)), depth)
            case ast.Call(ast.Name("dict" | "Options"), []):
                return self.arguments(node, depth)
            case ast.Call(ast.Name("float"), [ast.Constant("inf" | "-inf" as text)]):
                return float(text)
            case ast.Call(ast.Attribute(ast.Name("json"), "dumps"), [inner]):
                return self.of(inner, depth + 1)
        return Unknown(self.text_of(written))


def _stored_by(node: ast.AST) -> list[str]:
    """The names that a node binds or changes."""
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
            return [name]
        case ast.Subscript(ast.Name(name), _, ast.Store() | ast.Del()):
            return [name]
        case ast.Attribute(ast.Name(name), method, context):
            return [name] * (method in _MUTATORS or not isinstance(context, ast.Load))
        case ast.Subscript(ast.Subscript(ast.Name(name)), _, ast.Store() | ast.Del()):
            return [name]
        case ast.Attribute(ast.Subscript(ast.Name(name)), method):
            return [name] * (method in _MUTATORS)
    return []
