"""MkDocs hooks, which let the same pages read well in the repository and on the site."""

import ast
import re
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from logitsieve.stages.base import STAGES, family_of

EXAMPLES = Path(__file__).parents[1] / "examples"
EVERY_STAGE = "<!-- every stage -->"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, "examples.md", content=_examples_page()))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](examples.md#\1py)", markdown)
    markdown = re.sub(r"(?m)^\|.*", lambda row: _with_plain_pipes(row[0]), markdown)
    return markdown.replace(EVERY_STAGE, _stage_sections())


def _with_plain_pipes(row: str) -> str:
    """GitHub needs a pipe escaped even in a table's code, where MkDocs would show the backslash."""
    return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row)


def _examples_page() -> str:
    parts = ["# Examples", "These programs are in the repository's `examples/` folder."]
    for path in sorted(EXAMPLES.glob("*.py")):
        source = path.read_text()
        summary = ast.get_docstring(ast.parse(source)) or ""
        parts += [f"## `{path.name}`", summary, f"```python\n{source}```"]
    return "\n\n".join(parts)


def _stage_sections() -> str:
    sections: dict[str, list[str]] = {}
    for name, stage in sorted(STAGES.items()):
        about = sys.modules[stage._home].__doc__ or ""
        section = sections.setdefault(f"## {family_of(stage).capitalize()} stages", [about])
        section.append(f"::: logitsieve.{name}\n    options: {{heading_level: 3, members: false}}")
    return "\n\n".join(part for title in sorted(sections) for part in (title, *sections[title]))
