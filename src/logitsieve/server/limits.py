"""What one request may ask for. They are below the library's limits, since others wait on it."""

from logitsieve.server.errors import ApiError

MAX_CHOICES = 128
MAX_JSON_NODES, MAX_EXTRA_FIELDS, MAX_MESSAGES = 100_000, 256, 10_000
MAX_STOPS, MAX_PHRASES, MAX_STRINGS_LENGTH = 1_000, 20_000, 400_000
MAX_CHAIN_BYTES, MAX_SAMPLING_BYTES, MAX_SCHEMA_BYTES = 2**16, 2**19, 2**17
MAX_SCHEMA_SECONDS = 3
MAX_STAGES, MAX_MIXTURE_STAGES = 32, 64


def exceeded(param: str | None, limit: int, what: str) -> ApiError:
    message = f"a request is limited to {limit:,} {what}"
    return ApiError(f"{param}: {message}" if param else message, param)


def check_strings(param: str, given: str | list[str] | None, limit: int) -> None:
    strings = given if isinstance(given, list) else []
    if len(strings) > limit or sum(map(len, strings)) > MAX_STRINGS_LENGTH:
        raise exceeded(param, limit, f"strings here, with {MAX_STRINGS_LENGTH:,} characters in all")
