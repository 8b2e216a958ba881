"""Tiny models that need no download: scripted ones, and random ones of real architectures."""

import itertools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]


def tokenizer(pieces=(), special=SPECIAL, added=(), template=CHATML, eos="<|im_end|>", bos=None):
    """A token for each byte, a blank line and each piece. Only a model writes the pieces."""
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

    def spelled(text):
        return bytewise.pre_tokenize_str(text)[0][0]

    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map(spelled, ["\n\n", *pieces])]
    vocabulary = {name: n for n, name in enumerate(dict.fromkeys(names))}
    core = Tokenizer(models.BPE(vocabulary, [(spelled("\n"),) * 2]))
    core.pre_tokenizer, core.decoder = bytewise, decoders.ByteLevel()
    core.add_special_tokens(list(special))
    core.add_tokens(list(added))
    if bos:
        starts = [(bos, core.token_to_id(bos))]
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=starts)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=eos, bos_token=bos, chat_template=template
    )


def scripted(folder, *scripts, special=SPECIAL, added=(), generation=None, **options):
    """A model whose next token depends on the last alone: in a script, each piece follows the last.

    Where scripts disagree, the earlier is the first choice. `generation` is its generation config.
    """
    pieces = [piece for script in scripts for piece in script if piece not in (*special, *added)]
    words = tokenizer(pieces, special, added, **options)
    ids, size = {words.decode([n]): n for n in range(len(words))}, len(words)
    config = transformers.GPT2Config(
        vocab_size=size, n_embd=size, n_layer=1, n_head=1, n_inner=1, n_positions=4096,
        tie_word_embeddings=False, eos_token_id=words.eos_token_id, bos_token_id=words.bos_token_id,
    )  # fmt: skip
    model = transformers.GPT2LMHeadModel(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
        model.transformer.wte.weight.copy_(torch.eye(size))
        model.transformer.ln_f.weight.fill_(1)
        for rank, script in reversed(list(enumerate(scripts))):
            for last, following in itertools.pairwise(script):
                model.lm_head.weight[ids[following], ids[last]] = 2 + len(scripts) - rank
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)
