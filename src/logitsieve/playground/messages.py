"""What the page sends, and the limits on it."""

from typing import Annotated

from pydantic import BaseModel, Field

MAX_CHARACTERS, MAX_PROMPT_TOKENS, MAX_TOKENS = 32_000, 2048, 512

Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]
Token = Annotated[int, Field(ge=0)]


class TextError(ValueError):
    """A fault of the prompt or the text. The page shows any other `ValueError` by the chain."""


class Paste(BaseModel):
    text: Text
    engine: Text | None = None


class Setup(BaseModel):
    prompt: Text = ""
    negative: Text = ""
    chat: bool = False
    chain: Text = ""
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0


class Export(Setup):
    form: Text
    """ "python", "command" or an engine's name."""


class Place(Setup):
    """A point in a text."""

    tokens: Annotated[tuple[Token, ...], Field(max_length=MAX_TOKENS)] = ()
    token: Token | None = None
    """The one that follows, if it is already chosen."""
