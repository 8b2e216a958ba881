"""The `kernel` decorator: functions that are compiled together with the one that calls them.

`numba.njit` optimises and assembles every function along with all that it calls, so a call tree
pays again at each level. That took the first compile past 30 seconds. Here a function is only
typed and translated, and LLVM does its work once, on the entry point.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_F = TypeVar("_F", bound=Callable[..., Any])


class UnloadedLibrary(JITCodeLibrary):
    def _finalize_final_module(self) -> None:
        self._finalized = True


class _LinkOnlyLibrary(UnloadedLibrary):
    def _optimize_final_module(self) -> None:
        pass


def translate(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """Numba's result for a function: its signature, and a library of LLVM code to link with."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    # Kernels allocate nothing and hold only pointers, so they need no reference counting (NRT).
    flags.nrt, flags.error_model = False, "numpy"
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _LinkOnlyLibrary(target.codegen(), function.__name__)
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
            context.add_linking_libs([result.library])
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
