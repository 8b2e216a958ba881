"""`logitsieve stages`."""

import inspect
import itertools
import textwrap

from logitsieve.chain import Stage
from logitsieve.cli import options
from logitsieve.stages.base import STAGES, Builtin, family_of, summary_of
from logitsieve.support.terminal import inert


def stages(plugins: options.Plugins = None) -> None:
    """List every stage with its parameters."""
    groups = itertools.groupby(sorted(STAGES.values(), key=family_of), family_of)
    families = {name: list(classes) for name, classes in groups}
    for name, classes in (families | {"plugins": options.load_plugins(plugins)}).items():
        if classes:
            print(inert("\n\n".join([name.upper(), *map(_describe, classes)])), end="\n\n")


def _describe(cls: type[Stage]) -> str:
    signature = inspect.signature(cls)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    lines = [f"{cls.__name__}{inspect.Signature(bare)}", *textwrap.wrap(summary_of(cls), 96)]
    for name, domain in cls.domains().items() if issubclass(cls, Builtin) else ():
        usual = getattr(domain, "usual", None)
        lines.append(
            f"  {name}: {domain}{'' if usual is None else f'; often {usual!r}'.removesuffix('.0')}"
        )
    return textwrap.indent("\n  ".join(lines), "  ")
