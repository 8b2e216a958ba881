"""A server whose true behaviour is known: our own chains on real logits, behind both chat APIs."""

import functools
import itertools
import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import httpx
import numpy as np

import logitsieve as ls
from benchmarks.stored import stored_rows
from logitsieve.probing import prompts

VOCABULARY = 1024
_ROWS = 2048
_REASONING = "Okay , the user wants some text from me , so I will write it".split()
_PIECE = re.compile(r"\w+|[^\w\s]")
_COMMON = "the , a . and of to in I was it that he she on with as they at".split()
_SYSTEM = "You are a helpful assistant . user"
_OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "typical_p": 1.0}


@functools.cache
def _words() -> list[str]:
    asked = [*prompts.OPEN, *prompts.PROSE, *prompts.LOOPS, *itertools.islice(prompts.varied(), 99)]
    text = " ".join([_SYSTEM, *asked, *_REASONING])
    known = list(dict.fromkeys(_PIECE.findall(text)))
    rare = [f"w{index}x" for index in range(VOCABULARY)]
    # The prompts' words are spread among the others, so that they are not all frequent.
    mixed = [word for i, one in enumerate(known) for word in (*rare[3 * i : 3 * i + 3], one)]
    return list(dict.fromkeys([*_COMMON, *mixed, *rare]))[:VOCABULARY]


@functools.cache
def _rows() -> np.ndarray:
    """Blends of two real rows, each dealt out to the words so that the early ones recur often."""
    rng = np.random.default_rng(0)
    real = -np.sort(-stored_rows(49_152))[:, :VOCABULARY]
    first, second = real[rng.integers(len(real), size=(2, _ROWS))]
    share = rng.beta(0.3, 0.3, (_ROWS, 1))
    values = share * first + (1 - share) * second + rng.normal(0, 0.2, first.shape)
    affinity = rng.gumbel(size=values.shape) - np.log(np.arange(VOCABULARY) + 2.0)
    ranks = np.argsort(np.argsort(-affinity))
    return np.take_along_axis(-np.sort(-values), ranks, 1).astype(np.float32)


def _tokenize(text: str) -> list[int]:
    ids = _ids()
    pieces = _PIECE.findall(text)
    return [ids.get(piece, zlib.crc32(piece.encode()) % VOCABULARY) for piece in pieces]


@functools.cache
def _ids() -> dict[str, int]:
    return {word: index for index, word in enumerate(_words())}


@dataclass
class SimulatedServer:
    """Call it with a request, as `httpx.MockTransport` does."""

    defaults: Mapping[str, float] = field(default_factory=dict)
    ignored: frozenset[str] = frozenset({"repetition_penalty", "rep_pen"})
    refused: frozenset[str] = frozenset()
    temperature_first: bool = False
    """As in vLLM, which also skips the cuts at a temperature of 0. Otherwise as in llama.cpp."""
    hidden: str = ""
    """A chain that runs after all the other stages."""
    logprobs: str | None = "raw"
    """"raw", or the values after the "penalties", the "temperature" or the whole "chain"."""
    alternatives: int = 20
    decimals: int = 7
    noise: float = 0.0
    """The standard deviation of what each request adds to the logits."""
    bfloat16: bool = False
    sharpness: float = 1.0
    follows_instructions: bool = True
    cache: tuple[str, ...] | None = None
    """The fields that are left out of the key of a cache of whole replies."""
    thinking: str | None = None
    """Reasoning that is "switchable", "always" there, "inline", or "fixed" or "hidden" text."""
    answer_chain: str | None = None
    """What samples the answer after the reasoning, in place of the request's fields."""
    model: int = 0
    generated: int = 0
    bodies: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng(self.model)
        self._replies: dict[str, dict[str, Any]] = {}

    def __call__(self, request: httpx.Request) -> httpx.Response:
        if request.method == "GET":
            return httpx.Response(200, json={"data": [{"id": "sim"}], "models": [{"name": "sim"}]})
        body = json.loads(request.content)
        self.bodies.append(body)
        is_ollama = request.url.path == "/api/chat"
        fields = body.get("options", {}) if is_ollama else body
        if refused := self.refused & {*body, *fields}:
            return httpx.Response(400, json={"error": {"message": f"unsupported: {min(refused)}"}})
        key = json.dumps(
            {name: body[name] for name in body.keys() - set(self.cache or ())}, sort_keys=True
        )
        if self.cache is None or key not in self._replies:
            self._replies[key] = self._reply(body, fields, is_ollama)
        return httpx.Response(200, json=self._replies[key])

    def settings(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return (
            _OFF | dict(self.defaults) | {n: v for n, v in fields.items() if n not in self.ignored}
        )

    def chain(self, fields: Mapping[str, Any]) -> ls.Chain:
        given = self.settings(fields)
        temperature = ls.Temperature(given["temperature"])
        top_k = [ls.TopK(given["top_k"])] if given["top_k"] > 0 else []
        top_p = [ls.TopP(given["top_p"])] if given["top_p"] < 1 else []
        min_p = [ls.MinP(given["min_p"])] if given["min_p"] > 0 else []
        typical = [ls.Typical(given["typical_p"])] if given["typical_p"] < 1 else []
        chance = given.get("xtc_probability", 0)
        xtc = [ls.XTC(given.get("xtc_threshold", 0.1), chance)] if chance else []
        if self.temperature_first:
            stages = [temperature, *min_p, *top_k, *top_p, *typical, *xtc]
        else:
            stages = [*top_k, *typical, *top_p, *min_p, *xtc, temperature]
        return self._penalties(given) | ls.Chain(stages) | ls.parse(self.hidden)

    def _penalties(self, given: Mapping[str, Any]) -> ls.Chain:
        scope = {} if self.temperature_first else {"window": 64, "history": "all"}
        bias = {int(token): value for token, value in given.get("logit_bias", {}).items()}
        stages: list[ls.Stage] = [ls.LogitBias(bias)] if bias else []
        for name in ("repeat_penalty", "repetition_penalty", "rep_pen"):
            if given.get(name, 1) != 1:
                stages.append(ls.RepetitionPenalty(given[name], **scope))
        if given.get("frequency_penalty"):
            stages.append(ls.FrequencyPenalty(given["frequency_penalty"], **scope))
        if given.get("presence_penalty"):
            stages.append(ls.PresencePenalty(given["presence_penalty"], **scope))
        if given.get("dry_multiplier"):
            stages.append(ls.DRY(given["dry_multiplier"]))
        return ls.Chain(stages)

    def _logits(
        self, prompt: list[int], tokens: list[int], loop: list[int], thought: int
    ) -> np.ndarray:
        logits = _rows()[hash((self.model, *prompt, *tokens)) % _ROWS] * np.float32(self.sharpness)
        answer = tokens[thought:]
        if thought <= len(tokens) and len(answer) < len(loop) and answer == loop[: len(answer)]:
            logits[loop[len(answer)]] = logits.max() + min(1.5 + len(answer), 8)
        if self.noise:
            logits += self.noise * self._rng.standard_normal(VOCABULARY, np.float32)
        return np.round(logits * 8) / 8 if self.bfloat16 else logits

    def _reply(
        self, body: dict[str, Any], fields: dict[str, Any], is_ollama: bool
    ) -> dict[str, Any]:
        text = body["messages"][-1]["content"]
        prompt = _tokenize(f"{_SYSTEM} {text} assistant")
        is_loop = self.follows_instructions and text in prompts.LOOPS
        loop = prompt[-7:-3] * 12 if is_loop else []
        is_off = (
            body.get("think", body.get("chat_template_kwargs", {}).get("enable_thinking")) is False
        )
        thinks = self.thinking is not None and not (is_off and self.thinking == "switchable")
        thought = len(_REASONING) * thinks
        given, chain = self.settings(fields), self.chain(fields)
        seed = given["seed"] if "seed" in given else int(self._rng.integers(2**31))
        count = min(body.get("top_logprobs", 0), self.alternatives)
        length = next(
            fields[n] for n in ("num_predict", "max_tokens", "max_completion_tokens") if n in fields
        )
        tokens: list[int] = []
        entries = []
        for step in range(length):
            if step < thought and self.thinking in ("fixed", "hidden"):
                tokens.append(_ids()[_REASONING[step]])
                continue
            if step >= thought and self.answer_chain:
                chain = ls.parse(self.answer_chain)
            logits = self._logits(prompt, tokens, loop, thought)
            history = {"prompt": prompt, "generated": tokens}
            token = int(ls.sample(logits, chain, seed=seed, step=step, **history))
            if self.logprobs and body.get("logprobs"):
                values = self._reported(logits, given, chain, history)
                entries.append(self._entry(values, token, count))
            tokens.append(token)
        self.generated += length

        words = [f" {_words()[token]}" for token in tokens]
        reasoning, answer = "".join(words[:thought]), "".join(words[thought:])
        message = {"role": "assistant", "content": answer}
        if self.thinking == "inline":
            message["content"] = f"<think>{reasoning}" + (f"</think>{answer}" if answer else "")
        elif thinks and self.thinking != "hidden":
            message["thinking" if is_ollama else "reasoning_content"] = reasoning
        if is_ollama:
            counts = {"eval_count": length, "prompt_eval_count": len(prompt)}
            return {"message": message, "logprobs": entries, "done_reason": "length", **counts}
        choice = {"message": message, "finish_reason": "length"}
        choice["logprobs"] = {"content": entries} if entries else None
        usage = {"completion_tokens": length, "prompt_tokens": len(prompt)}
        return {"choices": [choice], "usage": usage}

    def _reported(
        self, logits: np.ndarray, given: dict[str, Any], chain: ls.Chain, history: dict[str, Any]
    ) -> np.ndarray:
        if self.logprobs == "chain":
            return ls.logprobs(logits, chain, **history)
        if self.logprobs == "penalties":
            return ls.logprobs(logits, self._penalties(given), **history)
        if self.logprobs == "temperature":
            logits = logits / (given["temperature"] or 1)
        shifted = logits.astype(np.float64) - logits.max()
        return shifted - np.log(np.exp(shifted).sum())

    def _entry(self, values: np.ndarray, token: int, count: int) -> dict[str, Any]:
        top = np.argpartition(-values, count)[:count]
        listed = [token, *top[np.argsort(-values[top])].tolist()]
        rounded = np.maximum(values[listed], -9999).round(self.decimals).tolist()
        words = _words()
        drawn, *others = (
            {"token": f" {words[i]}", "logprob": v} for i, v in zip(listed, rounded, strict=True)
        )
        return drawn | {"top_logprobs": others}
