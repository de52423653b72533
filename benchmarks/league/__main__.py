"""Play the tables that are named, or all. `league.json` gets this run's raw results."""

import json
import sys
from pathlib import Path

from benchmarks.league import report
from benchmarks.league.matches import play
from benchmarks.league.tables import TABLES

ROOT = Path(__file__).parents[2]
kept = ROOT / "league.json"
results = {}
for name in sys.argv[1:] or TABLES:
    print(name, file=sys.stderr)
    results[name] = {mode: play(name, stops) for mode, stops in report.MODES.items()}
    kept.write_text(json.dumps(results))
report.standings(results)
report.by_table(results)
if len(results) == len(TABLES):
    report.chart(results, ROOT / "docs" / "league.png")
