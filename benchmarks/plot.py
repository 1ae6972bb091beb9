"""Draw docs/performance.png from the tables of docs/performance.md. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def table(heading: str) -> list[dict[str, str]]:
    """The first under it. An empty cell repeats the one above."""
    lines = PAGE.read_text().split(f"# {heading}\n")[1].split("\n\n|")[1].split("\n\n")[0].splitlines()
    names, _, *cells = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    rows = [dict.fromkeys(names, "")]
    for row in cells:
        rows.append({name: cell or rows[-1][name] for name, cell in zip(names, row, strict=True)})
    return rows[1:]


def speed_up(cell: str) -> float:
    return float(cell.partition("x")[0])


def measured(axes: Axes) -> None:
    rows = table("Transformer")
    for variant in ("wan-sp", "diffusers"):
        own = [row for row in rows if row["Contender"] == variant]
        axes.plot([x["Link"] for x in own], [speed_up(x["Speed-up"]) for x in own], "o-", label=variant)
    axes.set(title="Measured: one forward on two CPU ranks", xlabel="Link", ylim=(0, 2.2))


def predicted(axes: Axes) -> None:
    rows = [row for row in table("Beside published timings") if row["Cards"] == "8"]
    names = [f"{row['Source and case'].split(',')[0]}, {row['Card']}" for row in rows]
    marks = {"Published": "o", "Their method, predicted": "x", "wan-sp, predicted": "+"}
    for column, mark in marks.items():
        axes.plot([speed_up(row[column]) for row in rows], names, mark, markersize=9, label=column)
    axes.set(title="Published by others, and predicted: eight GPUs", xlabel="Speed-up", xlim=(0, 8.3))


if __name__ == "__main__":
    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 3.8), layout="constrained")
    measured(left)
    predicted(right)
    left.set_ylabel("Speed-up over stock on one thread")
    for each in (left, right):
        each.legend(loc="lower left", fontsize="small")
        each.grid(alpha=0.3)
    figure.savefig(PAGE.with_suffix(".png"), dpi=90)
