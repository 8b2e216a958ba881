"""Compiles the kernel to object code that needs nothing of Numba's to run."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from logitsieve.backends.cpu.jit.functions import UnloadedLibrary, translate
from logitsieve.backends.cpu.jit.linking import C_FUNCTIONS, ENTRY
from logitsieve.backends.cpu.kernels.entry import entry_for


def object_code(precision: np.dtype[Any]) -> bytes:
    with global_compiler_lock:
        context = cpu_target.target_context
        context.refresh()
        body = translate(entry_for(precision), (types.int64,) * 3)
        library = UnloadedLibrary(context.codegen(), ENTRY)
        library.add_ir_module(_c_wrapper(context, body))
        library.add_linking_library(body.library)
        library.finalize()

        module = library._final_module
        needed = {f.name for f in module.functions if f.is_declaration and f.name[:5] != "llvm."}
        if strangers := needed - set(C_FUNCTIONS):
            raise RuntimeError(f"the kernel would call {', '.join(sorted(strangers))}")
        return bytes(context.codegen()._tm.emit_object(module))


def _c_wrapper(context: Any, body: Any) -> ir.Module:
    """Numba's own wrappers call its runtime to report exceptions, and kernels raise none."""
    module, int64 = context.create_module(ENTRY), ir.IntType(64)
    function = ir.Function(module, ir.FunctionType(int64, [int64] * 3), ENTRY)
    builder = ir.IRBuilder(function.append_basic_block())
    _, result = context.call_internal_no_propagate(
        builder, body.fndesc, body.signature, function.args
    )
    builder.ret(result)
    return module
