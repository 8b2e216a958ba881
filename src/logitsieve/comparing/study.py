"""Continuing the same prompts with each chain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from logitsieve.chain import Chain
from logitsieve.comparing.corpus import Passage
from logitsieve.comparing.measures import Text, score
from logitsieve.generation.model import LoadedModel
from logitsieve.sampler import Sampler
from logitsieve.sampling import logprobs

JSON_FORMAT = 1


@dataclass
class TextSource:
    """A chain, or with none, the people who wrote the passages."""

    name: str
    chain: Chain | None
    texts: list[Text] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        values, intervals = score(self.texts)
        named = {} if self.chain is None else {"chain": self.name}
        return named | values | {"prompts": len(self.texts), "intervals": intervals}


@dataclass
class Study:
    model: LoadedModel
    passages: list[Passage]
    text_sources: list[TextSource]
    """The people first."""
    seed: int

    def run(self, batch: int, on_step: Callable[[TextSource, int], None]) -> None:
        """Each batch is kept as it ends, so an interruption loses only the one under way."""
        for text_source in self.text_sources:
            for first in range(0, len(self.passages), batch):
                text_source.texts += self._write(
                    text_source, self.passages[first : first + batch], first, on_step
                )

    def _write(
        self,
        text_source: TextSource,
        passages: Sequence[Passage],
        first: int,
        on_step: Callable[[TextSource, int], None],
    ) -> list[Text]:
        unread = [passage.prompt for passage in passages]
        human = np.array([passage.continuation for passage in passages])
        rows, length = human.shape
        # A prompt's lane is its position, so that the size of a batch does not change its noise.
        lanes = range(first, first + rows)
        sampler = Sampler(text_source.chain or "", seed=self.seed, lane=list(lanes), prompt=unread)
        texts: list[list[int]] = [[] for _ in passages]
        totals, is_open, cache = np.zeros(rows), np.ones(rows, bool), None
        for step in range(length):
            logits, cache = self.model.next_batch(unread, cache)
            if text_source.chain is None:
                tokens = human[:, step].tolist()
                found = logprobs(logits, "")[range(rows), tokens].tolist()
            else:
                result = sampler.draw(logits)
                tokens, found = result.token.tolist(), result.raw_logprob.tolist()
                is_open &= [token not in self.model.end_tokens for token in tokens]
            for row in np.flatnonzero(is_open):
                texts[row].append(tokens[row])
                totals[row] += found[row]
            on_step(text_source, rows if is_open.any() else rows * (length - step))
            if not is_open.any():
                break
            # Without a cache, the model must read it all again.
            unread = [[*row * (cache is None), t] for row, t in zip(unread, tokens, strict=True)]
        return [Text(tokens, total) for tokens, total in zip(texts, totals.tolist(), strict=True)]

    def results(self, **about: Any) -> dict[str, Any]:
        """What has been written so far. The people's texts must have begun."""
        human, *chains = self.text_sources
        return {
            "format": JSON_FORMAT,
            **about,
            "seed": self.seed,
            "prompts": len(self.passages),
            "max_tokens": len(self.passages[0].continuation),
            "complete": all(
                len(text_source.texts) == len(self.passages) for text_source in self.text_sources
            ),
            "chains": [text_source.summary() for text_source in chains if text_source.texts],
            "not_begun": [text_source.name for text_source in chains if not text_source.texts],
            "human": human.summary(),
        }
