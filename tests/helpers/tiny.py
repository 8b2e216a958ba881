"""A real tokenizer for the tiny models."""

CORPUS = [
    'The keeper said: "the lamp is lit".\n\nThe lamp turns. The sea is dark, the lamp is not.'
]


def train_tokenizer(size):
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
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
