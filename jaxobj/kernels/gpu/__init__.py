"""The kernels of an accelerator: `plain` in XLA alone, and `cuda` with programs of its own."""
