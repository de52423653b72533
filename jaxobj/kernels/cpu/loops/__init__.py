"""The CPU's loops, for Numba. Run `make loops` after changing one.

Each is `loop(task, tasks, heap, arrays)`, and takes any memory that it needs from the `heap`.
"""
