"""A study as one page, with plots and sample texts, that needs no other file."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from logitsieve.comparing.study import Study
from logitsieve.comparing.tables import COLUMNS, Column, named_results, not_begun
from logitsieve.support.extras import require

jinja2 = require("jinja2", "eval")

_SAMPLES = 5


class PlotPoint(NamedTuple):
    """A value and its interval, as percentages of a plot's width."""

    name: str
    label: str
    at: float
    low: float
    high: float


def _marks(column: Column, named: list[tuple[str, dict[str, Any]]]) -> list[PlotPoint]:
    named = [(name, one) for name, one in named if column.applies_to(one)]
    scale = math.log if column.key == "perplexity" else float
    points = [[*map(scale, [one[column.key], *one["intervals"][column.key]])] for _, one in named]
    least, most = min(map(min, points)), max(map(max, points))
    return [
        PlotPoint(
            name, column.cells(one)[0], *(100 * (x - least) / (most - least or 1) for x in three)
        )
        for (name, one), three in zip(named, points, strict=True)
    ]


def as_html(study: Study, results: dict[str, Any]) -> str:
    named, decode = named_results(results), study.model.tokenizer.decode
    text_sources = [text_source for text_source in study.text_sources if text_source.texts]
    samples = [
        (
            decode(passage.prompt).replace("\n", "↵"),
            [
                (name, decode(text_source.texts[index].tokens).replace("\n", "↵\n"))
                for (name, _), text_source in zip(named, text_sources, strict=True)
                if index < len(text_source.texts)
            ],
        )
        for index, passage in enumerate(study.passages[: min(_SAMPLES, len(text_sources[0].texts))])
    ]
    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page: str = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        results=results,
        named=named,
        not_begun=not_begun(results),
        columns=COLUMNS,
        plots=[(column, _marks(column, named)) for column in COLUMNS],
        samples=samples,
    )
    return page
