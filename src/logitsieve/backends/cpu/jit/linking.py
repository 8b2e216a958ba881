"""Turns object code into a function of this process, with llvmlite alone."""

import ctypes
from typing import Any

ENTRY = "logitsieve_run_rows"
C_FUNCTIONS = ("exp", "expm1", "log", "log1p", "log2", "pow", "sqrt")
"""What the kernel may call. LLVM ends the process if it cannot find a function."""


def link(code: bytes) -> Any:
    """The kernel. It releases the GIL, and its three arguments must each be a `c_int64`."""
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    if missing := [name for name in C_FUNCTIONS if not llvm.address_of_symbol(name)]:
        raise RuntimeError(f"this process has no C function {missing[0]}")
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    if not (address := engine.get_function_address(ENTRY)):
        raise RuntimeError("LLVM could not link the kernel")
    engine.detach()  # It owns the code, which must outlast every thread that could be running it.
    return ctypes.CFUNCTYPE(ctypes.c_int64)(address)  # Declaring the arguments would slow a call.
