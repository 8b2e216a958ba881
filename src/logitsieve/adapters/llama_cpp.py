"""A drop-in `llama_cpp.Llama` that draws with a chain and a seed.

```python
llama = Llama("model.gguf", chain="MinP(0.1) | Temperature(0.8)", seed=7)
```
"""

import contextlib
import ctypes
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from logitsieve.adapters._tracker import TokenTracker
from logitsieve.chain import Chain
from logitsieve.core.arrays import Array
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.plan import ChainLike, plan_for
from logitsieve.sampler import Sampler
from logitsieve.settings.loading import parse_settings
from logitsieve.support.extras import require

llama_cpp = require("llama_cpp", "llama")

__all__ = ["Llama"]

_OWN_SAMPLING = """temperature top_k top_p min_p typical_p repeat_penalty frequency_penalty
    presence_penalty mirostat_mode mirostat_tau mirostat_eta""".split()
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class _Request(NamedTuple):
    chain: Chain | None
    seed: int | None
    stated: dict[str, Any] | None = None
    """With no chain, the library's own sampling arguments."""


def _with_chain(method: Callable[..., Any]) -> Callable[..., Any]:
    """Give a completion method a `chain` argument."""
    signature = inspect.signature(method)

    @functools.wraps(method, assigned=("__name__", "__doc__"), updated=())
    def complete(self: "Llama", *args: Any, chain: ChainLike | None = None, **kwargs: Any) -> Any:
        given = signature.bind(self, *args, **kwargs).arguments
        _keep_both_processors(given)
        if self._request is not None and chain is None:  # A chat handler is calling back.
            return method(**given)
        seed = self._own_seed if given.get("seed") is None else given["seed"]
        request = _Request(self.chain if chain is None else self._resolved(chain), seed)
        if request.chain is not None and (unused := [n for n in _OWN_SAMPLING if n in given]):
            warnings.warn(
                f"the chain alone decides, so {', '.join(unused)} is unused", stacklevel=2
            )
        with self._serving(request):
            result = method(**given)
        return self._streamed(result, request) if isinstance(result, Iterator) else result

    extra = inspect.Parameter("chain", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = [*signature.parameters.values(), extra]
    complete.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return complete


def _keep_both_processors(given: dict[str, Any]) -> None:
    """The library drops both a `logit_bias` and a `logits_processor` if it is given the two."""
    if given.get("logit_bias") is None or given.get("logits_processor") is None:
        return
    biases = {int(token): float(amount) for token, amount in given.pop("logit_bias").items()}

    def add_biases(_: Array, logits: Array) -> Array:
        logits = np.array(logits)
        logits[list(biases)] += list(biases.values())
        return logits

    processors = [*given["logits_processor"], add_biases]
    given["logits_processor"] = llama_cpp.LogitsProcessorList(processors)


class Llama(llama_cpp.Llama):  # type: ignore[name-defined,misc]
    """A `llama_cpp.Llama` that draws its tokens with a chain.

    The completion methods take `chain` too, and a call's `chain` and `seed` override the model's.
    With a chain, the library's own sampling arguments, such as `temperature`, are unused and cause
    a warning. With no chain at all, they are turned into the chain that they mean.

    Args:
        *args: The positional arguments of `llama_cpp.Llama`.
        chain: A stage, a chain or its text. It may name text, but cannot have `Guidance`.
        **kwargs: The keyword arguments of `llama_cpp.Llama`, including `seed`.
    """

    _request: _Request | None = None
    _text: "_Completion | None" = None

    def __init__(self, *args: Any, chain: ChainLike | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._own_seed = kwargs.get("seed")
        self._texts = TokenTexts(Tokenizer(weakref.proxy(self)))
        self._is_token = np.zeros(len(self.input_ids), bool)
        """An image takes up positions in `input_ids`, but nothing is written to them."""
        self.chain = chain

    @property
    def chain(self) -> Chain | None:
        """The chain for calls that give none, with its text turned into ids. It can be assigned."""
        return self._chain

    @chain.setter
    def chain(self, chain: ChainLike | None) -> None:
        self._chain = None if chain is None else self._resolved(chain)

    create_completion = _with_chain(llama_cpp.Llama.create_completion)
    """Complete a prompt as the library does, with an optional `chain=` for this call."""
    create_chat_completion = _with_chain(llama_cpp.Llama.create_chat_completion)
    """Reply to a chat as the library does, with an optional `chain=` for this call."""
    __call__ = _with_chain(llama_cpp.Llama.__call__)
    """The same as `create_completion`."""

    def set_seed(self, seed: int) -> None:
        """Set the seed for calls that give none.

        Args:
            seed: The new seed. `llama_cpp.LLAMA_DEFAULT_SEED` gives each text a fresh one.
        """
        super().set_seed(seed)
        if self._request is None:  # Else it is the library, making up a seed for a completion.
            self._own_seed = seed

    def reset(self) -> None:
        """Clear the model's context, so that the next `sample` starts a new text at step 0."""
        super().reset()
        self._text, self._is_token[:] = None, False

    def load_state(self, state: Any) -> None:
        """Restore the model's context. The next `sample` starts a new text with it as the prompt.

        Args:
            state: What `save_state` returned.
        """
        super().load_state(state)
        self._text, self._is_token = None, (self.input_ids >= 0) & (self.input_ids < self.n_vocab())

    def eval(self, tokens: Sequence[int]) -> None:
        """Run the model on more tokens, which become part of the history that the chain sees.

        Args:
            tokens: The token ids to add to the context.
        """
        self._is_token[self.n_tokens : self.n_tokens + len(tokens)] = True
        super().eval(tokens)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Yield token ids drawn with the chain. This starts a new text, unless `reset=False`.

        Args:
            *args: The positional arguments of `llama_cpp.Llama.generate`.
            **kwargs: Its keyword arguments.
        """
        if _GENERATE.bind(self, *args, **kwargs).arguments.get("reset", True):
            self._text = None
        return super().generate(*args, **kwargs)

    def sample(self, *args: Any, **kwargs: Any) -> int:
        """Draw the next token with the chain, after any `logits_processor` and `grammar`.

        If the context continues the one last sampled from, the step and the history carry on.
        Otherwise a new text starts, with the context as its prompt.

        Args:
            *args: The positional arguments of `llama_cpp.Llama.sample`.
            **kwargs: Its keyword arguments.
        """
        given = _SAMPLE.bind(self, *args, **kwargs).arguments if args else kwargs
        index = self.n_tokens - 1 if given.get("idx") is None else given["idx"]
        context, grammar = self.input_ids[: index + 1], given.get("grammar")
        request = self._request_for(given)
        text, self._text = self._text, None  # If anything fails, the next call starts afresh.
        if text is None or not text.follow(context, request, grammar):
            text = _Completion(self, request, context, self._is_token[: index + 1], grammar)
        logits = last_logits(self, index - self.n_tokens)
        for processor in given.get("logits_processor") or ():
            logits = np.asarray(processor(context, np.array(logits)), np.float32)
        token, self._text = text.draw(logits), text
        return token

    def __getstate__(self) -> dict[str, Any]:
        seed = llama_cpp.LLAMA_DEFAULT_SEED if self._own_seed is None else self._own_seed
        return {**super().__getstate__(), "chain": self.chain, "seed": seed}

    def _resolved(self, chain: ChainLike) -> Chain:
        return plan_for(self._texts.resolve(chain)).chain

    def _request_for(self, given: dict[str, Any]) -> _Request:
        request = self._request or _Request(self.chain, self._own_seed)
        if request.chain is not None:
            return request
        stated = {name: given[name] for name in _OWN_SAMPLING if name in given}
        stated["temperature"] = given.get("temp", _SAMPLE.parameters["temp"].default)
        stated["last_n_tokens_size"] = self.last_n_tokens_size
        return request._replace(stated=stated)

    @contextlib.contextmanager
    def _serving(self, request: _Request) -> Iterator[None]:
        earlier, self._request = self._request, request
        try:
            yield
        finally:
            self._request = earlier

    def _streamed(self, chunks: Iterator[Any], request: _Request) -> Iterator[Any]:
        """A stream does its work only as it is read."""
        while True:
            with self._serving(request):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk


_SAMPLE, _GENERATE = map(inspect.signature, (llama_cpp.Llama.sample, llama_cpp.Llama.generate))


def _sampler_for(request: _Request, prompt: Array) -> Sampler:
    chain, seed, stated = request
    if chain is None:
        chain = parse_settings(stated or {}, "llama-cpp-python").chain
    if seed is not None and seed < 0:
        seed %= 2**32  # As the library reads it.
    return Sampler(
        chain, seed=None if seed == llama_cpp.LLAMA_DEFAULT_SEED else seed, prompt=prompt
    )


def last_logits(llama: Any, index: int = -1) -> Array:
    """A view of the logits at a position in the last batch, good until the next one."""
    pointer = llama_cpp.llama_get_logits_ith(llama.ctx, index) if llama.n_tokens else None
    if not pointer:
        raise ValueError("the model has no logits there: call eval first")
    address = ctypes.addressof(pointer.contents)
    return np.frombuffer((ctypes.c_float * llama.n_vocab()).from_address(address), np.float32)


class _Completion:
    """One text being written, and its position in a grammar if it has one."""

    def __init__(
        self, llama: Any, request: _Request, context: Array, is_token: Array, grammar: Any
    ) -> None:
        self._request, self._prompt = request, context[is_token]
        self._tracker = TokenTracker(_sampler_for(request, self._prompt), context)
        self._grammar, self._parser = grammar, None
        if grammar is not None:
            vocabulary = llama_cpp.llama_model_get_vocab(llama.model)
            rules, root = grammar._grammar.encode(), grammar._root.encode()
            self._parser = llama_cpp.llama_sampler_init_grammar(vocabulary, rules, root)
            if not self._parser:
                raise ValueError("llama.cpp cannot parse this grammar")
            weakref.finalize(self, llama_cpp.llama_sampler_free, self._parser)
            self._candidates = np.zeros(llama.n_vocab(), _CANDIDATE)
            self._candidates["id"] = np.arange(llama.n_vocab())

    def follow(self, context: Array, request: _Request, grammar: Any) -> bool:
        """Take in what the caller has done since the last draw. False if this is another text."""
        tracker = self._tracker
        if grammar is not self._grammar or not tracker.is_continued_by(context):
            return False
        if self._parser and context[tracker.length - 1] != tracker.newest:
            return False  # The parser cannot take a token back.
        for length in range(tracker.length, len(context) + 1):
            tracker.follow(length, context[length - 1])
        if request != self._request:
            self._request = request
            tracker.change_sampler(_sampler_for(request, self._prompt))
        return True

    def draw(self, logits: Array) -> int:
        token: int = self._tracker.draw(logits, mask=self._allowed() if self._parser else None)
        if self._parser:
            llama_cpp.llama_sampler_accept(self._parser, token)
        return token

    def _allowed(self) -> Array:
        candidates = self._candidates
        candidates["logit"] = 0
        data = candidates.ctypes.data_as(llama_cpp.llama_token_data_p)
        array = llama_cpp.llama_token_data_array(data, len(candidates), -1, False)
        llama_cpp.llama_sampler_apply(self._parser, ctypes.byref(array))
        allowed: Array = candidates["logit"] == 0
        return allowed


class Tokenizer:
    """A model's vocabulary, in the shape that `resolve_text` and `explain` take."""

    def __init__(self, llama: Any) -> None:
        self._llama = llama

    def __len__(self) -> int:
        return int(self._llama.n_vocab())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._llama.tokenize(text.encode(), add_bos=add_special_tokens, special=True))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False, **_: Any) -> str:
        text = b"".join(self._piece(token, not skip_special_tokens) for token in ids)
        return text.decode(errors="replace")

    def _piece(self, token: int, special: bool, room: int = 32) -> bytes:
        """The library's `detokenize` drops a token of over 32 bytes."""
        vocabulary = llama_cpp.llama_model_get_vocab(self._llama.model)
        buffer = ctypes.create_string_buffer(room)
        size = llama_cpp.llama_token_to_piece(vocabulary, token, buffer, room, 0, special)
        return buffer.raw[:size] if size >= 0 else self._piece(token, special, -size)
