"""Text from files and pipes, which must be UTF-8."""


def decoded(data: bytes, name: str) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{name} is not UTF-8 text (see byte {error.start}): save it as UTF-8"
        ) from None
    if "\0" in text:  # UTF-16 without its mark can be valid UTF-8.
        raise ValueError(f"{name} is not UTF-8 text: save it as UTF-8")
    return text
