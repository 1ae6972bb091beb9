"""Draw docs/performance.png from results.json. It needs matplotlib."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt
import results
from matplotlib.axes import Axes

IMAGE = Path(__file__).parents[1] / "docs" / "performance.png"

Cases = Mapping[str, Mapping[str, float]]


def measured(axes: Axes, links: Cases) -> None:
    for variant in ("wan-sp", "diffusers"):
        axes.plot(list(links), [speed_ups[variant] for speed_ups in links.values()], "o-", label=variant)
    axes.set(title="Measured: one forward on two CPU ranks", xlabel="Link", ylim=(0, 2.2))


def predicted(axes: Axes, cases: Cases) -> None:
    for variant, mark in {"Published": "o", "Their method, predicted": "x", "wan-sp, predicted": "+"}.items():
        axes.plot([x[variant] for x in cases.values()], list(cases), mark, markersize=9, label=variant)
    axes.set(title="Published by others, and predicted: eight GPUs", xlabel="Speed-up", xlim=(0, 8.3))


if __name__ == "__main__":
    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 3.8), layout="constrained")
    saved = results.load()
    measured(left, saved["transformer"])
    predicted(right, saved["eight GPUs"])
    left.set_ylabel("Speed-up over stock on one thread")
    for each in (left, right):
        each.legend(loc="lower left", fontsize="small")
        each.grid(alpha=0.3)
    figure.savefig(IMAGE, dpi=90)
