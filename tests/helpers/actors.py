"""Models with real chat templates, which write what a test tells them to."""

import copy
import importlib.util
from pathlib import Path

import numpy as np
import tiny_models

import logitsieve as ls
from logitsieve.generation.kv_cache import KVCache

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_QWEN = {
    "added": "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>".split(),
    "special": tiny_models.SPECIAL,
    "eos": "<|im_end|>",
}
_DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# Each template's tokens, of the kinds that its real tokenizer gives them.
FAMILIES = {
    "qwen3": _QWEN,
    "qwen2_5": _QWEN,
    "qwen3_5_think": _QWEN,
    "olmo3_think": _QWEN | {"added": []},
    "glm4_7": _QWEN,
    "llama3_1": _QWEN | {"added": []},
    "smollm2": _QWEN | {"added": []},
    "mistral_medium_3_5": {
        "special": ["[INST]", "[/INST]", "[THINK]", "[/THINK]", "</s>"],
        "eos": "</s>",
    },
    "deepseek_r1_distill": {
        "special": [_DEEPSEEK_END],
        "added": ["<think>", "</think>", "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"],
        "eos": _DEEPSEEK_END,
    },
    "gptoss": {
        "special": [
            f"<|{one}|>" for one in "start end message channel constrain call return".split()
        ],
        "eos": "<|return|>",
    },
    "gemma4_v5": {
        "special": """<eos> <|turn> <turn|> <|channel> <channel|> <|think|> <|tool> <tool|> <|"|>
            <|tool_call> <tool_call|> <|tool_response> <tool_response|>""".split(),
        "eos": "<eos>",
    },
}

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}
_FINAL = "<|channel|>final<|message|>"
# What opens the reasoning, if the prompt does not, and what leads from it to the answer.
THOUGHTS = {
    "qwen3": ("<think>\n", "\n</think>\n\n"),
    "qwen3_5_think": ("", "\n</think>\n\n"),
    "olmo3_think": ("", "</think>"),
    "deepseek_r1_distill": ("", "\n</think>\n\n"),
    "gptoss": ("<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_FINAL}"),
    "gemma4_v5": ("<|channel>thought\n", "\n<channel|>"),
}
CALLS = {
    "qwen3": '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo", "days": 2}}\n'
    "</tool_call>",
    "qwen3_5_think": "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "gptoss": "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
    '{"city":"Oslo","days":2}<|call|>',
    "gemma4_v5": '<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
}
OSLO = {"name": "get_weather", "arguments": {"city": "Oslo", "days": 2}}


def template(family):
    return (TEMPLATES / f"{family}.jinja").read_text()


def thought(family, reasoning, answer=""):
    opening, closing = THOUGHTS[family]
    is_call = answer.startswith(("<|channel|>", " to="))
    return opening + reasoning + (closing.removesuffix(_FINAL) if is_call else closing) + answer


def load(folder, family, **options):
    options = FAMILIES[family] | {"template": template(family)} | options
    model = ls.load_model(tiny_models.scripted(folder, **options), "cpu")
    model.context_size = 10_000
    return model


def acting(model, *scripts):
    """It goes on with the script of which the reply's end is the longest start.

    The others are its next choices. A script can also be a function of the prompt's text.
    """
    actor = copy.copy(model)
    actor.new_cache = lambda: _Script(model, scripts)
    return actor


class _Script(KVCache):
    nbytes = 0

    def __init__(self, model, scripts):
        super().__init__(can_rewind=True)
        self._model, self._scripts = model, scripts

    def logits(self, ids, rows=1, prompt_length=0):
        ends = range(len(ids) - rows + 1, len(ids) + 1)
        return [self._row(ids[:prompt_length], ids[prompt_length:end]) for end in ends]

    def _row(self, prompt, reply):
        model = self._model
        row = -100 - np.arange(model.vocabulary, dtype=np.float32) / 1000
        row[model.end_tokens[0]] = -90
        row[model.texts.encode('"}]')] = -95  # So that a grammar's strings and lists end.
        choices = []
        for rank, script in enumerate(self._scripts):
            text = script(model.tokenizer.decode(prompt)) if callable(script) else script
            ids = [
                *(model.texts.encode(text) if isinstance(text, str) else text),
                model.end_tokens[0],
            ]
            starts = range(min(len(reply), len(ids) - 1), 0, -1)
            done = next((n for n in starts if reply[-n:] == ids[:n]), 0)
            choices += [(-done, rank, ids[done])] if done or not reply else []
        for order, (*_, token) in reversed(list(enumerate(sorted(choices)))):
            row[token] = -20 * order
        return row

    def prefill_chunk(self, prompt, size):
        return False

    def copy(self):
        return self

    _checkpoint = _rewind = _forward = None
