"""From the kernels' source to machine code in this process. Only a compiler imports Numba."""
