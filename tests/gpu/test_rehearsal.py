"""`make gpu`, whole, at small sizes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_it_runs_to_its_end_and_writes_every_table(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "benchmarks.gpu"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = (tmp_path / "gpu-results.md").read_text()
    assert results == done.stdout
    assert results.count("### ") == 6
    assert results.splitlines()[-1].startswith("Finished")
