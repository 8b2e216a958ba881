"""A study's results as a table."""

from typing import Any, NamedTuple

from logitsieve.terminal import visible

HUMAN = "Human text"


class Column(NamedTuple):
    key: str
    title: str
    form: str
    meaning: str

    def cells(self, result: dict[str, Any]) -> tuple[str, str]:
        """The value and its interval."""
        value, low, high = map(self.number, [result[self.key], *result["intervals"][self.key]])
        return value, f"{low.rstrip('%')}-{high.rstrip('%')}"

    def number(self, value: float) -> str:
        return f"{value:.2g}" if value >= 1e6 else self.form.format(value)


COLUMNS = [
    Column("perplexity", "Perplexity", "{:.2f}", "under the model, before any stage"),
    Column("rep", "REP", "{:.1%}", "tokens that occur among the previous 16, 32 or 128"),
    Column("distinct", "Distinct", "{:.1%}", "distinct n-grams in a text, for n from 1 to 4"),
    Column("zipf", "Zipf", "{:.2f}", "how fast counts fall with rank"),
    Column("loops", "Loops", "{:.0%}", "texts that end with one phrase three times over"),
    Column("length", "Length", "{:.0f}", "tokens in a text, which an end token cuts short"),
]


def named_results(results: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """The people's and then each chain's, named with their count if they were cut short."""
    named = [(HUMAN, results["human"])]
    named += [(result["chain"] or "(empty chain)", result) for result in results["chains"]]
    wanted = results["prompts"]
    return [
        (
            name if one["prompts"] == wanted else f"{name} [{one['prompts']} of {wanted} prompts]",
            one,
        )
        for name, one in named
    ]


def as_text(results: dict[str, Any]) -> str:
    lines = [["", *(column.title for column in COLUMNS)]]
    for name, result in named_results(results):
        values, intervals = zip(*(column.cells(result) for column in COLUMNS), strict=True)
        lines += [[visible(name), *values], ["", *(f"({interval})" for interval in intervals)]]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    table = [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines
    ]
    return "\n".join([*table, "", "In brackets: 95% bootstrap intervals over the prompts."])
