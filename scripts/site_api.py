"""A Griffe extension, which corrects what the API reference would learn from the source alone."""

import inspect
import re
import sys
from types import ModuleType
from typing import Any

import griffe

import logitsieve as ls
from logitsieve.stages.base import STAGES


class PublicSignatures(griffe.Extension):
    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        """Most types are `Any` or a private alias, so the docstrings describe them instead."""
        func.returns = None
        if func.docstring:  # With no type, a section of its own would start with a stray dash.
            func.docstring.value = func.docstring.value.replace("Returns:\n   ", "**Returns:**")
        for parameter in func.parameters:
            parameter.annotation = None
            if isinstance(parameter.default, griffe.ExprName):  # Show a constant's value.
                module, _dot, name = parameter.default.canonical_path.rpartition(".")
                if module in sys.modules:
                    parameter.default = repr(getattr(sys.modules[module], name))

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        # The source alone misses a new family's stages, and takes `audit` for its module.
        for name in ls.__all__:
            if not inspect.ismodule(value := getattr(ls, name)):
                target = pkg.modules_collection[f"{defining_module(value).__name__}.{name}"]
                pkg.set_member(name, griffe.Alias(name, target))
        for name, stage in STAGES.items():  # Only running `@builtin` gives a stage its signature.
            given = inspect.signature(stage.__init__).parameters.values()
            init = griffe.Function(
                "__init__", parameters=griffe.Parameters(*map(_parameter, given))
            )
            pkg[name].final_target.set_member("__init__", init)


def defining_module(value: Any) -> ModuleType:
    """A public class gives `logitsieve` as its module, so this looks for its definition."""
    start = re.compile(rf"^(class|def) {value.__name__}\b", re.MULTILINE)
    ours = (module for name, module in [*sys.modules.items()] if name.startswith("logitsieve."))
    holders = (module for module in ours if vars(module).get(value.__name__) is value)
    return next(module for module in holders if start.search(inspect.getsource(module)))


def _parameter(given: inspect.Parameter) -> griffe.Parameter:
    return griffe.Parameter(
        given.name,
        kind=griffe.ParameterKind[given.kind.name.lower()],
        default=None if given.default is given.empty else repr(given.default),
    )
