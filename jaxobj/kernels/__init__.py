"""Passes over the rows: sums, routing and sorting. Kernels move data and decide nothing."""
