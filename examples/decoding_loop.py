"""A plain PyTorch decoding loop."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitsieve as ls

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)

prompt = tokenizer.encode("Once upon a time")
sampler = ls.Sampler("RepetitionPenalty(1.1) | MinP(0.1)", seed=7, prompt=prompt)
unread, cache = torch.tensor([prompt]), None
with torch.inference_mode():
    for _ in range(30):
        output = model(unread, cache=cache, use_cache=True)
        token = sampler(output.logits[0, -1])
        if token == tokenizer.eos_token_id:
            break
        unread, cache = token.view(1, 1), output.cache

print(tokenizer.decode(prompt + sampler.generated))
