"""From a name to a model, on the engine that runs its kind."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from logitsieve.generation.model import LoadedModel, LoadOptions, Model
from logitsieve.stages.parameters import Count
from logitsieve.support.extras import require

_HUB_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\w[\w.-]*)")
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
_MOST_THREADS = 1024


def load_model(
    name: str | os.PathLike[str],
    device: str | None = None,
    dtype: Any = None,
    context_size: int | None = None,
    gpu_layers: int | None = None,
    threads: int | None = None,
) -> Model:
    """Load a language model for `generate`. No code that comes with the model is run.

    Args:
        name: A name on the Hugging Face hub or a folder, which need the `hf` extra. A `.gguf` file,
            or a repository and a quantization as in `"user/Model-GGUF:Q4_K_M"`, needs the `llama`
            extra.
        device: Any of torch's devices, such as "cpu", "cuda:1" or "mps". For a GGUF file it is
            "cpu" or "cuda". By default it is "cuda", if the engine finds a GPU.
        dtype: The type of a transformers model's weights: "float32", "bfloat16", "float16",
            torch's object for one of them, or "auto" for the checkpoint's own. The default is
            float32 on the CPU, and "auto" elsewhere.
        context_size: The most tokens of a prompt and its reply, if less than the model allows.
        gpu_layers: How many layers of a GGUF file run on the GPU. -1, the default, means all.
        threads: How many threads run the model on the CPU. For a transformers model this is
            torch's setting, which the whole process shares.

    Returns:
        The model. It keeps nothing of the texts that it writes, so many replies can share it.
    """
    options = LoadOptions(device, dtype, context_size, gpu_layers, threads)
    return open_model(os.fspath(name), options)


def is_gguf(name: str) -> bool:
    is_remote = _HUB_GGUF.fullmatch(name) and not Path(name).exists()
    return bool(is_remote) or (name.lower().endswith(".gguf") and not Path(name).is_dir())


def open_model(name: str, options: LoadOptions) -> LoadedModel:
    context_size = Count(2, optional=True).check("context_size", options.context_size)
    Count(-1, optional=True).check("gpu_layers", options.gpu_layers)
    if (Count(1, optional=True).check("threads", options.threads) or 0) > _MOST_THREADS:
        raise ValueError(f"threads is limited to {_MOST_THREADS:,}")
    model = (_open_gguf if is_gguf(name) else _open_checkpoint)(name, options)
    if context_size and context_size > model.context_size:
        raise ValueError(
            f"context_size is {context_size:,}, but this model's context holds only "
            f"{model.context_size:,} tokens"
        )
    model.context_size = context_size or model.context_size
    return model


def _open_checkpoint(name: str, options: LoadOptions) -> LoadedModel:
    if options.gpu_layers is not None:
        raise ValueError("gpu_layers is for GGUF files: a transformers model runs on one device")
    if name.startswith(("/", ".", "~")) and not Path(name).exists():  # No hub's name does.
        raise ValueError(f"cannot load the model {name!r}: there is no such folder")
    from logitsieve.generation.transformers import TransformersModel

    return TransformersModel(name, options)


def _open_gguf(name: str, options: LoadOptions) -> LoadedModel:
    if options.dtype is not None:
        raise ValueError("dtype is for transformers models: a GGUF file's types are fixed")
    is_local = Path(name).is_file()
    if not (is_local or _HUB_GGUF.fullmatch(name)):
        raise ValueError(f"there is no file {name!r}")
    from logitsieve.generation.gguf import GgufModel

    return GgufModel(name, name if is_local else _download(*name.split(":")), options)


def _download(repository: str, tag: str) -> str:
    """The path of the GGUF file, or of its first part. Without a network, the cache serves."""
    hub = require("huggingface_hub", "llama")
    tag_pattern = "".join(f"[{one.lower()}{one.upper()}]" if one.isalpha() else one for one in tag)
    ends = (".gguf", "-?????-of-?????.gguf")
    patterns = [f"{start}{tag_pattern}{end}" for start in ("", "*[-./]") for end in ends]
    wanted = {"allow_patterns": patterns, "ignore_patterns": "*mmproj*"}
    try:
        folder = Path(hub.snapshot_download(repository, **wanted))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load the model '{repository}:{tag}': {reason}") from error
    files = (path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf"))
    found = sorted(
        one for one in hub.utils.filter_repo_objects(files, **wanted) if not _LATER_PART.search(one)
    )
    if len(found) == 1:
        return str(folder / found[0])
    problem = "several GGUF files" if found else "no GGUF file"
    with contextlib.suppress(Exception):  # The list only adds to the message.
        found = found or [one for one in hub.list_repo_files(repository) if one.endswith(".gguf")]
    listed = f": it has {', '.join(found[:40])}" if found else ""
    raise ValueError(f"{repository} has {problem} for {tag!r}{listed}")
