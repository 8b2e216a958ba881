"""The project's folders, the recorded cases and the manual's pages."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/**/*.md")) - set(ROOT.glob("docs/api/*")))]


def page_with(words):
    """The text of a page that holds the words, so that tests do not depend on pages' names."""
    return next(text for page in PAGES if words in (text := page.read_text()))


def read_cases(name):
    lines = (CASES / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]
