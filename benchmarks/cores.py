"""What a second core adds, and what Amdahl's law makes of that on sixteen."""

import json
import os
import subprocess
import sys

from benchmarks.harness import duration, row, table

SHAPES = {
    "10⁶ × 28": (10**6, 28, 10),
    "10⁵ × 100": (10**5, 100, 20),
    "5,000 × 2,000": (5000, 2000, 5),
}

_ROUNDS = """
import json, os
os.sched_setaffinity(0, {cores})
from benchmarks import boosting, harness, peers
X, y = boosting.classes({rows}, {features})
trainers = dict(ours=boosting.ours("logistic", X, y), **peers.builtin_trainers("logistic", X, y))
print(json.dumps({{k: v.later for k, v in harness.race_rounds(trainers, {rounds}).items()}}))
"""


def a_round(cores, rows, features, rounds):
    code = _ROUNDS.format(cores=cores, rows=rows, features=features, rounds=rounds)
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def main():
    columns = "One core", "Two", "Gain", "Serial share", "Estimate for 16"
    table("A round on one core and on two", "Work", "Library", *columns)
    cores = sorted(os.sched_getaffinity(0))
    for work, shape in SHAPES.items():
        # A shared host's speed drifts between processes, so they take turns and the best counts.
        runs = [[a_round(cores[:count], *shape) for count in (1, 2)] for _ in range(2)]
        one, two = ({k: min(x[k] for x in own) for k in own[0]} for own in zip(*runs, strict=True))
        for name in one:
            gain = one[name] / two[name]
            serial = min(1, max(0, 2 / gain - 1))
            estimate = one[name] * (serial + (1 - serial) / 16)
            times = duration(one[name]), duration(two[name])
            row(work, name, *times, f"{gain:.2f}×", f"{serial:.0%}", duration(estimate))
