"""The speed-ups that `predictions.py plot` draws, kept in results.json by the benchmarks' `--save`."""

import json
from collections.abc import Mapping
from pathlib import Path

FILE = Path(__file__).with_name("results.json")


def load() -> dict[str, dict[str, dict[str, float]]]:
    """Return the speed-ups by benchmark, case and variant."""
    return json.loads(FILE.read_text())


def save(benchmark: str, case: str, speed_ups: Mapping[str, float]) -> None:
    results = load()
    results.setdefault(benchmark, {})[case] = {variant: round(x, 2) for variant, x in speed_ups.items()}
    FILE.write_text(json.dumps(results, indent=2) + "\n")
