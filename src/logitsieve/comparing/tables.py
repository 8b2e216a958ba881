"""A study's results as a table."""

from typing import Any, NamedTuple

from logitsieve.support.terminal import visible

HUMAN, EMPTY_CHAIN = "Human text", "Plain sampling"
_LONGEST_NAME = 24  # A longer one gets a line of its own, or the table would not fit a terminal.


class Column(NamedTuple):
    key: str
    title: str
    form: str
    meaning: str

    def applies_to(self, result: dict[str, Any]) -> bool:
        return self.key == "length" or bool(result["length"])

    def cells(self, result: dict[str, Any]) -> tuple[str, str]:
        """The value and its interval."""
        if not self.applies_to(result):
            return "-", "no text"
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
    named += [(result["chain"] or EMPTY_CHAIN, result) for result in results["chains"]]
    wanted = results["prompts"]
    return [
        (
            name if one["prompts"] == wanted else f"{name} [{one['prompts']} of {wanted} prompts]",
            one,
        )
        for name, one in named
    ]


def not_begun(results: dict[str, Any]) -> list[str]:
    return [f"Not begun: {name or EMPTY_CHAIN}" for name in results["not_begun"]]


def as_text(results: dict[str, Any]) -> str:
    lines = [["", *(column.title for column in COLUMNS)]]
    for name, result in named_results(results):
        values, intervals = zip(*(column.cells(result) for column in COLUMNS), strict=True)
        lines += [[visible(name), *values], ["", *(f"({interval})" for interval in intervals)]]
    _, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    first = max(len(name) for name, *_ in lines if len(name) <= _LONGEST_NAME)
    table = []
    for name, *cells in lines:
        start = name.ljust(first) if len(name) <= first else f"{name}\n{'':{first}}"
        table.append("  ".join([start, *map(str.rjust, cells, widths)]))
    notes = ["In brackets: 95% bootstrap intervals over the prompts.", *not_begun(results)]
    return "\n".join([*table, "", *map(visible, notes)])
