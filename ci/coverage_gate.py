"""Fails unless branch coverage, read from coverage.py's JSON report, is high enough overall and in every file."""

import json
import sys
from pathlib import Path

OVERALL = 92
EACH_FILE = 85


def main(path: str) -> int:
    report = json.loads(Path(path).read_text())
    overall = report["totals"]["percent_covered"]
    files = {name: file["summary"]["percent_covered"] for name, file in report["files"].items()}
    failures = [f"{name}: {percent:.1f}% < {EACH_FILE}%" for name, percent in files.items() if percent < EACH_FILE]
    if overall < OVERALL:
        failures.append(f"overall: {overall:.1f}% < {OVERALL}%")
    print(f"Branch coverage is {overall:.1f}% overall, and at least {min(files.values()):.1f}% in each file.")
    for failure in failures:
        print(f"Too little coverage in {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
