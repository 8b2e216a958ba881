"""Sizes past which input is refused at once."""

MAX_VOCABULARY = 2**24
MAX_STAGES = 256
MAX_CHAIN_BYTES = 2**20
# `probs` mixes every combination of random gates, so its cost doubles with each one.
MAX_GATES = 4
MAX_MARKER_TOKENS = 256
MAX_VLLM_FEEDBACK = 8
MAX_SETTINGS_BYTES = 2**24
# JSON may hold a long prompt. Scripts, Python and YAML are slower to read, and are never so long.
MAX_SCRIPT_BYTES = 2**20
MAX_NESTING = 32
MAX_NESTED_COMMANDS = 8
MAX_WORDS, MAX_VARIABLES = 100_000, 500
MAX_PHRASES, MAX_PHRASE_LENGTH, MAX_PHRASES_LENGTH = 100_000, 1_000, 2_000_000
MAX_SCHEMA_BYTES = 2**20


def is_over(text: str, limit: int) -> bool:
    """Whether text takes more than `limit` bytes. Far too long a text is not even encoded."""
    return len(text) > limit or len(text.encode(errors="replace")) > limit


def refuse_a_long_script(text: str, what: str, error: type[ValueError] = ValueError) -> None:
    if is_over(text, MAX_SCRIPT_BYTES):
        raise error(f"{what} is limited to 1 MB ({MAX_SCRIPT_BYTES:,} bytes)")
