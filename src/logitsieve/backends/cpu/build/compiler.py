"""Writes an object file for each level. Numba's slow front end runs once for all of them."""

from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from logitsieve.backends.cpu.build.functions import linked_functions, translate
from logitsieve.backends.cpu.build.vectors import block_functions
from logitsieve.backends.cpu.kernels.entry import entry_for
from logitsieve.backends.cpu.targets import TARGETS, Level

_ENTRY = "entry"
_LIBM = {"exp", "expm1", "log", "log1p", "log2", "pow", "sqrt"}


def scalar_code(precision: str) -> Any:
    """LLVM code for any processor. It only declares the functions that work on whole blocks."""
    with global_compiler_lock:
        context = cpu_target.target_context
        context.refresh()
        body = translate(entry_for(np.dtype(precision)), (types.int64,) * 3)
        return linked_functions(_c_wrapper(context, body))


def _c_wrapper(context: Any, body: Any) -> ir.Module:
    """Numba's own wrappers call its runtime to report exceptions, and kernels raise none."""
    module, int64 = context.create_module(_ENTRY), ir.IntType(64)
    function = ir.Function(module, ir.FunctionType(int64, [int64] * 3), _ENTRY)
    builder = ir.IRBuilder(function.append_basic_block())
    _, result = context.call_internal_no_propagate(
        builder, body.fndesc, body.signature, function.args
    )
    builder.ret(result)
    return module


def object_code(scalar: Any, triple: str, level: Level) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        level.cpu, level.features, opt=3, reloc="pic", codemodel="small"
    )
    module, blocks = scalar.clone(), llvm.parse_assembly(str(block_functions(level)))
    for part in (module, blocks):
        part.triple, part.data_layout = triple, str(machine.target_data)
    module.link_in(blocks)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != _ENTRY:
            value.linkage = "internal"
    entry = module.get_function(_ENTRY)
    entry.name = level.entry
    if "windows" in triple:
        entry.storage_class = "dllexport"
    module.verify()

    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    called = {one.name for one in module.functions if one.is_declaration}
    # A shared library links with names missing, and would fail only when it is loaded.
    if unknown := {name for name in called if not name.startswith("llvm.")} - _LIBM:
        raise RuntimeError(f"the kernel would call {', '.join(sorted(unknown))}")
    return bytes(machine.emit_object(module))


def write_objects(precision: str, platform: str) -> None:
    code, target = scalar_code(precision), TARGETS[platform]
    for level in target.levels:
        Path(f"{level.name}.o").write_bytes(object_code(code, target.triple, level))
