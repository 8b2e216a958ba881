"""The code that Numba compiles. `row.py` has the idea, and `entry.py` is where a call starts."""
