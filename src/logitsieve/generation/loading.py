"""From a name to a model, on the engine that runs its kind."""

import os
from pathlib import Path

from logitsieve.generation.model import LoadedModel, Model


def load_model(name: str | os.PathLike[str], device: str | None = None) -> Model:
    """Load a language model for `generate`. No code that comes with the model is run.

    Args:
        name: A name on the Hugging Face hub or a folder, which need the `hf` extra, or a `.gguf`
            file, which needs the `llama` extra.
        device: "cpu", "cuda" or "cuda:N". By default it is "cuda", if the engine finds a GPU.

    Returns:
        The model. It keeps nothing of the texts that it writes, so many replies can share it.
    """
    return open_model(os.fspath(name), device)


def open_model(name: str, device: str | None) -> LoadedModel:
    if name.lower().endswith(".gguf") and not Path(name).is_dir():
        if Path(name).is_file():
            from logitsieve.generation.gguf import GgufModel

            return GgufModel(name, device)
        raise ValueError(f"there is no file {name!r}")
    if name.startswith(("/", ".", "~")) and not Path(name).exists():  # No hub's name does.
        raise ValueError(f"cannot load the model {name!r}: there is no such folder")
    from logitsieve.generation.transformers import TransformersModel

    return TransformersModel(name, device)
