"""Watches the kernels' memory under Triton's interpreter, which would hide what a GPU would not.

The interpreter runs a program as one thread, so a missing barrier changes nothing there. This
fails any access outside the launch's tensors, any two accesses to one element (not both reads or
both atomic) with no barrier between them, and any such two from different programs.
It also fails a kind of load that the interpreter gets right and Triton's compiler does not.
"""

import numpy as np
import torch
from triton.runtime import interpreter

READ, WRITE, ATOMIC = range(3)
NAMES = ("read", "write", "atomic")
CONFLICTS = {READ: (WRITE, ATOMIC), WRITE: (READ, WRITE, ATOMIC), ATOMIC: (READ, WRITE)}
SHADOWED = 2**22  # Larger tensors are logits, and only their bounds are checked.


class Watcher:
    def __init__(self):
        self.spans, self.clock, self.program_start = [], 1, 1

    def start_launch(self, arguments):
        self.spans = []
        for tensor in _tensors(arguments):
            last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            start, size = tensor.data_ptr(), tensor.itemsize
            times = np.zeros((3, last + 1), np.int32) if last < SHADOWED else None
            self.spans.append((start, start + (last + 1) * size, size, times))

    def start_program(self):
        self.barrier()
        self.program_start = self.clock

    def barrier(self):
        self.clock += 1

    def access(self, kind, pointers, mask):
        assert mask.data.dtype == bool, "later interpreters refuse this mask: see numbers.truth"
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape) != 0]
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        span = next((span for span in self.spans if span[0] <= low and high < span[1]), None)
        assert span, f"a {NAMES[kind]} outside every tensor"
        start, _, size, times = span
        if times is None:
            assert kind == READ
            return
        indices = (addresses - np.uint64(start)).astype(np.int64) // size
        for other in CONFLICTS[kind]:
            last = times[other, indices]
            problem = f"a {NAMES[kind]} after a {NAMES[other]}"
            assert last.max() < self.clock, f"{problem} with no barrier"
            assert not ((last > 0) & (last < self.program_start)).any(), f"{problem} of another row"
        times[kind, indices] = self.clock


def _tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)


def _poison(scratch):
    for tensor in scratch:
        tensor.fill_(np.nan if tensor.is_floating_point() else 0x5A5A5A5A)


def install(patch):
    """`patch` is a `pytest.MonkeyPatch`."""
    watcher, builder = Watcher(), interpreter.InterpreterBuilder

    def before(owner, name, hook):
        original = getattr(owner, name)

        def watched(self, *arguments, **options):
            hook(self, *arguments)
            return original(self, *arguments, **options)

        patch.setattr(owner, name, watched)

    def start_launch(executor, *arguments):
        if executor.fn.__name__ == "summarise":
            _poison(arguments[executor.arg_names.index("scratch")])
        watcher.start_launch(arguments)

    def load(_, pointers, mask, fill, *__):
        watcher.access(READ, pointers, mask)
        if fill is not None and fill.data.dtype.kind == "i" and fill.data.itemsize < 4:
            assert fill.data.min() >= 0, (
                "compiled, this fill's sign would spill into its neighbours"
            )

    before(interpreter.GridExecutor, "__call__", start_launch)
    before(builder, "set_grid_idx", lambda *_: watcher.start_program())
    before(builder, "create_barrier", lambda *_: watcher.barrier())
    before(builder, "create_masked_load", load)
    before(builder, "create_masked_store", lambda *a: watcher.access(WRITE, a[1], a[3]))
    before(builder, "create_atomic_rmw", lambda *a: watcher.access(ATOMIC, a[2], a[4]))
    return watcher


def hurry(patch):
    """Spare the interpreter two chores that take most of its time and change no result."""
    prepared = set()

    def call(self, *arguments, **options):
        # It would patch the whole language again on every call of a device function.
        if self.fn.__module__.startswith("triton") and self.fn.__module__ not in prepared:
            interpreter._patch_lang(self.fn)
            prepared.add(self.fn.__module__)
        return self.rewrite()(*arguments, **options)

    patch.setattr(interpreter.InterpretedFunction, "__call__", call)
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    patch.setattr(interpreter.interpreter_builder, "options", options)
