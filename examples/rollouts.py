"""Rollouts for reinforcement learning: four completions, and each token's log-probabilities."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitsieve as ls

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)

prompt = tokenizer.encode("The best thing about the sea is")
sampler = ls.Sampler("Temperature(0.8) | TopP(0.95)", seed=7)  # Each row has a stream of its own.
unread, cache, draws = torch.tensor([prompt] * 4), None, []
with torch.inference_mode():
    for _ in range(12):
        output = model(unread, cache=cache, use_cache=True)
        draws.append(sampler.draw(output.logits[:, -1]))
        unread, cache = draws[-1].token[:, None], output.cache

# Under the policy that drew the tokens, and under the model alone. Importance weights need both.
logprobs = torch.stack([draw.logprob for draw in draws], dim=1)
raw_logprobs = torch.stack([draw.raw_logprob for draw in draws], dim=1)
for tokens, drawn, raw in zip(sampler.generated, logprobs, raw_logprobs, strict=True):
    print(f"{drawn.sum():7.2f} {raw.sum():7.2f} {tokenizer.decode(tokens)!r}")
