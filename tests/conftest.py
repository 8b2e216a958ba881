"""The backends, and a tiny random model with a real tokenizer."""

import contextlib
import functools

import pytest
from tiny import train_tokenizer

import logitsieve as ls


class _AllPassed(dict):
    def __contains__(self, _):
        return True

    def __missing__(self, _):
        return None


@pytest.fixture(scope="session")
def gpu():
    """The device that the kernels run on. Without a GPU they are interpreted, and watched."""
    is_interpreted = pytest.importorskip("triton").knobs.runtime.interpret
    from logitsieve.backends.gpu import self_test

    # The self-test has its own tests. It would wait for the device inside others, or take seconds.
    self_test._OUTCOMES = _AllPassed()
    if not is_interpreted:
        yield "cuda"
        return
    import sanitizer

    with pytest.MonkeyPatch.context() as patch:
        sanitizer.hurry(patch)
        sanitizer.install(patch)
        yield "cpu"


@pytest.fixture(params=["reference", "cpu", "gpu"])
def backend(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture(scope="session")
def tokenizer():
    return train_tokenizer(300)


@pytest.fixture(scope="session")
def make_model(tokenizer):
    import torch
    import transformers

    def make(seed=0, vocab_size=None, layers=1):
        config = transformers.LlamaConfig(
            vocab_size=vocab_size or len(tokenizer),
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=layers,
            num_attention_heads=2,
            max_position_embeddings=96,
            initializer_range=0.3,
            bos_token_id=None,
            eos_token_id=0,
            pad_token_id=0,
        )
        torch.manual_seed(seed)
        return transformers.LlamaForCausalLM(config).eval()

    return make


@pytest.fixture(scope="session")
def model_folder(make_model, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def any_model_is_tiny(model_folder, monkeypatch):
    import transformers

    for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        load = auto.from_pretrained
        monkeypatch.setattr(auto, "from_pretrained", lambda _, f=load, **k: f(model_folder, **k))


@pytest.fixture(scope="session")
def tiny(model_folder):
    return ls.load_model(model_folder, "cpu")


@pytest.fixture(scope="session")
def actor(tmp_path_factory):
    """Gives a model with a family's real chat template, which writes the scripts."""
    import actors

    @functools.cache
    def loaded(family):
        return actors.load(tmp_path_factory.mktemp(family), family)

    return lambda family, *scripts: actors.acting(loaded(family), *scripts)


@pytest.fixture
def model_runs(monkeypatch):
    """The ids that each pass of a transformers model was given."""
    from logitsieve.generation.transformers import TransformersModel

    runs, run = [], TransformersModel.run

    def counted(self, texts, kept, *arguments):
        runs.extend(text[kept:] for text in texts)
        return run(self, texts, kept, *arguments)

    monkeypatch.setattr(TransformersModel, "run", counted)
    return runs


@pytest.fixture
def serve_api(tiny):
    from served import serving

    with contextlib.ExitStack() as stack:
        yield lambda *access, model=tiny, **setup: stack.enter_context(
            serving(model, *access, **setup)
        )
