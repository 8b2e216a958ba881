"""From the kernels' source to shared libraries, at install time. Only this needs Numba."""
