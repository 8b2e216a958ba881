"""A model's tokenizer for llguidance, in which a schema's own text is always plain text."""

import weakref
from typing import Any

from logitsieve.generation.model import LoadedModel
from logitsieve.support.extras import require

_SPECIAL = b"\xff"  # llguidance's mark for a token that is not text.
_MADE = weakref.WeakKeyDictionary[LoadedModel, Any]()


def plain_text_tokenizer(model: LoadedModel) -> Any:
    if model not in _MADE:
        llguidance = require("llguidance", "hf")
        wrapper = llguidance.TokenizerWrapper(_PlainText(model))
        _MADE[model] = llguidance.LLTokenizer(wrapper, eos_token=model.end_tokens or None)
    return _MADE[model]


class _PlainText:
    """Where a schema leaves no choice of text, llguidance forces the tokens that this gives.

    The model's own tokenizer would read "<|im_end|>" as a special token, and may normalise text.
    """

    bos_token_id = None

    def __init__(self, model: LoadedModel) -> None:
        self._own = own = model.grammar_tokenizer
        self.eos_token_id, self.tokens = own.eos_token, []
        decode, ends = model.tokenizer.decode, set(model.end_tokens)
        markers = model.chat_template.markers if model.has_chat_template else {}
        for token in range(own.vocab_size):
            data = own.decode_bytes([token])
            # llguidance takes a GGUF's "<unk>" for text, but a reply leaves it out.
            is_hidden = data.startswith((b"<", b"[")) and (
                token >= model.texts.size or not decode([token], skip_special_tokens=True)
            )
            is_special = (
                is_hidden or token in ends or token in markers or own.is_special_token(token)
            )
            self.tokens.append(_SPECIAL * (is_special and data != _SPECIAL) + data)

    def __call__(self, data: bytes) -> list[int]:
        usual: list[int] = self._own.tokenize_bytes(data)
        if b"".join(map(self.tokens.__getitem__, usual)) == data:
            return usual
        greedy, ids = self._own.greedy_tokenize, []
        for token in greedy(data.decode()):
            if (piece := self.tokens[token]).startswith(_SPECIAL):
                ids += [one for letter in piece.decode(errors="ignore") for one in greedy(letter)]
            else:
                ids.append(token)
        return ids
