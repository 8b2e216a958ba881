"""A policy-gradient step: top-p rollouts from bfloat16 logits, and a float32 trainer."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitsieve as ls

NAME, ROLLOUTS, LENGTH = "distilbert/distilgpt2", 16, 24
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME)
chain = ls.parse("Temperature(0.8) | TopP(0.9)")
prompt = torch.tensor([tokenizer.encode("The best thing about the sea is")] * ROLLOUTS)

# Roll out, and hold on to the tokens that the chain kept at each step.
sampler, unread, cache, draws = ls.Sampler(chain, seed=7), prompt, None, []
with torch.no_grad():
    for _ in range(LENGTH):
        output = model(unread, cache=cache, use_cache=True)
        draws.append(sampler.draw(output.logits[:, -1].bfloat16(), kept=True))
        unread, cache = draws[-1].token[:, None], output.cache
tokens = torch.tensor(sampler.generated)
drawn = torch.stack([draw.logprob for draw in draws], dim=1)
kept = [[draw.kept[row] for draw in draws] for row in range(ROLLOUTS)]


def trainers_logits() -> torch.Tensor:
    """Position t has the logits from which token t was drawn."""
    return model(torch.cat([prompt, tokens[:, :-1]], dim=1), logits_to_keep=LENGTH).logits


def ratios(logits: torch.Tensor, kept: list | None) -> torch.Tensor:
    scored = ls.score(logits, tokens, chain, kept=kept, raw=False, entropy=False)
    return (scored.logprob - drawn).exp()


# The weights have not changed yet, so each importance ratio ought to be 1.
logits = trainers_logits()
with torch.no_grad():
    model_alone = (ls.score(logits, tokens, "Temperature(0.8)").logprob - drawn).exp()
    found = {"no cut": model_alone, "cut again": ratios(logits, None), "kept": ratios(logits, kept)}
for name, values in found.items():
    print(f"{name:>9}: ratios from {values.min():.3f} to {values.max():.3f}, ", end="")
    print(f"mean {values.mean():.3f}, {(values == 0).sum()} of {values.numel()} are 0")

# Reward variety: the share of a rollout's tokens that are distinct.
rewards = torch.tensor([len(set(row)) / LENGTH for row in sampler.generated])
advantages = (rewards - rewards.mean())[:, None]
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
before = (ratios(logits, kept) * advantages).mean()
(-before).backward()
optimizer.step()
with torch.no_grad():
    after = (ratios(trainers_logits(), kept) * advantages).mean()
print(f"objective: {before:.5f} before the step, {after:.5f} after")
