"""The kernels for a CPU: plain XLA, and Numba loops that are called from inside the program."""
