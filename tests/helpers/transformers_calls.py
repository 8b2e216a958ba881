"""Arguments for `model.generate`, and the plain loop that it is compared with."""

import torch
import transformers

import logitsieve as ls

CHAIN = "RepetitionPenalty(1.5) | FrequencyPenalty(0.5) | Ban([0]) | Mirostat(4, eta=0.5)"
PROMPT = [40, 41, 42, 43]
NEW = 14


@torch.inference_mode()
def by_hand(model, chain=CHAIN, prompt=PROMPT, against=None, seed=7, **options):
    sampler = ls.Sampler(chain, seed=seed, prompt=prompt, **options)
    for _ in range(NEW):
        logits, *others = (
            model(torch.tensor([start + sampler.generated])).logits[0, -1]
            for start in (prompt, against)
            if start
        )
        sampler(logits, negative=others[0] if others else None)
    return sampler.generated


def generate(model, kwargs, prompt=PROMPT, **options):
    output = model.generate(torch.tensor([prompt]), max_new_tokens=NEW, **kwargs | options)
    return output[0, len(prompt) :].tolist()


def allowing(*tokens, fill=-torch.inf):
    def process(_, scores):
        return scores.masked_fill(~torch.isin(torch.arange(scores.shape[1]), allowed), fill)

    allowed = torch.tensor(tokens)
    return process


IDS = torch.tensor([PROMPT])
PADDED = torch.tensor([PROMPT, [0, 0, 50, 51]])
SCORES = {"output_scores": True, "return_dict_in_generate": True}


REFUSED = {
    "temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "top_h": 0.4, "typical_p": 0.9,
    "epsilon_cutoff": 0.1, "eta_cutoff": 0.1, "repetition_penalty": 1.2, "guidance_scale": 2.0,
    "sequence_bias": [[[5], 1.0]], "encoder_repetition_penalty": 1.2, "do_sample": False,
    "exponential_decay_length_penalty": (2, 1.5), "num_beams": 2, "num_beam_groups": 2,
    "watermarking_config": transformers.WatermarkingConfig(), "constraints": [object()],
    "force_words_ids": [[5]], "penalty_alpha": 0.6, "dola_layers": "high", "token_healing": True,
    "custom_generate": "someone/loop", "assistant_ensemble_weight": 0.5, "use_mtp": True,
    "speculation_type": "dflash", "cache_implementation": "paged", "negative_prompt_ids": IDS,
    "assistant_tokenizer": object(),
}  # fmt: skip


SMALL = {
    "vocab_size": 60, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5,
    "encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0,
    "decoder_start_token_id": 2,
}  # fmt: skip


@torch.inference_mode()
def decoded(model, chain, lane=0, **inputs):
    sampler = ls.Sampler(chain, seed=7, lane=lane, prompt=[2])
    for _ in range(NEW):
        ids = torch.tensor([[2, *sampler.generated]])
        sampler(model(decoder_input_ids=ids, **inputs).logits[0, -1])
    return sampler.generated
