"""What the page sends, the limits on it, and the kinds of refusal that it tells apart."""

from typing import Annotated

from pydantic import BaseModel, Field

from logitsieve.generation.phrase_lists import read_phrase_list
from logitsieve.generation.phrases import avoided_phrases

MAX_CHARACTERS, MAX_PROMPT_TOKENS, MAX_TOKENS, MAX_WORD_TOKENS = 32_000, 2048, 512, 16

Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]
Token = Annotated[int, Field(ge=0)]
Tokens = Annotated[tuple[Token, ...], Field(max_length=MAX_TOKENS, fail_fast=True)]


class TextError(ValueError):
    """A mistake in the prompt or the text. The page shows any other `ValueError` by the chain."""


class StageError(ValueError):
    def __init__(self, message: str, stage: int) -> None:
        super().__init__(message)
        self.stage = stage


class NotReadyError(Exception):
    """The server has not got the model that the page means. The page asks what it has."""


class PasteRequest(BaseModel):
    text: Text
    engine: Text | None = None
    is_new: bool = False
    """The engine was chosen for an earlier text, so it gives way if this is plainly another's."""


class PhrasesRequest(BaseModel):
    avoid: Text = ""
    """A list of phrases, as in the file of `--avoid-file`."""

    @property
    def phrases(self) -> list[str]:
        try:
            avoided_phrases(found := read_phrase_list(self.avoid, "Phrases to avoid"))
        except ValueError as error:
            raise TextError(str(error)) from None
        return found


class PageState(PhrasesRequest):
    prompt: Text = ""
    negative: Text = ""
    chat: bool = False
    chain: Text = ""
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    model: Text | None = None
    """The one whose ids these are."""
    tokens: Tokens = ()


class ExportRequest(PageState):
    form: Text
    """ "python", "command" or an engine's name."""


class StepRequest(PageState):
    """The point after `tokens`."""

    token: Token | None = None
    """The one that follows, if it is already chosen."""
    rest: Tokens = ()
    """The text's tokens from this point on."""
    masked: dict[int, Annotated[list[Token], Field(fail_fast=True)]] = {}
    """For the positions where the text went back, the tokens that it did not take there."""
    midword: bool = False
    """The text ends in a phrase to avoid, which was written only as the start of a longer word."""
    word: Text = ""
    """One to report on."""
