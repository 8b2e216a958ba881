"""The code that runs on the device. docs/architecture.md says how the kernels divide the work.

A program's threads may each hold a copy of a value, and they run in no fixed order. So memory that
one statement writes and another reads or writes always has a `tl.debug_barrier()` between the two.
The tests check that, and every address, under the interpreter.

Every `noinline` function starts with a barrier too. Reductions pass through shared memory, and
Triton does not always order a function's first use of it after its caller's last.
"""
