"""Timings and held-out losses beside the peers. Run `python -m benchmarks [suite ...]`."""
