"""The CPU kernel: Numba loops, called from inside the compiled program."""
