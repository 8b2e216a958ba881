"""The `kernel` decorator: functions that are compiled together with the one that calls them.

`numba.njit` optimises and assembles every function along with all that it calls, so a call tree
pays again at each level. That took the first compile past 30 seconds. Here a function is only
typed and translated, and LLVM does its work once, on the entry point.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import binding as llvm
from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_F = TypeVar("_F", bound=Callable[..., Any])


_modules: list[Any] = []
_numbas_own: list[Any] = []
"""The libraries of Numba's helpers, such as `min`, that the kernels call."""


class _Collector(JITCodeLibrary):
    """Keeps a function's code as it is, for `linked_functions`."""

    def add_ir_module(self, module: Any) -> None:
        _modules.append(module)

    def add_linking_library(self, library: Any) -> None:
        if not isinstance(library, _Collector) and library not in _numbas_own:
            _numbas_own.append(library)

    def finalize(self) -> None:
        self._finalized = True


def linked_functions(entry: Any) -> Any:
    """One module with `entry` and every function that has been translated."""
    whole = llvm.parse_assembly(str(entry))
    for module in _modules:
        whole.link_in(llvm.parse_assembly(str(module)))
    for library in _numbas_own:
        whole.link_in(library._get_module_for_linking(), preserve=True)
    return whole


def translate(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """Numba's result for a function, which has its signature and its symbol."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    # Kernels allocate nothing and hold only pointers, so they need no reference counting (NRT).
    flags.nrt, flags.error_model = False, "numpy"
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _Collector(target.codegen(), function.__name__)
    return compiler.compile_internal(
        typing, target, library, function, argument_types, None, flags, {}
    )


def native(function: Callable[..., Any], typer: Callable[..., Any]) -> Callable[..., Any]:
    """An intrinsic with `function`'s name and parameters, which `typer` types and builds."""
    context = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    signature = inspect.Signature([context, *(context.replace(name=name) for name in names)])
    vars(typer)["__signature__"], typer.__name__ = signature, function.__name__
    return cast(Callable[..., Any], intrinsic(typer))


def kernel(function: _F, attributes: tuple[str, ...] = ()) -> _F:
    """Make a function callable from compiled code, and only from there."""
    translated = functools.cache(functools.partial(translate, function))

    def typer(_: Any, *given: Any) -> Any:
        # Every integer becomes an int64, or each mix of widths would be compiled apart.
        kinds = (types.int64 if isinstance(kind, types.Integer) else kind for kind in given)
        result = translated(tuple(map(types.unliteral, kinds)))

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            callee = context.declare_function(builder.module, result.fndesc)
            _, value = context.call_conv.call_function(  # Kernels raise nothing.
                builder, callee, signature.return_type, signature.args, args, attributes
            )
            return value

        return result.signature, build

    return cast(_F, native(function, typer))


def never_inlined(function: _F) -> _F:
    """`kernel`, for a function whose copies would slow the compile and swell its callers' loops."""
    return kernel(function, ("noinline",))
