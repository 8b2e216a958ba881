"""Speculative decoding that keeps a seed's text: distilgpt2 drafts, and GPT-2 verifies."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitsieve as ls

NAME, DRAFTER, DRAFTS, LENGTH = "openai-community/gpt2", "distilbert/distilgpt2", 4, 60
model, drafter = map(AutoModelForCausalLM.from_pretrained, (NAME, DRAFTER))
tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer.encode("The lighthouse keeper wrote that")
chain = ls.parse("Temperature(0.8) | TopP(0.95)")


@torch.inference_mode()
def last_logits(network: torch.nn.Module, generated: list[int], rows: int = 1) -> torch.Tensor:
    """To stay short, this reads the whole text each time. A real loop would keep a cache."""
    return network(torch.tensor([prompt + generated]), logits_to_keep=rows).logits[0]


sampler, accepted, checked, passes = ls.Sampler(chain, seed=7, prompt=prompt), 0, 0, 0
while sampler.step < LENGTH:
    guesser = sampler.copy()  # The same seed and step, so the drafts share the model's noise.
    count = min(DRAFTS, LENGTH - sampler.step - 1)
    drafts = [int(guesser(last_logits(drafter, guesser.generated)[0])) for _ in range(count)]
    tokens = sampler.verify(last_logits(model, guesser.generated, count + 1), drafts)
    accepted, checked = accepted + len(tokens) - 1, checked + min(len(tokens), count)
    passes += 1

alone = ls.Sampler(chain, seed=7, prompt=prompt)
while alone.step < LENGTH:
    alone(last_logits(model, alone.generated)[0])

print(repr(tokenizer.decode(sampler.generated)))
print(f"{accepted} of the {checked} drafts that were reached were accepted")
print(f"{LENGTH} tokens took {passes} passes of the larger model")
print("the same text as without a draft:", sampler.generated == alone.generated)
