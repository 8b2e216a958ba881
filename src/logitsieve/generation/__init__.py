"""The models that the commands run."""

from pathlib import Path

from logitsieve.backends import cpu
from logitsieve.generation.base import Continuation, Model

__all__ = ["Continuation", "Model", "load_model"]


def load_model(name: str, device: str | None, most_tokens: int) -> Model:
    """`most_tokens` is how many will be added to a prompt.

    If any will, the CPU kernel is loaded or compiled meanwhile, which takes about as long.
    """
    if most_tokens:
        cpu.start_loading()
    if name.lower().endswith(".gguf") and not Path(name).is_dir():
        if Path(name).is_file():
            from logitsieve.generation.gguf import GgufModel

            return GgufModel(name, device, most_tokens)
        raise ValueError(f"there is no file {name!r}")
    if name.startswith(("/", ".", "~")) and not Path(name).exists():  # No hub's name does.
        raise ValueError(f"cannot load the model {name!r}: there is no such folder")
    from logitsieve.generation.transformers import TransformersModel

    return TransformersModel(name, device)
