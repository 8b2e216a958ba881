"""The Triton backend. `kernels/` runs on the device, and the files here feed it."""
