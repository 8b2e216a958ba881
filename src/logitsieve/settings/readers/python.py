"""Python code that calls an engine or a client, or a dict of settings. Nothing is run."""

import ast
import contextlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from logitsieve.settings.engines import PROFILES
from logitsieve.settings.findings import Topic
from logitsieve.settings.readers import documents, fields, leftovers, recognition, request
from logitsieve.settings.readers.python_values import Values, name_of
from logitsieve.settings.readers.recognition import Guess
from logitsieve.settings.readers.source import Format, NotThisFormatError, ReadOptions, Source
from logitsieve.support.limits import MAX_NESTING, refuse_a_long_script
from logitsieve.support.python_source import parse_module

_CALLS = r"""SamplingParams | GenerationConfig | \.generate | responses\.create | ollama\.chat
    | [cC]ompletions?\.(?:create|parse|stream) | create_(?:chat_)?completion | make_sampler
    | make_logits_processors | (?:requests|httpx)\.post"""
_START = re.compile(
    rf"""^(?![ \t]*+\#)(?: .*?(?:{_CALLS})\( | [ \t]*+(?:[\w.]++[ ]*+=[ ]*+(?:\{{|dict\()
    | (?:>>>[ ])?(?:from[ ][\w.]++[ ]import[ ]|import[ ][\w.]++$) ) )""",
    re.VERBOSE | re.MULTILINE,
)
_OTHER_CALL = re.compile(r"^[ \t]*+(?:[\w.]++[ ]*+=[ ]*+)?[A-Za-z_][\w.]*+\(", re.MULTILINE)
_ASSIGNMENT = re.compile(r"^[A-Za-z_]\w*+[ ]*+=", re.MULTILINE)
_OF_OLLAMA = r"ollama\.|(?s:.*)from ollama import"
_OF_OPENAI = r"(?i:completions?)\.(?:create|parse|stream)$|responses\.create$"
_OF_MLX = ("make_sampler", "make_logits_processors")


class CallSite(NamedTuple):
    """A place where the code gives settings."""

    node: ast.expr
    data: Any
    engine: str = ""
    form: Format = Format.NAMES
    url: str | None = None
    is_known: bool = True
    model: str = ""


def is_call(text: str) -> bool:
    """Whether text that begins with a call is Python, and no chain."""
    first = re.match(r"\s*+[A-Za-z][\w.]*+\(", text)
    return bool(first and ("." in first[0] or re.search(rf"(?x)(?:{_CALLS}|\bdict)\($", first[0])))


def start(text: str) -> int | None:
    found = _START.search(text) or _OTHER_CALL.search(text)
    return (_ASSIGNMENT.search(text, 0, found.start()) or found).start() if found else None


def read(text: str, start: int, wanted: ReadOptions) -> Source:
    refuse_a_long_script(text, "Python", NotThisFormatError)
    tree, code, skipped = _parse("\n" * text.count("\n", 0, start) + text[start:])
    values = Values(tree, code)
    uses = list(_uses(tree, values, text))
    if not uses:
        raise NotThisFormatError("the Python has no call or dict with sampling settings")
    uses.sort(key=lambda use: not use.is_known)
    use, others = uses[0], uses[1:]
    if use.engine == "mlx-lm":  # It takes its settings in two calls.
        for other in [other for other in others if _last_name(other) != _last_name(use)][:1]:
            if other.engine == use.engine:
                use.data.update(other.data)
                others.remove(other)

    source = _source(use, values, wanted)
    for part in values.unpacked:
        source.unread(part, "what it unpacks is not in the text")
    if name := values.changed.get(use.node):
        source.unread(name, "the code changes it after making it")
    for other in others:
        if other.data != use.data or not other.is_known:
            source.unread(
                values.text_of(other.node), "it gives settings beside those that were read"
            )
    for part in _elsewhere(tree, values):
        source.unread(part, "it is outside the call that was read")
    leftovers.account_for_text(source, skipped, "it is outside the call that was read")
    return source


def _source(use: CallSite, values: Values, wanted: ReadOptions) -> Source:
    name = values.text_of(use.node).partition("(")[0]
    try:
        if isinstance(use.node, ast.Dict) and not (use.engine or use.url):
            return documents.read(use.data, wanted)
        known = Guess(use.engine, f"the code has {name[:60]}", True) if use.engine else None
        source = request.read(use.data, wanted.engine, use.form, use.url, known)
    except recognition.UndecidedError as error:
        unread = [name] * (not use.is_known) + values.unpacked
        raise ValueError(f"{error}{''.join(f'; {part} was not read' for part in unread)}") from None
    if not use.is_known:
        source.unread(name, "logitsieve does not know what this call does with its arguments")
    # vLLM turns to the model's settings only when it is given no SamplingParams.
    source.uses_model = source.uses_model and not name.endswith("SamplingParams")
    for part in values.assumed:
        source.note(Topic.ASSUMED, part, "it is taken for a tokenizer's output, with no settings")
    source.openai_style = source.openai_style or "chat_completion" in name
    source.model = use.model or source.model
    source.is_python = isinstance(use.node, ast.Call) and use.url in (None, "/api/chat")
    if re.search(_OF_OPENAI, name):
        source.parent_key = "extra_body"
    return source


def _last_name(use: CallSite) -> str:
    return name_of(use.node).rpartition(".")[2] if isinstance(use.node, ast.Call) else ""


def _parse(text: str) -> tuple[ast.Module, str, str]:
    """The tree, its code, and what was passed over: the log around a call."""
    code = re.sub(r"(?m)^(?:>>>|\.\.\.) |^```.*", "", text)
    code = textwrap.dedent(re.sub(r"<(\w+\.\w+): \w+>", r"\1", code))  # An enum, as vLLM logs it.
    try:
        return _tree(code), code, ""
    except SyntaxError as error:
        problem = f"the Python is broken on line {error.lineno}: {error.msg}"
    logged = set(re.findall(r"SamplingParams\((?:[^()\n]|\([^()\n]*+\))*+\)", code))
    if len(logged) == 1:
        with contextlib.suppress(SyntaxError):
            return (
                _tree(call := logged.pop()),
                call,
                re.sub(r"sampling.params ?[:=]", "", code.replace(call, "")),
            )
    raise NotThisFormatError(problem)


def _tree(code: str) -> ast.Module:
    try:
        return parse_module(code)
    except (RecursionError, MemoryError):
        raise ValueError("the Python is nested too deeply") from None
    except ValueError as error:
        raise SyntaxError(str(error)) from None


def _uses(tree: ast.Module, values: Values, text: str) -> Iterator[CallSite]:
    """Calls come first, since they take in the dicts that they are given."""
    nodes = list(ast.walk(tree))
    calls = sorted((n for n in nodes if isinstance(n, ast.Call)), key=lambda n: n.lineno)
    # An address can be put together in many ways, so every piece of one counts.
    texts = (str(node.value) for node in nodes if isinstance(node, ast.Constant))
    url = " ".join(one for one in texts if re.fullmatch(r"(?:https?://|[:/]\w)\S*", one))
    url += " OLLAMA_HOST" * ("OLLAMA_HOST" in text)
    makers = [c for c in calls if name_of(c).endswith(("SamplingParams", *_OF_MLX))]
    for call in sorted(calls, key=lambda call: not name_of(call).endswith(".generate")):
        if call not in values.seen and (use := _call(call, values, text, makers, url)):
            yield use
    for node in nodes:
        is_dict = isinstance(node, ast.Dict) or (
            isinstance(node, ast.Call) and name_of(node) == "dict"
        )
        if isinstance(node, ast.expr) and is_dict and node not in values.seen:
            names = set(_names_in(node))
            is_whole = len(tree.body) == 1 and getattr(tree.body[0], "value", None) is node
            if is_whole or names & {*leftovers.known_names(), "messages", *recognition.NESTS}:
                is_of_sglang = "import sglang" in text and "sampling_params" not in names
                engine = "sglang" * is_of_sglang
                yield CallSite(node, values.of(node), engine, Format.REQUEST, url or None)


def _names_in(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Dict):
        yield from (str(key.value) for key in node.keys if isinstance(key, ast.Constant))
    elif isinstance(node, ast.Call):
        yield from (keyword.arg for keyword in node.keywords if keyword.arg)


def _call(
    call: ast.Call, values: Values, text: str, makers: list[ast.Call], url: str
) -> CallSite | None:
    name, given = name_of(call), set(_names_in(call))
    last = name.rpartition(".")[2]
    if call in makers or last == "GenerationConfig":
        values.unpacked += [values.text_of(arg) for arg in call.args]
        data = values.arguments(call)
        if last != "GenerationConfig":
            is_anothers = re.search(r"from (?!vllm)\w[\w.]* import.*SamplingParams", text)
            return CallSite(
                call, data, "mlx-lm" if last in _OF_MLX else "vllm", is_known=not is_anothers
            )
        is_sure = "transformers" in text or bool(given & {"do_sample", "max_new_tokens"})
        return CallSite(call, data, "transformers" if is_sure else "", is_known=is_sure)
    if re.search(_OF_OPENAI, name):
        data = {"model": ""} | values.arguments(call)
        guess = recognition.by_address(url)
        return CallSite(call, data, guess.engine if guess else "", Format.REQUEST)
    if last in ("post", "request") and (
        body := [k for k in call.keywords if k.arg in ("json", "data")]
    ):
        values.seen.update((call, *call.keywords))
        data = values.of(body[0].value)
        values.unpacked += [] if isinstance(data, dict) else [values.text_of(body[0])]
        return CallSite(call, data if isinstance(data, dict) else {}, "", Format.REQUEST, url)
    if last in ("chat", "generate") and ("options" in given or re.match(_OF_OLLAMA, name + text)):
        return CallSite(call, values.arguments(call), "ollama", Format.REQUEST, "/api/chat")
    made_by = values.resolved(call.func)
    is_llama = isinstance(made_by, ast.Call) and name_of(made_by).startswith("Llama")
    if is_llama or last in ("create_completion", "create_chat_completion"):
        return CallSite(call, values.arguments(call), "llama-cpp-python")
    if last in ("generate", "stream_generate", "chat") and makers:
        _hand_over(call, values, makers)
    elif last in ("generate", "chat") and re.search(r"\bLLM\(", text) and "vllm" in text:
        values.unpacked += [values.text_of(arg) for arg in call.args[1:]]
        return CallSite(call, values.arguments(call), "vllm", model=_model_of(call, values))
    elif last == "generate" and _is_of_transformers(name, given, text):
        return CallSite(
            call, _with_config(call, values), "transformers", model=_model_of(call, values)
        )
    elif name not in ("dict", "Options") and given & leftovers.known_names() - {"seed"}:
        return CallSite(call, values.arguments(call), is_known=False)
    return None


def _model_of(call: ast.Call, values: Values) -> str:
    """The name from which the model whose method is called was loaded, if the code gives it."""
    made: ast.expr = call
    for _ in range(MAX_NESTING):
        if not (isinstance(made, ast.Call) and isinstance(made.func, ast.Attribute)):
            break
        if made is not call and made.func.attr not in ("to", "cuda", "eval", "half", "bfloat16"):
            break
        made = values.resolved(made.func.value)
    if not (isinstance(made, ast.Call) and name_of(made).endswith((".from_pretrained", "LLM"))):
        return ""
    given = {keyword.arg: keyword.value for keyword in made.keywords}
    if given.keys() & {None, "revision", "subfolder", "gguf_file", "config", "generation_config"}:
        return ""  # Its settings may come from another file than the usual one.
    names = [*made.args[:1], given.get("pretrained_model_name_or_path"), given.get("model")]
    first = next((values.resolved(name) for name in names if name), None)
    return first.value if isinstance(first, ast.Constant) and isinstance(first.value, str) else ""


def _is_of_transformers(name: str, given: set[str], text: str) -> bool:
    signs = {"do_sample", "max_new_tokens", "num_beams", *fields.MARKS["transformers"]}
    if "." not in name or re.search(r"(?i)sglang|mlx|gpt4all|llama_cpp|ctransformers", text):
        return False
    is_model = re.search(r"(?:^|\.)model\.generate$", name) or "AutoModel" in text
    return bool(given & signs or (is_model and "max_tokens" not in given))


def _with_config(call: ast.Call, values: Values) -> dict[str, Any]:
    data = values.arguments(call)
    values.unpacked += [values.text_of(arg) for arg in call.args[1:]]
    for keyword in call.keywords:
        config = values.resolved(keyword.value)
        is_made_here = isinstance(config, ast.Call) and name_of(config).endswith("GenerationConfig")
        if keyword.arg == "generation_config" and is_made_here and isinstance(config, ast.Call):
            del data["generation_config"]
            data = {k: v for k, v in values.arguments(config).items() if v is not None} | data
    # None turns a setting off in a call, though in a file it counts as unset.
    settings = PROFILES["transformers"].settings
    offs = {name: settings[name].neutral for name in settings.keys() - {"do_sample"}}
    return {name: offs.get(name) if value is None else value for name, value in data.items()}


def _hand_over(call: ast.Call, values: Values, makers: list[ast.Call]) -> None:
    """A call that is only given what was made elsewhere in the code."""
    is_vllm = name_of(makers[0]).endswith("SamplingParams")
    named = [
        k for k in call.keywords if k.arg in ("sampling_params", "sampler", "logits_processors")
    ]
    values.seen.update(named)
    given = [keyword.value for keyword in named] + call.args[1:2] * is_vllm
    values.unpacked += [values.text_of(one) for one in given if values.resolved(one) not in makers]
    values.unpacked += [values.text_of(k) for k in call.keywords if k.arg is None]
    if not given:
        values.unpacked.append(f"{name_of(call)}, which is not given the settings")


def _elsewhere(tree: ast.Module, values: Values) -> Iterator[str]:
    """The rest of the code, wherever it seems to give a setting."""
    for node in ast.walk(tree):
        if node in values.seen:
            continue
        match node:
            case ast.keyword("logits_all") | ast.keyword("generation_config", ast.Constant("vllm")):
                continue
            case ast.keyword(str(name)) | ast.Attribute(_, name, ast.Store()):
                names = [name]
            case ast.Subscript(_, ast.Constant(str(name)), ast.Store()):
                names = [name]
            case ast.Call():
                names = [name_of(node)]
                names += ["sampling"] * (names[0] in ("setattr", "exec", "eval"))
            case ast.Dict():
                names = list(_names_in(node))
            case ast.Constant(str(text)):
                is_command = "--" in text or "LLAMA_ARG_" in text
                names = [text[:10_000]] * (is_command and any(leftovers.mentions(f"{text}=")))
            case _:
                continue
        if any(leftovers.is_suspect(name, or_misspelled=False) for name in names):
            yield values.text_of(node)
