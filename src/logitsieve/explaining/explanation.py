"""The result of `explain`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitsieve.chain import Chain, Floats
from logitsieve.core.tokenizer import TokenLabels, TokenTexts
from logitsieve.explaining import tables
from logitsieve.explaining.distribution import Distribution
from logitsieve.explaining.reports import StageReport, TokenReport
from logitsieve.plan import PlannedStage, plan_for
from logitsieve.stages.parameters import Count
from logitsieve.support.pickling import LEFT_OUT, Plain, Versioned

KEPT, NEVER_THERE = -1, -2
JSON_FORMAT = 1
SHOWN = 10
_LOOKS_LIKE_PROBABILITIES = (
    "these logits are all in [0, 1] and sum to 1, like probabilities. "
    "If they are probabilities, pass their logarithm."
)


class Explanation(Versioned):
    """One draw, stage by stage, as `explain` returns it.

    Print it, show it in a notebook, or call `to_dict`. To repeat the draw, pass its `chain`,
    `seed`, `step` and `lane` to `sample`, with the other arguments as they were.

    Attributes:
        token: The id of the token drawn.
        stages: A `StageReport` for the mask, if there is one, and for each stage that ran. A
            `Between` is followed by the stages of the side that it chose, which its `note` names.
        chain: The chain that ran.
        seed: The seed that was used, even if none was given.
        step: The position in the seed's random stream.
        lane: Which of the seed's independent random streams was used.
    """

    def __init__(
        self,
        chain: Chain,
        token: int,
        stream: tuple[int, int, int],
        stages: Iterable[StageReport],
        model: Distribution,
        final: Distribution,
        removed_at: NDArray[np.int16],
        text_of: TokenLabels,
        planned: Iterable[PlannedStage | None],
    ) -> None:
        self.chain, self.token, self.stages = chain, token, tuple(stages)
        self.seed, self.step, self.lane = stream
        self._model, self._final = model, final
        self._removed_at, self._text_of, self._planned = removed_at, text_of, tuple(planned)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Sentences on likely mistakes, such as passing probabilities in place of logits."""
        x = self._model.logits[self._model.ids]
        # The tolerance allows for 16-bit rounding.
        is_suspect = len(x) > 1 and 0 <= x.min() <= x.max() <= 1 and abs(x.sum() - 1) < 0.01
        return (_LOOKS_LIKE_PROBABILITIES,) if is_suspect else ()

    def about(self, token: int) -> TokenReport:
        """Report a token's probability before and after the chain, and the stage that removed it.

        Args:
            token: The id of any token in the vocabulary.
        """
        token = Count(0, len(self._removed_at) - 1).check("token", token)
        stage, logits = int(self._removed_at[token]), self._model.logits
        ahead = np.count_nonzero(logits[:token] >= logits[token])
        ahead += np.count_nonzero(logits[token:] > logits[token])
        outside = {KEPT: None, NEVER_THERE: "logits"}
        return TokenReport(
            id=token,
            text=self._text_of(token),
            rank=int(ahead) + 1,
            before=self._model.probability(token),
            after=self._final.probability(token),
            removed_by=outside[stage] if stage in outside else self.stages[stage].stage,
            removed_at=None if stage in outside else stage,
        )

    def tokens(self, top: int = SHOWN, include: Iterable[int] = ()) -> list[TokenReport]:
        """Report on the tokens that matter most, in the order that the model ranks them.

        Args:
            top: How many of the likeliest tokens to list, both before the chain and after it.
            include: The ids of other tokens to list. The token drawn is always listed.
        """
        top = Count(0).check("top", top)
        ids = {*self._model.likeliest(top), *self._final.likeliest(top), self.token, *include}
        return sorted(map(self.about, ids), key=lambda report: report.rank)

    def to_dict(self, top: int = SHOWN, include: Iterable[int] = ()) -> dict[str, Any]:
        """Return the explanation as plain data that `json.dumps` can write.

        Args:
            top: How many of the likeliest tokens to list, both before the chain and after it.
            include: The ids of other tokens to list. The token drawn is always listed.
        """
        return {
            "format": JSON_FORMAT,
            "chain": str(self.chain),
            "seed": self.seed,
            "step": self.step,
            "lane": self.lane,
            "token": self.token,
            "text": self._text_of(self.token),
            "model": {"kept": len(self._model.ids), "entropy": self._model.entropy},
            "stages": [dataclasses.asdict(report) for report in self.stages],
            "tokens": [dataclasses.asdict(report) for report in self.tokens(top, include)],
            "warnings": list(self.warnings),
        }

    def __str__(self) -> str:
        return tables.as_text(self.to_dict())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return tables.as_html(self.to_dict())

    def _to_plain(self) -> Plain:
        return {
            "stages": tuple(map(vars, self.stages)),
            "_model": self._model.logits,
            "_final": self._final.logits,
            "_text_of": self._text_of.tokenizer,
            "_planned": LEFT_OUT,
        }

    def _from_plain(self, version: int) -> None:
        plain = vars(self)
        if version == 1:  # It held a method of the tokenizer's wrapper, or of a mapping.
            owner = plain["_text_of"].__self__
            self._text_of = TokenLabels(owner.tokenizer if isinstance(owner, TokenTexts) else owner)
            return
        self.stages = tuple(StageReport(**fields) for fields in plain["stages"])
        self._model, self._final = Distribution(plain["_model"]), Distribution(plain["_final"])
        self._text_of = TokenLabels(plain["_text_of"])


def stages_that_ran(explanation: Explanation) -> tuple[PlannedStage | None, ...]:
    """One for each of its `stages`, with None for the mask. A pickle does not keep them."""
    return explanation._planned


def rename_stages(explanation: Explanation, names: Sequence[str], mask: str = "mask") -> None:
    """Call the stages as they were written, with words for ids. `names` are by position."""
    if len(names) == len(plan_for(explanation.chain).all_stages):  # Settings can lose a stage.
        explanation.stages = tuple(
            dataclasses.replace(report, stage=names[planned.position] if planned else mask)
            for report, planned in zip(explanation.stages, explanation._planned, strict=True)
        )


def whole_row(explanation: Explanation) -> tuple[Floats, NDArray[np.int16]]:
    """For each token that the model allows: its probability, and where it is removed or `KEPT`."""
    model = explanation._model
    return model.probs, explanation._removed_at[model.ids]
