"""The backends, and a tiny random model with a real tokenizer."""

import pytest

CORPUS = [
    'The keeper said: "the lamp is lit".\n\nThe lamp turns. The sea is dark, the lamp is not.'
]


@pytest.fixture(scope="session")
def gpu():
    """The device that the kernels run on. Without a GPU they are interpreted, and watched."""
    if not pytest.importorskip("triton").knobs.runtime.interpret:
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
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(CORPUS * 3, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<end>",
        pad_token="<end>",
        padding_side="left",
        chat_template="{% for m in messages %}User: {{ m.content }}\n{% endfor %}Answer:",
    )


@pytest.fixture(scope="session")
def make_model(tokenizer):
    import torch
    import transformers

    def make(seed=0):
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=1,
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
