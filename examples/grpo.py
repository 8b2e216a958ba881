"""GRPO with any chain: TRL's trainer teaches a tiny random model to count upwards.

TRL's `rollout_func` has no way to return kept sets, so this replaces two of the trainer's private
methods instead. It is written for TRL 1.20.
"""

import itertools
import tempfile
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

import logitsieve as ls
from logitsieve.adapters.transformers import rollout

CHAIN = "RepetitionPenalty(1.2) | Temperature(0.9) | TopP(0.9)"
NUMBERS = 16


class ChainTrainer(GRPOTrainer):
    """Draws with `chain`, and trains the distribution that the chain drew from."""

    def __init__(self, *args: Any, chain: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.chain, self.rollouts = chain, 0
        self.heads = {one: ls.Head.from_model(one) for one in (self.model, self.ref_model) if one}
        self.ratios: list[torch.Tensor] = []
        """For each batch, the trainer's probability of each token over the rollout's."""

    def _generate_single_turn(self, prompt_ids: list, *_: Any, **__: Any) -> tuple:
        inputs = self.processing_class.pad(
            {"input_ids": prompt_ids}, padding_side="left", return_tensors="pt"
        ).to(self.model.device)
        self.rollouts += 1
        seed = hash((self.args.seed, self.accelerator.process_index, self.rollouts)) % 2**64
        was_training = self.model.training
        done = rollout(
            self.model.eval(), self.chain, seed=seed, **inputs,
            max_new_tokens=self.max_completion_length,
        )  # fmt: skip
        self.model.train(was_training)

        # TRL takes lists with no padding, and has no way to say that every token was kept.
        lengths, everything = (done.tokens >= 0).sum(1), range(len(self.heads[self.model].weight))
        kept = [[everything if ids is None else ids for ids in text] for text in done.kept]
        return tuple(
            [text[:length] for text, length in zip(texts, lengths, strict=True)]
            for texts in (done.tokens.tolist(), done.logprobs.tolist(), kept)
        )

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Any, attention_mask: Any, length: int, **given: Any
    ) -> tuple:
        output = model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=(attention_mask.cumsum(1) - 1).clamp(min=0),
            output_hidden_states=True,
            logits_to_keep=1,  # The fewest that it will make.
            use_cache=False,
        )
        ids = input_ids.masked_fill(attention_mask == 0, -1)
        self.scored = ls.score(
            output.hidden_states[-1][:, -length - 1 : -1],
            ids[:, -length:],
            self.chain,
            head=self.heads[self.accelerator.unwrap_model(model)],
            kept=given["sampling_mask"],
            prompt=ids[:, :-length],
            raw=False,
        )
        return self.scored.logprob, self.scored.entropy, None

    def compute_loss(self, model: Any, inputs: dict, *args: Any, **kwargs: Any) -> Any:
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        gaps = self.scored.logprob.detach() - inputs["sampling_per_token_logps"]
        self.ratios.append(gaps[inputs["completion_mask"] == 1].exp())
        return loss


def counting(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """How many numbers in each completion are one more than the number before."""
    texts = (f"{a.split()[-1]} {b}".split() for a, b in zip(prompts, completions, strict=True))
    pairs = (itertools.pairwise(map(int, text)) for text in texts)
    return [float(sum(b == (a + 1) % NUMBERS for a, b in own)) for own in pairs]


def train(chain: Any, steps: int = 60, **options: Any) -> ChainTrainer:
    words = Tokenizer(models.WordLevel({str(n): n for n in range(NUMBERS)} | {"<end>": NUMBERS}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>"
    )
    config = LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=2, bos_token_id=None, eos_token_id=NUMBERS, pad_token_id=NUMBERS,
    )  # fmt: skip
    torch.manual_seed(0)
    prompts = [" ".join(map(str, range(max(n - 2, 0), n + 1))) for n in range(NUMBERS)]
    with tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(config).save_pretrained(folder)
        arguments = GRPOConfig(
            folder, max_steps=steps, learning_rate=1e-2, per_device_train_batch_size=64,
            num_generations=8, max_completion_length=6, bf16=False, activation_checkpointing=False,
            logging_steps=10, save_strategy="no", report_to="none", disable_tqdm=True,
            dataloader_pin_memory=False, **options,
        )  # fmt: skip
        dataset = Dataset.from_dict({"prompt": prompts})
        trainer = ChainTrainer(
            folder, counting, arguments, dataset, processing_class=tokenizer, chain=chain
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer


if __name__ == "__main__":
    trainer = train(CHAIN)
    first = trainer.ratios[0]
    print(f"Before the first update, the ratios are from {first.min():.5f} to {first.max():.5f}.")
    for entry in trainer.state.log_history[:-1]:
        print("step {step}: reward {reward:.2f} of 6, entropy {entropy:.2f}".format(**entry))
